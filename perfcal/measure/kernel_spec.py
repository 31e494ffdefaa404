"""What `--kernels` and `--precisions` mean.

gemm  dgemm  all          a family in each precision, one kernel, every family
gemm:NN  gemm:transa=T:beta=0  gemm:all          variants
my_file.py:fft  package.module:fft  my_file.py   a user's codelet, or all in a file
"""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cloudpickle

from perfcal.measure.records import RecordedUse
from perfcal.samples.table import RESERVED
from perfcal_runtime import kernels
from perfcal_runtime.codelets import Codelet, Shape
from perfcal_runtime.errors import InputError

KernelNames = str | Codelet | Sequence[str | Codelet]

#: What a tiled Cholesky needs. A real herk is syrk.
DEFAULT_KERNELS = ("gemm", "trsm", "herk", "potrf")
#: What else `linalg` calls by default, on NumPy's row-major arrays too. These get less time each.
_LINALG_VARIANTS = (
    *("potrf:U", "trsm:LUTN", "trsm:LUCN", "herk:UC", "gemm:TN", "gemm:CN"),  # row-major Cholesky
    *("gemm:NN", "gemm:NN0", "trsm:LLNN", "trsm:RUNN"),  # products and triangular solves
    *("geqrt", "gemqrt", "tpqrt", "tpmqrt"),
)
_LINALG_WEIGHT = 0.45
DEFAULT_PRECISIONS = ("s", "d")


class Choice(NamedTuple):
    kernel: Codelet
    flags: dict[str, str]
    explicit: bool = False  # whether the variant was named
    is_optional: bool = False  # whether a machine that cannot run it goes without a warning
    weight: float = 1.0  # its share of the time, relative to the others
    # What an application's calls of it say:
    focus: tuple[tuple[Shape, float], ...] = ()  # see `Target`
    recorded: RecordedUse = RecordedUse()


def choose(names: KernelNames | None, precisions: str | Sequence[str] | None) -> list[Choice]:
    """The kernels and variants that these names stand for, each once. Users' files are run."""
    letters = _precisions(DEFAULT_PRECISIONS if precisions is None else precisions)
    items = _items(DEFAULT_KERNELS if names is None else names)
    if not items:
        raise InputError("kernels: none were named; give some, as in --kernels gemm,trsm")
    modules: dict[str, ModuleType] = {}
    found = [choice for item in items for choice in _expand(item, letters, modules)]
    by_name: dict[str, Codelet] = {}
    for kernel in (each.kernel for each in found):
        require_calibratable(kernel)
        if by_name.setdefault(kernel.name, kernel) is not kernel:
            raise InputError(f"kernels: two are called {kernel.name!r}; give one another `name=`")
    chosen = {(each.kernel.name, *each.flags.items()): each for each in found}
    for each in choose(_LINALG_VARIANTS, letters) if names is None else ():
        further = each._replace(weight=_LINALG_WEIGHT * each.weight, is_optional=True)
        chosen.setdefault((each.kernel.name, *each.flags.items()), further)
    return list(chosen.values())


def _items(names: KernelNames) -> list[str | Codelet]:
    listed = [names] if isinstance(names, str | Codelet) or callable(names) else list(names)
    items: list[str | Codelet] = []
    for name in listed:
        if isinstance(name, str):
            items += filter(None, map(str.strip, name.split(",")))
        elif isinstance(name, Codelet):
            items.append(name)
        else:
            raise InputError(f"kernels: {name!r} is no name and no codelet; decorate with @codelet")
    return items


def _precisions(given: str | Sequence[str]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    words = [word.strip().lower() for text in texts for word in str(text).split(",")]
    for word in words if any(words) else [" "]:
        if not set(word) <= set(kernels.PRECISIONS):
            raise InputError(
                f"precisions: {word.strip()!r} is none of s (float32), d (float64), "
                "c (complex64) and z (complex128)"
            )
    return list(dict.fromkeys("".join(words)))


def _expand(
    item: str | Codelet, letters: Sequence[str], modules: dict[str, ModuleType]
) -> Iterator[Choice]:
    if isinstance(item, Codelet):
        yield from _variants(item, [])
        return
    head, *rest = (part.strip() for part in item.split(":"))
    name = head.lower()
    if name == "all" or name in kernels.FAMILIES:
        for family in kernels.MAIN_FAMILIES if name == "all" else [name]:
            for letter in letters:
                yield from _variants(kernels.get(letter + family), rest)
                if name == "syrk":  # in complex arithmetic, what Cholesky calls is herk
                    adjoint = [re.sub(r"[Tt](?!.*=)", "C", part) for part in rest]
                    yield from _variants(kernels.get(letter + "herk"), adjoint)
    elif kernels.find(name) is not None or not (rest or head.endswith(".py")):
        yield from _variants(_built_in(name), rest)
    else:
        if head not in modules:
            modules[head] = _load(head)
        for kernel in _codelets(modules[head], head, rest[0] if rest else None):
            yield from _variants(kernel, rest[1:])


def _built_in(name: str) -> Codelet:
    kernel = kernels.find(name)
    if kernel is None:
        raise InputError(f"kernels: there is no kernel {name!r}; {_what_exists()}")
    return kernel


def _what_exists() -> str:
    return (
        f"choose from {', '.join(kernels.FAMILIES)} (dgemm names one precision), "
        "or name your own as FILE.py:NAME"
    )


def _variants(kernel: Codelet, parts: Sequence[str]) -> Iterator[Choice]:
    wanted = {flag: list(values[:1]) for flag, values in kernel.flags.items()}
    for part in parts:
        if part.lower() == "all":
            wanted = {flag: list(values) for flag, values in kernel.flags.items()}
            continue
        flag, equals, value = (text.strip() for text in part.partition("="))
        if not equals and len(part) > len(wanted):
            raise _bad_variant(kernel, f"{part!r} is no variant")
        for name, text in [(flag, value)] if equals else zip(wanted, part, strict=False):
            name = name if name in wanted else name.lower()
            if name not in wanted:
                raise _bad_variant(kernel, f"there is no flag {name!r}")
            wanted[name] = _values(kernel, name, text)
    weight = max(2 * len(kernel.dims) - 1, 1)  # more dimensions need more shapes
    for values in itertools.product(*wanted.values()):
        yield Choice(kernel, dict(zip(wanted, values, strict=True)), bool(parts), weight=weight)


def _values(kernel: Codelet, flag: str, text: str) -> list[str]:
    allowed = list(kernel.flags[flag])
    value = kernel.spellings.get(text, text)
    if value not in (*allowed, "all"):
        raise _bad_variant(kernel, f"{flag} cannot be {text!r}")
    return [value] if value in allowed else allowed


def _bad_variant(kernel: Codelet, cause: str) -> InputError:
    flags = ", ".join(f"{flag} ({'/'.join(values)})" for flag, values in kernel.flags.items())
    advice = f"its flags, in order, are {flags}" if flags else "it has no flags"
    return InputError(f"kernels: {kernel.name}: {cause}; {advice}")


def _load(source: str) -> ModuleType:
    """Import a file or a module, with its folder or the current one on the path meanwhile."""
    path = Path(source).expanduser()
    is_file = source.endswith(".py")
    if is_file and not path.is_file():
        raise InputError(f"kernels: there is no file {source}; check the path")
    folder = os.fspath(path.absolute().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        missing = getattr(error, "name", None) if isinstance(error, ModuleNotFoundError) else None
        if missing and not is_file and f"{source}.".startswith(f"{missing}."):
            cause = f"there is no kernel or module {source!r}; {_what_exists()}"
        else:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {f.lineno}" for f in frames if Path(f.filename).name == path.name]
            cause = f"{source}{''.join(lines[-1:])}: {type(error).__name__}: {error}; correct it"
        raise InputError(f"kernels: {cause}") from error
    finally:
        sys.path.remove(folder)


def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"perfcal_kernels_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # No other process can import it by this name, so its kernels travel with their code.
    cloudpickle.register_pickle_by_value(module)
    return module


def _codelets(module: ModuleType, source: str, name: str | None) -> list[Codelet]:
    held = {key: value for key, value in vars(module).items() if isinstance(value, Codelet)}
    if name is None:
        chosen = [each for each in held.values() if each.dims and each.inputs]
    else:
        chosen = [each for key, each in held.items() if name in (key, each.name)]
    if not chosen:
        lack = "that has `dims` and `inputs`" if name is None else repr(name)
        advice = f"it has {', '.join(held)}" if held else "decorate a function with @codelet"
        raise InputError(f"kernels: {source} has no codelet {lack}; {advice}")
    return chosen


def require_calibratable(kernel: Codelet) -> None:
    if not kernel.dims or kernel.inputs is None:
        raise InputError(
            f"kernels: {kernel.name} needs `dims` and `inputs` to be calibrated, as in "
            "@codelet(modes=(RW,), dims=('n',), inputs=lambda rng, n: [rng.random(n)])"
        )
    for name in (*kernel.dims, *kernel.flags):
        if name in RESERVED:
            raise InputError(
                f"kernels: {kernel.name}: {name!r} is a column of samples.csv; "
                "give that dimension or flag another name"
            )
    for flag, values in kernel.flags.items():
        if not values or not all(isinstance(value, str) for value in values):
            raise InputError(
                f"kernels: {kernel.name}: the values of {flag} must be text, not {values!r}; "
                "for a switch, write ('0', '1')"
            )
