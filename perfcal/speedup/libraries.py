"""The libraries and core types that a program can be given, each checked before it is tried.

A library may crash, and reads its variables only once. So each is loaded in a process of its own.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import psutil

from perfcal.installed_blas import installed_libraries
from perfcal.measure.checking import check_results
from perfcal.measure.design import affordable_shape, shapes_up_to, small_shape
from perfcal.measure.operands import HostMemory, operand_bytes
from perfcal.measure.processes import call_in_worker
from perfcal.measure.records import Axis, CheckRequest, Target
from perfcal.speedup import settings
from perfcal.speedup.program import ProcessUsage, RecordedRun
from perfcal.speedup.settings import Environment, LibraryChoice, SettingSpace, ThreadPool
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Shape
from perfcal_runtime.devices import WorkerSpec, open_backend
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.errors import InputError
from perfcal_runtime.models.privacy import DETAILS
from perfcal_runtime.models.schema import Key

#: The variables for the threads and for the core type, by threadpoolctl's names of the libraries.
_VARIABLES = {
    "openblas": ("OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"),
    "blis": ("BLIS_NUM_THREADS", "BLIS_ARCH_TYPE"),
    "mkl": ("MKL_NUM_THREADS", "MKL_ENABLE_INSTRUCTIONS"),
}
#: With less of the run in BLAS, no library could gain enough to be confirmed.
LEAST_BLAS_SHARE = 0.05
_HANG_SECONDS = 30.0
_RELINKING = "it needs relinking"
#: Checking one call takes about this many times as long as the call, and as much memory.
_CHECK_COST = 4
_LEAST_CHECK_SECONDS = 0.5
#: The size of the products that a LAPACK routine is taken to make, at least.
_PRODUCT_SIZE = 200


@dataclass(frozen=True)
class CheckedRoutine:
    """One variant of a kernel, with the shapes at which a library is checked."""

    kernel: str
    variant: Mapping[str, str]
    shapes: Sequence[Mapping[str, int]]
    seconds: float  # that the longest of those calls took


@dataclass(frozen=True)
class LibraryFacts:
    """What a library shows when it is loaded under `environment`."""

    path: str
    environment: Environment
    description: str
    family: str  # a key of `_VARIABLES`, or something else
    has_usual_names: bool  # such as dgemm_, with no prefix or suffix
    integer_bits: int
    pool: ThreadPool | None
    routines: int  # how many of the recorded variants it has
    better_core_type: Environment  # empty if its kernels suit the processor
    fault: str | None  # of a result


def recorded_routines(run: RecordedRun) -> list[CheckedRoutine]:
    """Each with the shape that took the most time, and with the largest in each dimension."""
    routines = []
    for each in run.recording.kernels:
        calls = run.calls[run.calls["kernel"] == each.kernel]
        for flag, value in each.variant.items():
            calls = calls[calls[flag].astype(str).str.removesuffix(".0") == value]
        sizes = calls[list(each.heaviest)].fillna(1).astype(int)
        largest = [sizes.loc[row].to_dict() for row in set(sizes.idxmax())] if len(sizes) else []
        seconds = max(calls["time_s"], default=0.0)
        routines.append(
            CheckedRoutine(each.kernel, each.variant, [each.heaviest, *largest], seconds)
        )
    return routines


def _examine(
    path: str,
    environment: Environment,
    routines: Sequence[CheckedRoutine],
    scratch: str,
    limit: float,
) -> LibraryFacts:
    variables = settings.environment_with(environment)
    os.environ.clear()
    os.environ.update(variables)
    loaded = path
    if path in os.fsdecode(Path("/proc/self/maps").read_bytes()):  # it has read its variables
        loaded = shutil.copy(path, scratch)
    library = load_library(loaded)
    info = library.controller.info() if library.controller else {}
    family, layer = info.get("internal_api", ""), info.get("threading_layer", "")
    pool = None
    better: Environment = {}
    if family in _VARIABLES:
        threads, core_type = _VARIABLES[family]
        spin = {"pthreads": settings.OPENBLAS_SHORT_SPIN, "intel": settings.LLVM_SHORT_SPIN}
        if layer not in ("disabled", "sequential"):
            threads = "OMP_NUM_THREADS" if (family, layer) == ("openblas", "openmp") else threads
            pool = ThreadPool(
                threads, info["num_threads"], spin.get(layer, settings.GNU_SHORT_SPIN)
            )
        if os.environ.get(core_type) and core_type not in environment:
            better = {core_type: None}
        elif old := library.outdated_core_type():
            better = {core_type: old.better}
    present = [each for each in routines if library.address(each.kernel)]
    # The program's LAPACK will run on the products of a library that has none of its own.
    products = []
    for each in routines:
        if each not in present and library.address(name := f"{each.kernel[0]}gemm"):
            size = max(_PRODUCT_SIZE, *each.shapes[0].values(), 0)
            products.append(CheckedRoutine(name, {}, [dict.fromkeys("mnk", size)], each.seconds))
    return LibraryFacts(
        path=path,
        environment=environment,
        description=library.describe(),
        family=family,
        has_usual_names=hasattr(library.handle, "dgemm_"),
        integer_bits=8 * library.integer_bytes,
        pool=pool,
        routines=len(present),
        better_core_type=better,
        fault=_wrong_result(loaded, info.get("num_threads", 1), present + products, limit),
    )


def _wrong_result(
    path: str, threads: int, routines: Sequence[CheckedRoutine], limit: float
) -> str | None:
    """Check each at ever larger shapes up to the recorded ones, as far as time and memory allow."""
    room = psutil.virtual_memory().available / (2 * _CHECK_COST)
    seconds = sum(each.seconds for each in routines)
    spec = WorkerSpec(name="cpu0", device="cpu", kind="cpu", blas=path, threads=threads)
    with open_backend(spec) as backend:
        for each in routines:
            if (kernel := kernels.find(each.kernel)) is None:
                continue
            flags = {flag: each.variant.get(flag, known[0]) for flag, known in kernel.flags.items()}
            if any(value not in kernel.flags[flag] for flag, value in flags.items()):
                continue
            points = [[max(shape.get(dim, 1), 1) for dim in kernel.dims] for shape in each.shapes]
            target = Target(
                key=Key.make(kernel.name, "cpu", flags),
                kernel=kernel,
                function=kernel.implementations[0].function,
                axes=tuple(Axis(1, max(sizes)) for sizes in zip(*points, strict=True)),
            )
            if shapes := _shapes_to_check(target, points, room):
                share = (each.seconds / seconds if seconds else 0) + 1 / len(routines)
                allowance = min(
                    _LEAST_CHECK_SECONDS + 2 * _CHECK_COST * each.seconds, share * limit / 8
                )
                request = CheckRequest(0, shapes, allowance, runs_last=False)
                if fault := check_results(target, request, backend, HostMemory(), lambda _: None):
                    return f"{kernel.name}: {fault.reason}"
    return None


def _shapes_to_check(target: Target, points: Sequence[Sequence[int]], room: float) -> list[Shape]:
    def fits(shape: Shape) -> bool:
        return operand_bytes(target, shape) < room

    largest = filter(None, (affordable_shape(target, point, fits) for point in points))
    shapes = {
        small_shape(target),
        *(s for each in set(largest) for s in shapes_up_to(target, each)),
    }
    return sorted(filter(None, shapes), key=lambda shape: (target.work(shape), shape))


def examine(
    path: str, environment: Environment, routines: Sequence[CheckedRoutine], seconds: float
) -> LibraryFacts | str:
    """The facts of a library, or why it gave none within these seconds."""
    limit = min(seconds, _HANG_SECONDS + 16 * _CHECK_COST * sum(e.seconds for e in routines))
    with tempfile.TemporaryDirectory() as scratch:

        def quietly() -> LibraryFacts:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            # libgomp keeps a team of threads for each thread, and a forked one's team is gone.
            thread = ThreadPoolExecutor(1)
            return thread.submit(_examine, path, environment, routines, scratch, limit).result()

        try:
            return call_in_worker(quietly, max(limit, 0))
        except RuntimeError as error:
            return str(error).removeprefix("InputError: ")


def located(blas: Mapping[str, str]) -> dict[str, str]:
    """The real paths of the libraries of `--blas`. Raises InputError for one that is no BLAS."""
    installed = {
        Path(file).name: each.path for each in installed_libraries() for file in each.files
    }
    paths = {}
    for name, given in blas.items():
        file = Path(given).expanduser()
        paths[name] = str(file.resolve()) if file.exists() else installed.get(str(given), "")
        if not paths[name]:
            raise InputError(f"blas: {given} does not exist; `perfcal devices` lists the libraries")
        if isinstance(facts := examine(paths[name], {}, (), _HANG_SECONDS), str):
            raise InputError(f"blas: {name}: {facts}")
    return paths


@dataclass
class LibraryOptions:
    """Sorts the libraries into those that can be tried, and the rest."""

    as_is: RecordedRun
    usage: ProcessUsage
    cores: int
    keep: Collection[str]
    seconds_left: Callable[[], float]
    choices: list[LibraryChoice] = field(default_factory=list)
    rejected: list[tuple[LibraryChoice, str]] = field(default_factory=list)
    own: list[LibraryFacts] = field(default_factory=list)  # the one with the most time first

    @property
    def missed(self) -> list[tuple[LibraryChoice, str]]:
        """The rejected ones. Those of another interface matter only if no library can be tried."""
        can_swap = any(each.is_swap for each in self.choices)
        return [each for each in self.rejected if not (can_swap and each[1].startswith(_RELINKING))]

    def space(self, given: Mapping[str, str], users: Mapping[str, Sequence[str]]) -> SettingSpace:
        """The settings to search, with the libraries that are `given` and those installed."""
        recording, by_threads = self.as_is.recording, self.as_is.seconds_by("threads")
        installed = installed_libraries()
        main_file = {file: each.path for each in installed for file in each.files}
        paths = dict.fromkeys(main_file.get(f, f) for f in self.as_is.libraries)
        self.own = [f for path in paths if not isinstance(f := self._examine(path, {}), str)]
        cores = max(self.cores // self.usage.ranks, 1)
        is_threaded = by_threads and any(facts.pool for facts in self.own)
        threads = int(next(iter(by_threads))) if is_threaded else cores
        self._add_own(threads)
        if self.own and recording.blas_seconds >= LEAST_BLAS_SHARE * recording.wall_seconds:
            self._add_core_type()
            names = {path: name for name, path in given.items()}
            for each in installed:
                # A wheel's copy is private, and other libraries improve on the reference LAPACK.
                if each.source != "wheel" and not each.name.startswith("lapack"):
                    names.setdefault(each.path, each.name)
            for path, name in names.items():
                if path not in paths and "LD_PRELOAD" not in self.keep:
                    self._add_other(name, path)
        return SettingSpace(
            self.choices,
            threads=threads,
            cores=cores,
            openmp_spin=self._spin(),
            keep=self.keep,
            users=users,
        )

    def _examine(self, path: str, environment: Environment) -> LibraryFacts | str:
        # A library that hangs must leave time for the program.
        return examine(path, environment, self._routines, self.seconds_left() / 4)

    @cached_property
    def _routines(self) -> list[CheckedRoutine]:
        return recorded_routines(self.as_is)

    def _spin(self) -> Environment | None:
        """What shortens the spin of each OpenMP that the program loads."""
        spin: dict[str, str] = {}
        for name in self.usage.libraries:
            if name.startswith(("libgomp", "libomp", "libiomp")):
                is_gnu = name.startswith("libgomp")
                spin |= settings.GNU_SHORT_SPIN if is_gnu else settings.LLVM_SHORT_SPIN
        return spin or None

    def _add_own(self, threads: int) -> None:
        pools = [replace(facts.pool, default=threads) for facts in self.own if facts.pool]
        if not self.own:  # its BLAS may be static, and is then most likely OpenBLAS
            pools = [ThreadPool("OPENBLAS_NUM_THREADS", threads, settings.OPENBLAS_SHORT_SPIN)]
        description = " and ".join(dict.fromkeys(facts.description for facts in self.own))
        path = self.own[0].path if self.own else ""
        self.choices.append(LibraryChoice("own", path, description, {}, tuple(pools)))

    def _add_core_type(self) -> None:
        as_is = self.choices[0]
        if (tuned := self._tuned(self.own[0], as_is)).environment:
            self.choices.append(
                replace(as_is, description=tuned.description, environment=tuned.environment)
            )

    def _tuned(self, facts: LibraryFacts, choice: LibraryChoice) -> LibraryFacts:
        """The library with no core type forced, or with the processor's if that is generic."""
        best = latest = facts
        for _ in range(2):
            if not (better := latest.better_core_type) or better.keys() & self.keep:
                break
            found = self._examine(facts.path, {**facts.environment, **better})
            if isinstance(found, str) or found.fault:
                failed = replace(choice, environment={**choice.environment, **better})
                self.rejected.append((failed, _failed_check(found)))
                break
            latest = found
            if found.description != facts.description or facts.family == "mkl":  # MKL names none
                best = found
        return best

    def _add_other(self, name: str, path: str) -> None:
        layers, loading = {}, settings.preloading(path)
        if Path(path).name.startswith("libmkl_rt"):
            # MKL's own OpenMP beside GNU's gives wrong results.
            if any(each.startswith("libgomp.so") for each in self.usage.libraries):
                layers["MKL_THREADING_LAYER"] = "GNU"
            if all(facts.family != "mkl" for facts in self.own):
                loading["MKL_INTERFACE_LAYER"] = "GNU,LP64"  # as gfortran returns complex numbers
        choice = LibraryChoice(name, path, name, loading | layers, ())
        if isinstance(facts := self._examine(path, layers), str) or facts.fault:
            self.rejected.append((choice, _failed_check(facts)))
            return
        facts = self._tuned(facts, choice)
        choice = LibraryChoice(
            name,
            path,
            facts.description,
            {**loading, **facts.environment},
            self._pools(facts),
            is_called_directly=facts.routines > 0,
        )
        if obstacle := self._why_no_swap(facts):
            self.rejected.append((choice, f"{_RELINKING}, since {obstacle}"))
        elif set(path) & set(":;") or " " in Path(path).name:
            self.rejected.append((choice, "the loader's variables cannot hold this path"))
        elif kept := choice.environment.keys() & self.keep:
            self.rejected.append((choice, f"it needs {min(kept)}, which --keep leaves alone"))
        else:
            self.choices.append(choice)

    def _pools(self, facts: LibraryFacts) -> tuple[ThreadPool, ...]:
        """Its threads, and those of the program's libraries if they keep some of the calls."""
        pools = [facts.pool] if facts.pool else []
        if self.usage.ranks > 1:  # a launcher may bind its ranks, which changes the default
            pools = [replace(pool, default=None) for pool in pools]
        lacks_some = facts.routines < len(self.as_is.recording.kernels)
        if lacks_some or not all(each.has_usual_names for each in self.own):
            pools += self.choices[0].pools
        return tuple(pools)

    def _why_no_swap(self, facts: LibraryFacts) -> str | None:
        widths = {each.integer_bits for each in self.own if each.has_usual_names}
        if not widths:
            return "the program's library has routine names of its own, as in NumPy's wheels"
        if not facts.has_usual_names:
            return "its routines have other names than the program calls"
        if others := widths - {facts.integer_bits}:
            return (
                f"it has {facts.integer_bits}-bit integers, and the program {min(others)}-bit ones"
            )
        return None


def _failed_check(facts: LibraryFacts | str) -> str:
    cause = f"{DETAILS}{facts}" if isinstance(facts, str) else f": {facts.fault}"
    return f"it failed the check of the recorded routines{cause}"
