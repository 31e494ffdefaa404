"""Digests of the code that a calibration times, by which `--resume` notices a new build.

Nothing is run to find that code. It is followed from where the plan names it:

    --command ──words──> programs and scripts ──their words──> further ones ──ldd──> libraries
    a codelet ──names──> functions, constants, modules and ctypes libraries ──ldd──> libraries
    a worker's BLAS ──ldd──> libraries

A digest is of content, so a file that is copied or built again unchanged keeps its timings.
That of a large file is of its size and time, since reading a vendor's libraries takes seconds.
"""

from __future__ import annotations

import ctypes
import dataclasses
import dis
import glob
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from _ctypes import CFuncPtr
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import NamedTuple, TypeGuard

import numpy as np

from perfcal.measure.command import ReportedSeconds, as_glob
from perfcal.measure.records import Plan, Target
from perfcal_runtime.codelets import Codelet
from perfcal_runtime.devices.cpu.library import file_at, load_library

#: Code need not be executable. Other files are data, and may be what the program itself writes.
_CODE_NAME = re.compile(r"\.(py|sh|r|jl|pl|rb|js|m|lua|tcl|jar|class|so[.\d]*)$", re.IGNORECASE)
_PATH = re.compile(r"[\w.~+/][\w.~+/*-]*")
_LOADED = re.compile(r"^\t(?:.* => )?(.*/.*) \(0x", re.MULTILINE)
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
_SCANNED_BYTES, _HASHED_BYTES = 2**16, 2**22
_EMPTY_CELL = CellType()
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SYSTEM = ("/usr/bin/", "/usr/sbin/", "/bin/", "/sbin/", *_INSTALLED)


class Build(NamedTuple):
    """One file, or the Python code of one kernel. Only the digest is stored."""

    name: str
    digest: str
    modified: float  # the time of its file


def builds_of(plan: Plan) -> list[Build]:
    """The code that the plan times. Of a cluster's, that is what this machine can see."""
    builds = []
    for target in {each.function: each for each in plan.targets if not each.is_built_in}.values():
        builds += _kernel_builds(target)
    workers = plan.machine.workers if any(each.is_built_in for each in plan.targets) else ()
    for device, blas in {w.device: w.blas for w in workers if not w.is_accelerator}.items():
        files = str(blas).split(os.pathsep) if plan.cluster else _library_files(blas)
        builds += _file_builds(device, _code_files(files, Path()))
    return builds


def _library_files(blas: str | None) -> list[str]:
    """Those of the BLAS and of the LAPACK, which may be one."""
    addresses = map(load_library(blas).address, ("dgemm", "dpotrf"))
    return [str(file_at(address)) for address in addresses if address]


def _kernel_builds(target: Target) -> list[Build]:
    function, kernel = target.function, target.kernel.name
    if isinstance(function, ReportedSeconds):
        words = [as_glob(word) for word in function.words]
        files = _code_files([*words, *_paths_in(" ".join(words))], Path())
        search_paths = re.findall(r"LD_LIBRARY_PATH=(\S+)", " ".join(words))
        return _file_builds(kernel, [*files, *_first_operand(words)], search_paths)
    code = _PythonCode(function, target.kernel.inputs)
    digest = hashlib.sha256(ascii(code.parts).encode()).hexdigest()[:16]
    modified = max((each.stat().st_mtime for each in code.sources if each.is_file()), default=0.0)
    return [Build(f"the codelet {kernel}", digest, modified), *_file_builds(kernel, code.files)]


def _first_operand(words: Sequence[str]) -> list[Path]:
    """The first operand of a program on the PATH. An interpreter's script may have any name."""
    operands = [Path(word) for word in words[1:] if not word.startswith("-")]
    return list(filter(_is_readable, operands[:1])) if "/" not in words[0] else []


def _is_readable(path: str | Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 (never raises)


def _paths_in(text: str) -> list[str]:
    return list(dict.fromkeys(_PATH.findall(os.path.expandvars(text))))


def _code_files(names: Iterable[str], folder: Path) -> list[Path]:
    """The programs, scripts and libraries that these names may stand for, in or beside `folder`."""
    found: list[str] = []
    for name in names:
        beside = str(folder / name.lstrip("/"))  # as in "$(dirname $0)/prog"
        for each in (os.path.expanduser(name), beside):  # noqa: PTH111 (never raises)
            found += sorted(glob.glob(each)) if each.strip("*/") and "*" in each else [each]  # noqa: PTH207
        found += [*map(str, _module_files(name, folder)), shutil.which(name) or ""]
    return [
        Path(each)
        for each in found
        if _is_readable(each) and (os.access(each, os.X_OK) or _CODE_NAME.search(each))
    ]


def _module_files(name: str, folder: Path) -> list[Path]:
    """The source of a Python module in this folder, or all the code of its package."""
    top = folder / name.partition(".")[0]
    if not top.name.isidentifier() or top.parent != folder:
        return []
    if os.path.isdir(top) and any(top.glob("*.py")):  # noqa: PTH112 (never raises)
        return sorted([*top.rglob("*.py"), *top.rglob("*.so")])
    return list(filter(_is_readable, [top.with_suffix(".py")]))


def _file_builds(role: str, files: Iterable[Path], search_paths: Sequence[str] = ()) -> list[Build]:
    """These files, those that the user's scripts among them name, and the libraries of all."""
    found: dict[Path, Path] = {}
    binaries, pending = [], list(files)
    for file in pending:
        if (real := file.resolve()) in found:
            continue
        found[real] = file
        with file.open("rb") as stream:
            top = stream.read(_SCANNED_BYTES)
        if top.startswith(b"\x7fELF"):
            binaries.append(real)
        elif b"\0" not in top and not str(real).startswith(_SYSTEM):
            pending += _code_files(_paths_in(os.fsdecode(top)), file.parent)
    for library in _linked_libraries(binaries, search_paths):
        found.setdefault(library.resolve(), library)
    return [Build(str(f), _digest(role, f), f.stat().st_mtime) for f in found.values()]


def _linked_libraries(binaries: Sequence[Path], search_paths: Sequence[str]) -> list[Path]:
    if not binaries or not (ldd := shutil.which("ldd")):
        return []
    folders = filter(None, [*search_paths, os.environ.get("LD_LIBRARY_PATH")])
    environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(folders)}
    done = subprocess.run([ldd, *binaries], env=environment, capture_output=True, check=False)
    return list(map(Path, _LOADED.findall(os.fsdecode(done.stdout))))


def _digest(role: str, file: Path) -> str:
    """The role is part of it, so that two libraries that change places count as changed."""
    facts = file.stat()
    is_small = facts.st_size <= _HASHED_BYTES
    content = file.read_bytes() if is_small else b"%d %d" % (facts.st_size, facts.st_mtime_ns)
    return hashlib.sha256(role.encode() + content).hexdigest()[:16]


class _PythonCode:
    """What some functions reach by name: `parts` that print alike in every process, and `files`.

    Their own source files do not count as a whole, since a script is edited to add `resume=True`.
    """

    def __init__(self, *functions: object) -> None:
        self.parts: list[object] = []
        self.files: list[Path] = []
        self.sources: set[Path] = set()
        self._seen: dict[object, object] = {}  # holds each value, so that its id stays its own
        self._roots = functions
        self._follow(functions, ())

    def _follow(self, values: Iterable[object], names: tuple[str, ...]) -> None:
        """`names` are the attributes that the code which holds these values may look up."""
        for value in values:
            identity = id(value), names if isinstance(value, ModuleType) else ()
            if isinstance(value, str | bytes | int | float | complex | np.generic | None):
                self.parts.append(value)
                self.files += _code_files([value], Path()) if _is_path(value) else []
            elif identity not in self._seen:
                self._seen[identity] = value
                self._visit(value, names)

    def _visit(self, value: object, names: tuple[str, ...]) -> None:
        module = sys.modules.get(getattr(value, "__module__", None) or "")
        if isinstance(value, FunctionType) and (value in self._roots or _is_users(module)):
            self._visit_function(value)
        elif isinstance(value, ctypes.CDLL):
            self._follow([value._name], names)  # noqa: SLF001 (it is documented)
        elif isinstance(value, CFuncPtr):
            self._follow([file_at(ctypes.cast(value, ctypes.c_void_p).value)], names)
        elif isinstance(value, ModuleType):
            held = vars(value)
            self._follow([held[name] for name in names if name in held], names)
        elif isinstance(value, type) and _is_users(module):
            self._follow([*value.__bases__, *_attributes(value)], names)
        else:
            self._follow(_contents(value), names)
            if _is_users(sys.modules.get(type(value).__module__)):
                self._follow([type(value), *_attributes(value)], names)
            elif (file := getattr(module, "__file__", None) or "").endswith(".so"):
                self._follow([file], names)

    def _visit_function(self, function: FunctionType) -> None:
        source, codes = Path(function.__code__.co_filename), list(_nested(function.__code__))
        self.sources.add(source)
        names = tuple(name for code in codes for name in code.co_names)
        self.parts += [code.co_code for code in codes], names
        # A module that is imported inside the function is in none of its variables.
        imported = [
            op.argval for c in codes for op in dis.get_instructions(c) if op.opname == "IMPORT_NAME"
        ]
        for folder in dict.fromkeys([source.parent, Path()]):
            modules = (each for name in imported for each in _module_files(name, folder))
            self.files += [each for each in modules if each.resolve() != source.resolve()]
        variables = function.__globals__
        closure = [c.cell_contents for c in function.__closure__ or () if c != _EMPTY_CELL]
        used = [variables[name] for name in names if name in variables]
        constants = [code.co_consts for code in codes]
        defaults = function.__defaults__, function.__kwdefaults__
        self._follow([*constants, *defaults, *closure, *used], names)


def _is_path(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and "/" in value and "\0" not in value and "*" not in value


def _is_users(module: ModuleType | None) -> bool:
    """Whether a module is neither installed nor perfcal's."""
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    if name.partition(".")[0] in ("perfcal", "perfcal_runtime", *sys.stdlib_module_names):
        return False
    return not (file or "").startswith(_INSTALLED)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _attributes(value: object) -> list[object]:
    held = getattr(value, "__dict__", {})
    return [each for name, each in held.items() if callable(each) or not name.startswith("__")]


def _contents(value: object) -> Iterable[object]:
    """The values in a container or behind a wrapper of a function, or else its own text."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=ascii)
    if isinstance(value, dict):
        return [each for item in value.items() for each in item]
    if isinstance(value, np.ndarray):  # its values may be random
        return *value.shape, value.dtype.str
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, Codelet):
        return [each.function for each in value.implementations]
    if isinstance(value, SimpleNamespace):
        return [vars(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    # Such as a range, a dtype or one of NumPy's functions. A user's object has its attributes read.
    is_users = _is_users(sys.modules.get(type(value).__module__))
    return [] if is_users else [_ADDRESS.sub("", repr(value))]
