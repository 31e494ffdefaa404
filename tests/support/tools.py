"""Programs that some tests run, and that `.ci/run` installs."""

import shutil

import pytest


def require(*programs):
    """Skip the test where one of them is not installed."""
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
