"""A kernel that is a program, in any language, which prints its own time."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from perfcal.measure.kernel_spec import require_calibratable
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Implementation
from perfcal_runtime.errors import InputError

_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)
_TIME = re.compile(
    r"\btime_(s|ms|us|ns)\"?\s*[=:]\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?)(,\d)?", re.I
)
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SHOWN_CHARACTERS = 600


class CommandError(Exception):
    """The program failed, or printed no time."""


@dataclass(frozen=True)
class ReportedSeconds:
    """Runs a program with sizes for its placeholders, and gives the seconds that it printed."""

    words: tuple[str, ...]

    def __call__(self, **sizes: int) -> float:
        words = [_PLACEHOLDER.sub(lambda found: str(sizes[found[1]]), word) for word in self.words]
        done = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
        )
        shown = f"`{shlex.join(words)}`"
        if done.returncode:
            code = done.returncode
            ending = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
            raise CommandError(f"{shown} {ending}; its stderr: {_tail(done.stderr)}")
        found = _TIME.findall(done.stdout)
        if not found or found[-1][2]:
            raise CommandError(
                f"{shown} printed no line such as time_us=7.1, with a point for decimals; "
                f"its output: {_tail(done.stdout)}; its stderr: {_tail(done.stderr)}"
            )
        unit, number, _ = found[-1]
        # Fortran writes an exponent with a D.
        return float(number.lower().replace("d", "e")) * _SECONDS[unit.lower()]


def _tail(text: str) -> str:
    return text.strip()[-_SHOWN_CHARACTERS:] or "(empty)"


def command_codelet(
    names: object, command: str | Sequence[str], ranges: Mapping[str, object]
) -> Codelet:
    """The codelet of `--kernels NAME --command "./prog {n}"`. Placeholders are its dimensions."""
    listed = [names] if isinstance(names, str) or not isinstance(names, Sequence) else list(names)
    name = listed[0] if len(listed) == 1 else None
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError("--command needs one name for its model, as in --kernels stencil")
    if kernels.find(name.lower()) or name.lower() in kernels.FAMILIES:
        raise InputError(f"kernels: {name} is built in; give the program's model another name")
    try:
        words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise InputError(f"command: {error}; check its quotation marks") from None
    if not words or not (_PLACEHOLDER.search(words[0]) or shutil.which(words[0])):
        raise InputError(
            f"command: there is no program {words[0] if words else ''!r}. It is run without a "
            "shell, so write ./NAME for one in this folder, and `env NAME=VALUE ...` for a variable"
        )
    dims = tuple(dict.fromkeys(dim for word in words for dim in _PLACEHOLDER.findall(word)))
    if not dims:
        raise InputError('command: mark where each size goes, as in --command "./prog {n}"')
    if absent := [dim for dim in dims if dim not in ranges]:
        raise InputError(
            f"command: give the sizes of {{{absent[0]}}}, as in --range {absent[0]}=8:1024"
        )
    kernel = Codelet(
        name=name,
        modes=(),
        implementations=[Implementation("cpu", ReportedSeconds(tuple(words)))],
        dims=dims,
        inputs=lambda rng, **sizes: [],
    )
    require_calibratable(kernel)
    return kernel
