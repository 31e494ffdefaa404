"""A kernel that is a program, in any language, which prints its own time."""

from __future__ import annotations

import glob
import hashlib
import itertools
import json
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from perfcal.measure.kernel_spec import require_calibratable
from perfcal.measure.printed_time import (
    CommandError,
    ProgramOutput,
    compile_time_pattern,
    seconds_of,
)
from perfcal.measure.ranges import Ranges, listed_words
from perfcal.measure.records import Plan
from perfcal.running import Supervisor, describe_status, run_program
from perfcal.units import counted
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Implementation
from perfcal_runtime.errors import InputError, ModelWarning

#: The placeholder that is no dimension, and stands for the number of the worker's cores.
THREADS = "threads"
_BRACES = re.compile(r"\$\{(?!\{)|\{\{|\{(?P<name>[A-Za-z_]\w*)\}|\{|\}", re.ASCII)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_WORD = re.compile(rf"(?:{_QUOTED.pattern}|[^ \t\r\n])+", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"\d?[<>]+(?:&\d)?|[|&;]+|`|\$(?:[\w?@*#$!]+|\{\w*\}?|\()|^#")
_EXPANSION = re.compile(r"(?<!\\)(?:`|\$(?:[A-Za-z_]\w*|\{\w+\}|\())")
#: Names of a thread count. The second kind may as well be sizes, unless they start at 1 or 2.
_THREAD_NAME = re.compile(
    r"(n|num|n_|num_|omp_|omp_num_)?(thread|core|cpu|proc|rank|job)s|omp|nproc", re.I
)
_SHORT_THREAD_NAME = re.compile(r"n?(p|t|th|thr|thread)|workers", re.I)
#: What stands before a thread count on a command line.
_THREAD_OPTION = (
    r"(_NUM_THREADS=|(threads|cores|jobs)=|-(threads|cores|jobs) | -(np|j) ?|mpi(run|exec) -n )"
)


def _template(word: str) -> list[str]:
    """Plain text and the names of placeholders in turn, with text at both ends.

    `{{` and `}}` are one brace each. Other braces stay, such as those of `${VAR}` or JSON, and
    there a `}}` that closes two of them stays too.
    """
    parts, opened, position = [""], list[str](), 0
    while found := _BRACES.search(word, position):
        parts[-1] += word[position : found.start()]
        position = found.end()
        if found["name"]:
            parts += found["name"], ""
        elif found[0] == "}":
            parts[-1] += "}"
            closes_single = opened and opened.pop() != "{{"
            if not closes_single and word.startswith("}", position):
                position += 1
        else:
            parts[-1] += "{" if found[0] == "{{" else found[0]
            opened.append(found[0])
    parts[-1] += word[position:]
    return parts


def placeholders(words: Sequence[str]) -> list[str]:
    """The names in braces, each once."""
    return list(dict.fromkeys(name for word in words for name in _template(word)[1::2]))


def as_glob(word: str) -> str:
    """The word with a `*` for each placeholder."""
    return "*".join(_template(word)[::2])


@dataclass(frozen=True)
class ReportedSeconds:
    """Runs a program with values for its placeholders, and gives the seconds that it printed."""

    words: tuple[str, ...]
    time_pattern: str | None = None

    @property
    def digest(self) -> str:
        """Tells one command from another in a stored file, and cannot be run."""
        return hashlib.sha256(json.dumps([self.words, self.time_pattern]).encode()).hexdigest()

    def __call__(self, /, **values: int | str) -> float:
        # A worker has this variable set to the number of cores that it is pinned to.
        words = self._filled(values | {THREADS: os.environ.get("OMP_NUM_THREADS", 1)})
        pattern = compile_time_pattern(self.time_pattern)
        stdout, stderr = ProgramOutput(pattern), ProgramOutput(pattern)
        end = run_program(
            words,
            stdout=stdout.add,
            stderr=stderr.add,
            has_enough=lambda: any(each.times().found for each in (stdout, stderr)),
            supervisor=self._supervisor,
        )
        try:
            return self._seconds(end.status, stdout, stderr)
        except CommandError as error:
            raise type(error)(f"`{shlex.join(words)}` {error}") from None

    @cached_property
    def _supervisor(self) -> Supervisor:
        """Started by the first call, which is made in a worker."""
        return Supervisor()

    def _filled(self, values: Mapping[str, int | str]) -> list[str]:
        return [
            "".join(str(values[part]) if i % 2 else part for i, part in enumerate(_template(word)))
            for word in self.words
        ]

    def _seconds(self, status: int | None, stdout: ProgramOutput, stderr: ProgramOutput) -> float:
        if status:
            raise CommandError(f"{describe_status(status)}; its stderr: {stderr.tail()}")
        count, last = times if (times := stdout.times()).found else stderr.times()
        if last is None:
            wanted = "no line such as time_us=7.1 (--time-pattern reads other forms)"
            if self.time_pattern is not None:
                wanted = f"nothing that matches {self.time_pattern!r}"
            raise CommandError(
                f"printed {wanted}; its output: {stdout.tail()}; its stderr: {stderr.tail()}"
            )
        seconds = seconds_of(last)
        if count > 1:
            message = (
                f"`{shlex.join(self.words)}` printed several times in one run, and the last one "
                "counts; if they are those of ranks or phases, print the slowest or the total last"
            )
            warnings.warn(message, ModelWarning, stacklevel=1)
        return seconds


def command_codelet(
    names: object,
    command: str | Sequence[str],
    ranges: Ranges,
    time_pattern: str | None = None,
) -> Codelet:
    """The codelet of `--kernels NAME --command "./prog {n}"`.

    Its placeholders are dimensions, or flags where their values are words.
    """
    listed = [names] if isinstance(names, str) or not isinstance(names, Sequence) else list(names)
    name = listed[0] if len(listed) == 1 else None
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError("--command needs one name for its model, as in --kernels stencil")
    if kernels.find(name.lower()) or name.lower() in kernels.FAMILIES:
        raise InputError(f"kernels: {name} is built in; give the program's model another name")
    words = _split(command) if isinstance(command, str) else list(map(str, command))
    if not words or not (placeholders(words[:1]) or shutil.which(_template(words[0])[0])):
        raise InputError(
            f"command: there is no program {words[0] if words else ''!r}. It is run without a "
            "shell, so write ./NAME for one in this folder, and `env NAME=VALUE ...` for a variable"
        )
    if THREADS in ranges:
        raise InputError("range: {threads} follows --threads, as in --threads 1,2,4; give that")
    compile_time_pattern(time_pattern)
    dims = tuple(name for name in placeholders(words) if name != THREADS)
    if not dims:
        raise InputError('command: mark where each size goes, as in --command "./prog {n}"')
    if absent := [dim for dim in dims if dim not in ranges]:
        raise InputError(
            f"command: give the sizes of {{{absent[0]}}}, as in --range {absent[0]}=8:1024, "
            "or write {{ and }} for plain braces"
        )
    flags = {name: values for name in dims if (values := listed_words(ranges[name]))}
    if len(flags) == len(dims):
        raise InputError(
            'command: it needs a size too, as in "./prog {n} {way}" with --range n=1000'
        )
    kernel = Codelet(
        name=name,
        modes=(),
        implementations=[Implementation("cpu", ReportedSeconds(tuple(words), time_pattern))],
        dims=tuple(name for name in dims if name not in flags),
        flags=flags,
        inputs=lambda rng, **sizes: [],
    )
    require_calibratable(kernel)
    return kernel


def _split(command: str) -> list[str]:
    """The words of a command line. One that a shell would read in another way is refused."""
    command = command.replace("\\\n", "")  # a continued line
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"command: {error}; check its quotation marks") from None
    if syntax := _shell_syntax(command):
        raise InputError(
            f"command: it is run without a shell, so {syntax} would be a plain argument; put it in "
            "single quotes if it is one, and otherwise give the command as: "
            f"sh -c {shlex.quote(command)}"
        )
    return words


def _shell_syntax(command: str) -> str | None:
    """The first operator or expansion that a shell would act on."""
    for before, word in itertools.pairwise(["", *_SHELL_WORD.findall(command)]):
        bare = _QUOTED.sub("''", word)
        if found := _SHELL_SYNTAX.search(bare):
            return found[0]
        # A shell expands within double quotes too, unless they hold the script of `sh -c`.
        double = (each for each in _QUOTED.findall(word) if each[0] == '"')
        if not re.fullmatch(r"-\w*c", before) and (found := _EXPANSION.search("".join(double))):
            return found[0]
        # A shell too leaves a pattern as it is unless it matches a file.
        is_pattern = set(bare) & set("*?[") and glob.glob(as_glob(*shlex.split(word)))  # noqa: PTH207
        if is_pattern or os.path.expanduser(bare) != bare:  # noqa: PTH111 (never raises)
            return str(word)
    return None


def command_digest(plan: Plan) -> str:
    """The digest of the plan's program, or an empty text if it has none."""
    functions = (target.function for target in plan.targets)
    return next((each.digest for each in functions if isinstance(each, ReportedSeconds)), "")


def warn_of_thread_dimensions(plan: Plan) -> None:
    """Warn once of each dimension that looks like a thread count and exceeds its worker's cores."""
    most_and_cores: dict[str, tuple[int, int]] = {}
    for target in plan.targets:
        worker = plan.workers(target)[0]
        if target.is_built_in or worker.is_accelerator:
            continue
        line = " ".join(getattr(target.function, "words", ()))
        for dim, axis in zip(target.kernel.dims, target.axes, strict=True):
            is_count = (
                _THREAD_NAME.fullmatch(dim)
                or (_SHORT_THREAD_NAME.fullmatch(dim) and axis.low <= 2)
                or re.search(_THREAD_OPTION + re.escape(f"{{{dim}}}"), line)
            )
            if is_count and axis.high > worker.threads:
                most_and_cores.setdefault(dim, (axis.high, worker.threads))
    for dim, (most, cores) in most_and_cores.items():
        message = (
            f"{dim} looks like a thread count, but {dim}={most} runs on {counted(cores, 'core')}; "
            "to give each count its cores, list them in --threads, and write {threads} in --command"
        )
        warnings.warn(message, ModelWarning, stacklevel=2)
