"""The warning about a BLAS that runs older kernels than the CPU supports."""

import os
import subprocess
import sys

import pytest

from perfcal_runtime.devices.cpu import topology
from perfcal_runtime.devices.cpu.core_types import OutdatedCoreType, find_outdated_core_type
from support.blas_libraries import debian_blas

AVX2, AVX512 = "sse2 avx avx2", "sse2 avx avx2 avx512f avx512vl"


@pytest.fixture
def processor(tmp_path, monkeypatch):
    def become(flags, vendor="GenuineIntel"):
        (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n")
        monkeypatch.setattr(topology, "CPUINFO", tmp_path / "cpuinfo")

    return become


@pytest.mark.parametrize(
    ("flags", "library", "core_type", "better"),
    [
        (AVX2, "openblas", "Prescott", "Haswell"),
        (AVX2, "openblas", "SANDYBRIDGE", "Haswell"),  # as a build for one target spells it
        (AVX512, "openblas", "Zen", "SkylakeX"),
        (AVX512, "blis", "generic", "skx"),
        (AVX2, "openblas", "Haswell", None),
        (AVX512, "openblas", "Cooperlake", None),
        (AVX512, "blis", "zen5", None),
        (AVX2, "blis", "zen3", None),
        ("sse2", "openblas", "Nehalem", None),
        ("", "openblas", "neoversen1", None),
        (AVX2, "flexiblas", None, None),
        (AVX512, "mkl", None, None),
    ],
)
def test_only_an_older_instruction_set_is_reported(processor, flags, library, core_type, better):
    processor(flags)
    found = find_outdated_core_type(library, core_type, {})
    assert (found and found.better) == better
    if found:
        assert f"set {found.variable}={better} and check the results" in str(found)


def test_a_forced_core_type_may_be_deliberate(processor):
    processor(AVX512)
    found = find_outdated_core_type("openblas", "Haswell", {"OPENBLAS_CORETYPE": "Haswell"})
    assert found == OutdatedCoreType(
        library="OpenBLAS",
        variable="OPENBLAS_CORETYPE",
        forced="Haswell",
        core_type="Haswell",
        supported="AVX-512",
        better="SkylakeX",
    )
    assert "without OPENBLAS_CORETYPE=Haswell, unless that is deliberate" in str(found)


def test_mkl_heeds_its_variable_on_intel_alone(processor):
    limited = {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    processor(AVX512)
    assert find_outdated_core_type("mkl", None, limited).better == "AVX512"
    processor(AVX512, "AuthenticAMD")
    assert find_outdated_core_type("mkl", None, limited) is None
    processor(AVX2)
    assert find_outdated_core_type("mkl", None, limited) is None


@pytest.mark.skipif("avx2" not in topology.cpu_facts().get("flags", ""), reason="needs AVX2")
def test_a_real_blis_is_caught_and_takes_the_advice():
    script = (
        "from perfcal_runtime.devices.cpu.library import load_library\n"
        f"found = load_library({debian_blas('blis')!r}).outdated_core_type()\n"
        "print(found and f'{found.core_type} {found.better}')"
    )

    def under(value):
        environment = os.environ | {"BLIS_ARCH_TYPE": value}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    core_type, better = under("4").split()
    assert core_type == "sandybridge"
    assert under(better) == "None\n"
