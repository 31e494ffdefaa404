"""The libraries and core types that a program can be given, each checked before it is tried.

A library may crash, and reads its variables only once. So each is loaded in a process of its own.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from perfcal.calibration.commands import calibrate
from perfcal.installed_blas import installed_libraries
from perfcal.measure.checking import check_results
from perfcal.measure.design import affordable_shape, small_shape
from perfcal.measure.operands import HostMemory
from perfcal.measure.plan import threaded_class
from perfcal.measure.records import Axis, CheckRequest, Target
from perfcal.prediction.calls import predict
from perfcal.prediction.totals import Total
from perfcal.record.recording import KernelProfile
from perfcal.speedup import settings
from perfcal.speedup.program import RecordedRun
from perfcal.speedup.search import Gain
from perfcal.speedup.settings import Environment, LibraryChoice, SettingSpace, ThreadPool
from perfcal.speedup.supervision import supervise
from perfcal_runtime import kernels
from perfcal_runtime.devices import WorkerSpec, open_backend
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cpu.topology import read_topology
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
#: A recorded shape is scaled down to this many flops, which still reaches the threaded kernels.
_CHECKED_FLOPS = 3e7
_HANG_SECONDS = 30.0
#: Each kernel needs a model for every library and thread count, so only the main ones get any.
_MOST_KERNELS, _LEAST_SHARE = 5, 0.03

#: The gain of the whole run, by library and threads.
Predictions = dict[tuple[LibraryChoice, int], Gain]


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


def load_under(path: str, environment: Environment, scratch: str) -> str:
    """Load a library as these variables make it, and give the path by which it is then known."""
    before = dict(os.environ)
    settings.apply(environment)
    if path in os.fsdecode(Path("/proc/self/maps").read_bytes()):  # it has read its variables
        path = shutil.copy(path, tempfile.mkdtemp(dir=scratch))
    library = load_library(path)
    _ = library.integer_bytes, library.describe()  # the first calls choose the kernels
    settings.apply({name: before.get(name) for name in environment})
    return path


def _examine(
    path: str, environment: Environment, profile: Sequence[KernelProfile], scratch: str
) -> LibraryFacts:
    loaded = load_under(path, environment, scratch)
    settings.apply(environment)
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
        elif old := library.old_kernels():
            better = {core_type: old.better}
    present = [each for each in profile if library.address(each.kernel)]
    # The program's LAPACK will run on the products of a library that has none of its own.
    products = [
        replace(each, kernel=name, variant={}, heaviest=dict.fromkeys("mnk", 200))
        for name, each in {f"{k.kernel[0]}gemm": k for k in profile if k not in present}.items()
        if library.address(name)
    ]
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
        fault=_wrong_result(loaded, info.get("num_threads", 1), present + products),
    )


def _wrong_result(path: str, threads: int, profile: Sequence[KernelProfile]) -> str | None:
    """Check each recorded variant at a small shape, and near the shape that took the most time."""
    spec = WorkerSpec(name="cpu0", device="cpu", kind="cpu", blas=path, threads=threads)
    with open_backend(spec) as backend:
        for each in profile:
            if (kernel := kernels.find(each.kernel)) is None:
                continue
            flags = {flag: each.variant.get(flag, known[0]) for flag, known in kernel.flags.items()}
            if any(value not in kernel.flags[flag] for flag, value in flags.items()):
                continue
            sizes = [max(each.heaviest.get(dim, 1), 1) for dim in kernel.dims]
            target = Target(
                key=Key.make(kernel.name, "cpu", flags),
                kernel=kernel,
                function=kernel.implementations[0].function,
                axes=tuple(Axis(1, size) for size in sizes),
            )
            large = affordable_shape(target, sizes, lambda s, t=target: t.work(s) < _CHECKED_FLOPS)  # type: ignore[misc]
            if shapes := list(dict.fromkeys(filter(None, (small_shape(target), large)))):
                request = CheckRequest(0, shapes, _HANG_SECONDS)
                if fault := check_results(target, request, backend, HostMemory(), lambda _: None):
                    return f"{kernel.name}: {fault.reason}"
    return None


def examine(
    path: str, environment: Environment, profile: Sequence[KernelProfile], seconds: float
) -> LibraryFacts | str:
    """The facts of a library, or why it gave none."""
    with tempfile.TemporaryDirectory() as scratch:

        def quietly() -> LibraryFacts:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            # libgomp keeps a team of threads for each thread, and a forked one's team is gone.
            thread = ThreadPoolExecutor(1)
            return thread.submit(_examine, path, environment, profile, scratch).result()

        ended = supervise(quietly, min(seconds, _HANG_SECONDS))
    return ended.value or str(ended.fault)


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
    """Sorts the libraries into those that can be tried, those that need relinking, and the rest."""

    first: RecordedRun
    keep: Collection[str]
    seconds_left: Callable[[], float]
    cores: int = field(default_factory=lambda: read_topology().quota)
    choices: list[LibraryChoice] = field(default_factory=list)
    need_relinking: list[LibraryChoice] = field(default_factory=list)
    rejected: list[tuple[LibraryChoice, str]] = field(default_factory=list)
    own: list[LibraryFacts] = field(default_factory=list)  # the one with the most time first

    def space(self, given: Mapping[str, str]) -> SettingSpace:
        """The settings to search, with the libraries that are `given` and those installed."""
        recording, calls, usage = self.first.recording, self.first.calls, self.first.usage
        installed = installed_libraries()
        main_file = {file: each.path for each in installed for file in each.files}
        paths = dict.fromkeys(main_file.get(f, f) for f in self.first.libraries)
        self.own = [f for path in paths if not isinstance(f := self._examine(path, {}), str)]
        cores = max(self.cores // usage.ranks, 1)
        by_threads = calls.groupby("threads")["seconds"].sum()
        is_threaded = len(by_threads) and any(facts.pool for facts in self.own)
        threads = int(by_threads.idxmax()) if is_threaded else cores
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
                    self._add_other(name, path, is_named=name in given)
        return SettingSpace(
            self.choices, threads=threads, cores=cores, openmp_spin=self._spin(), keep=self.keep
        )

    def _examine(self, path: str, environment: Environment) -> LibraryFacts | str:
        # A library that hangs must leave time for the program.
        return examine(path, environment, self.first.recording.kernels, self.seconds_left() / 4)

    def _spin(self) -> Environment | None:
        """What shortens the spin of each OpenMP that the program loads."""
        spin: dict[str, str] = {}
        for name in self.first.usage.libraries:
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

    def _add_other(self, name: str, path: str, *, is_named: bool) -> None:
        layers, loading = {}, settings.preloading(path)
        if Path(path).name.startswith("libmkl_rt"):
            # MKL's own OpenMP beside GNU's gives wrong results.
            if any(each.startswith("libgomp.so") for each in self.first.usage.libraries):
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
            self.rejected.append((choice, f"it needs relinking, since {obstacle}"))
            known = {each.description for each in (*self.choices, *self.need_relinking)}
            if is_named or (facts.family and facts.description not in known):
                self.need_relinking.append(choice)
        elif set(path) & set(":;") or " " in Path(path).name:
            self.rejected.append((choice, "the loader's variables cannot hold this path"))
        elif kept := choice.environment.keys() & self.keep:
            self.rejected.append((choice, f"it needs {min(kept)}, which --keep leaves alone"))
        else:
            self.choices.append(choice)

    def _pools(self, facts: LibraryFacts) -> tuple[ThreadPool, ...]:
        """Its threads, and those of the program's libraries if they keep some of the calls."""
        pools = [facts.pool] if facts.pool else []
        if self.first.usage.ranks > 1:  # a launcher may bind its ranks, which changes the default
            pools = [replace(pool, default=None) for pool in pools]
        lacks_some = facts.routines < len(self.first.recording.kernels)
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


def predict_gains(
    first: RecordedRun,
    libraries: Sequence[LibraryChoice],
    counts: Sequence[int],
    threads: int,
    seconds: float,
    limit: float,
) -> Predictions | str:
    """Calibrate for about `seconds`, and at most `limit`. Gives the reason if that fails.

    The first library with `threads`, which is among `counts`, is the program as it is.
    """
    recording, by_kernel = first.recording, first.seconds_by("kernel")
    total = sum(by_kernel.values())
    main = [k for k, spent in by_kernel.items() if spent > _LEAST_SHARE * total and kernels.find(k)]
    if not main or recording.out is None:
        return "the program's main routines have no built-in kernel"

    def totals(scratch: str) -> list[Total]:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        warnings.simplefilter("ignore")
        blas = {
            f"library{number}": load_under(each.path, each.loaded_under, scratch)
            for number, each in enumerate(libraries)
        }
        model = calibrate(
            out=Path(scratch, "calibration"),
            shapes=recording.out,
            kernels=main[:_MOST_KERNELS],
            blas=blas,
            workers={f"cpu-{name}": 1 for name in blas},
            threads=list(counts),
            budget=seconds,
            report=False,
            quiet=True,
        )
        return predict(model, shapes=recording.out, total=True)

    with tempfile.TemporaryDirectory() as scratch:
        ended = supervise(lambda: totals(scratch), limit)
    by_class = {each.device: each for each in ended.value or ()}
    found = {
        (library, count): by_class[device]
        for number, library in enumerate(libraries)
        for count in counts
        if (device := threaded_class(f"cpu-library{number}", count if len(counts) > 1 else 1))
        in by_class
    }
    if (as_is := found.get((libraries[0], threads))) is None:
        cause = DETAILS + ended.fault if ended.fault else ""
        return f"the program's own library got no model{cause}"
    share = recording.blas_seconds / recording.wall_seconds
    return {key: whole_run_gain(as_is, each, share) for key, each in found.items()}


def whole_run_gain(old: Total, new: Total, blas_share: float) -> Gain:
    """Scale each kernel's recorded time by the ratio of its two predictions.

    The machine's speed cancels in that ratio. All other time stays as it was recorded.
    """
    before = {each.kernel: each for each in old.kernels if each.seconds}
    pairs = [(before[each.kernel], each) for each in new.kernels if each.kernel in before]
    changes = (
        sum(a.share * (b.seconds / a.seconds - 1) for a, b in pairs),
        sum(a.share * (b.high / a.seconds - 1) for a, b in pairs),
        sum(a.share * (b.low / a.seconds - 1) for a, b in pairs),
    )
    return Gain(*(1 / (1 + blas_share * change) for change in changes))
