"""Operands for timed calls, at little cost.

Built-in kernels get views of pools of small random numbers, which are filled once. Results never
feed back into inputs: written operands have a pool of their own, or are refilled after their call.
A matrix that must be well conditioned gets ones on its diagonal meanwhile.

    warm   each call's operands lie packed at the start of the pools
    cold   each call has operands of its own, which are in no cache (see `caches`)

On a CPU, cold operands are neighbouring tiles of one large matrix, as in a tiled run. The time of
a short call depends on where they lie, so that matrix's leading dimension changes between samples.
They must not lie right below the same operands of the call before, since the hardware would have
prefetched them: a gemm with a small k then takes a quarter less.

For an application, matrices have its leading dimension in both modes, and vectors its increment.

Other kernels get copies of what their own `inputs` made. What a call overwrites is restored before
it is used again, unless the kernel is `repeatable`.
"""

from __future__ import annotations

import math
import random
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from perfcal.measure.caches import LEAST_CACHE_BYTES, cache_share, line_flusher
from perfcal.measure.command import ReportedSeconds
from perfcal.measure.records import Target
from perfcal_runtime.codelets import OperandSpec, Shape, call_args
from perfcal_runtime.devices import Array
from perfcal_runtime.devices.routines import DType
from perfcal_runtime.models.schema import Key

#: Entries are this small so that, with ones on its diagonal, a matrix is close to the identity.
#: Solving, multiplying or factorising again and again then leaves all values ordinary.
_SCALE = 2.0**-13
#: The leading dimensions of cold tiles: odd multiples of 16, and so no powers of two.
_LEADING_DIMENSIONS = range(1616, 2656, 32)
#: Tiles start on multiples of this many rows, and keep as many free below them for prefetchers.
_BAND = 32
_ALIGNMENT = 128  # elements
#: An application's stride is typical of all its sizes, and would spread the largest too far.
_WIDEST_SPAN = 2**24  # elements
#: Each cold pool, and the buffer that is swept, is this many times the cache.
_POOL_MULTIPLE, _SWEEP_MULTIPLE = 4, 2
#: Random numbers that are drawn. The pools are copies of them, from shifting offsets.
_DRAWN, _PLAY = 2**18, 2**14
#: Limits on the users' inputs that are kept, and on the copies of them that are staged at once.
_KEPT_BYTES, _STAGED_BYTES = 2**28, 2**26


#: A pool's type of element, whether it is for written operands alone, and its cache mode.
_PoolKey = tuple[DType, bool, str]


class Allocator(Protocol):
    """The part of `DeviceMemory` that the host has too."""

    def allocate(self, shape: tuple[int, ...], dtype: DType, order: str) -> Array: ...

    def copy(self, target: Array, source: Array) -> None: ...

    def cache_bytes(self) -> int: ...


class HostMemory:
    """Pages lie on the NUMA node of the thread that first writes them."""

    def __init__(self, workers: int = 1) -> None:
        self._workers = workers

    def allocate(self, shape: tuple[int, ...], dtype: DType, order: str) -> Array:
        return np.empty(shape, dtype, order="F" if order == "F" else "C")

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def cache_bytes(self) -> int:
        return cache_share(self._workers)


class StagedCall(NamedTuple):
    """A call on operands of its own."""

    run: Callable[[], object]
    renew: Callable[[], None] | None = None  # prepares for another run, where that takes anything
    operands: Sequence[Array] = ()  # without the workspaces, which stay in the caches


def clone(memory: Allocator, array: Array) -> Array:
    """A contiguous copy of a host array in `memory`, in the same order."""
    order = "F" if array.ndim > 1 and array.strides[0] < array.strides[-1] else "C"
    made = memory.allocate(array.shape, array.dtype, order)
    memory.copy(made, array)
    return made


def arguments(target: Target, shape: Shape) -> dict[str, Any]:
    if isinstance(target.function, ReportedSeconds):
        return target.named(shape) | target.flags
    return call_args(target.kernel, target.function, target.named(shape), target.flags)


def make_inputs(target: Target, shape: Shape, seed: int) -> list[Array]:
    """Host operands from the kernel's own `inputs`."""
    kernel = target.kernel
    assert kernel.inputs is not None
    made = kernel.inputs(np.random.default_rng(seed), **target.named(shape), **target.flags)
    arrays = [made] if isinstance(made, np.ndarray) else list(made)
    if len(arrays) != len(kernel.modes) or not all(isinstance(a, np.ndarray) for a in arrays):
        found = ", ".join(type(each).__name__ for each in arrays)
        raise TypeError(f"inputs must give {len(kernel.modes)} NumPy array(s), not ({found})")
    # The codelet would otherwise convert them within the timed call.
    return [each.copy(kernel.order) for each in arrays] if kernel.order else arrays


def operand_specs(target: Target, shape: Shape) -> Sequence[OperandSpec]:
    assert target.kernel.operands is not None
    return target.kernel.operands(**target.named(shape), **target.flags)


def operand_bytes(target: Target, shape: Shape) -> int:
    specs = operand_specs(target, shape)
    return sum(math.prod(map(int, each.shape)) * each.dtype.itemsize for each in specs)


def uses_pools(target: Target) -> bool:
    """Whether any small random numbers make valid operands for the kernel."""
    return target.is_built_in and not target.kernel.needs_inputs


class _Noise:
    """A source of small random numbers of one type, at the speed of a copy in the same memory."""

    def __init__(self, memory: Allocator, dtype: DType, seed: int) -> None:
        self._memory, self._offsets = memory, random.Random(seed)
        real = np.finfo(dtype).dtype
        count = (_DRAWN + _PLAY) * dtype.itemsize // real.itemsize
        values = (np.random.default_rng(seed).random(count, real) - 0.5) * (2 * _SCALE)
        self._values = clone(memory, values.view(dtype))

    def fill(self, array: Array) -> None:
        """Fill a vector or a matrix. Each part comes from another offset, to keep the full rank."""
        rows = array.shape[0]
        for top in range(0, rows, _DRAWN):
            height = min(rows - top, _DRAWN)
            if array.ndim == 1:
                self._memory.copy(array[top : top + height], self._take(height))
                continue
            for left in range(0, array.shape[1], _DRAWN // height):
                part = array[top : top + height, left : left + _DRAWN // height]
                self._memory.copy(part, self._take(part.size).reshape(part.shape, order="F"))

    def _take(self, count: int) -> Array:
        start = self._offsets.randrange(_PLAY)
        return self._values[start : start + count]


def filled_matrix(memory: Allocator, order: int, dtype: DType) -> Array:
    values = np.random.default_rng(order).uniform(-_SCALE, _SCALE, (order, order))
    return clone(memory, np.asfortranarray(values, dtype))


class _View(NamedTuple):
    array: Array
    diagonal: Array | None  # of a matrix that needs a large one


class _OperandPool:
    """A flat array of random numbers from which operands are cut, one after another."""

    def __init__(self, memory: Allocator, noise: _Noise, dtype: DType, size: int) -> None:
        self.size = size
        self.values = memory.allocate((size + _ALIGNMENT,), dtype, "C")
        if isinstance(self.values, np.ndarray):  # malloc aligns to less than a cache line
            self.values = self.values[-self.values.ctypes.data % 64 // dtype.itemsize :]
        noise.fill(self.values)
        self.rewind()

    def rewind(self) -> None:
        self.used = 0
        #: The leading dimension, the start and the first free row of the columns being filled.
        self._ld = self._start = self._row = 0

    def reserve(self, spec: OperandSpec, ld: int) -> tuple[int, int]:
        """The start of the next operand's columns, and its first row. `used` may pass `size`."""
        rows = int(spec.shape[0]) if len(spec.shape) == 2 else 1
        if not ld or ld != self._ld or self._row + rows > ld:
            self._ld, self._start, self._row = ld, self.used, 0
        row, self._row = self._row, self._row + rows + -rows % _BAND + _BAND
        self.used = max(self.used, self._start + _elements(spec, ld))
        return self._start, row

    def cut(self, spec: OperandSpec, ld: int, start: int, row: int) -> _View:
        """An operand with this leading dimension or increment. It is packed for 0."""
        shape = tuple(map(int, spec.shape))
        count = math.prod(shape)
        if ld:
            block = self.values[start : start + ld * shape[-1]].reshape((ld, shape[-1]), order="F")
            array = block[row : row + shape[0]] if len(shape) == 2 else block[row]
        else:
            array = self.values[start : start + count].reshape(shape, order="F")
        if spec.content != "dominant" or not count:
            return _View(array, None)
        first, step = start + row, (ld or shape[0]) + 1
        return _View(array, self.values[first : first + (min(shape) - 1) * step + 1 : step])


class _Cut(NamedTuple):
    """Where one operand of a shape's calls comes from."""

    spec: OperandSpec
    pool: _PoolKey | None  # None for a workspace
    ld: int


def _strides(target: Target, specs: Sequence[OperandSpec], usual: int) -> list[int]:
    """Each operand's leading dimension or increment on a CPU, with 0 for a packed one."""
    strides = [_leading_dimension(target, spec.shape, usual) for spec in specs]
    if target.increment > 1:
        vectors = [i for i, s in enumerate(specs) if len(s.shape) == 1 and s.content == "random"]
        # A table has one increment for a call. Programs swap or rotate two rows of a matrix, but
        # otherwise mostly pair one row with a contiguous vector.
        are_rows = all(target.kernel.modes[i].writes for i in vectors)
        for i in vectors if are_rows else vectors[:1]:
            strides[i] = max(min(target.increment, _WIDEST_SPAN // max(specs[i].shape[0], 1)), 2)
    return strides


def _leading_dimension(target: Target, shape: Sequence[int], usual: int) -> int:
    """A matrix is a tile if it fits in the rows of the large one, and wastes little of it."""
    if len(shape) != 2:
        return 0
    if (ld := target.leading_dimension) is not None:
        return ld if shape[0] < ld and ld * shape[1] <= _WIDEST_SPAN else 0
    ld = usual if shape[0] <= usual else _LEADING_DIMENSIONS[-1]
    return ld if target.cache == "cold" and shape[0] <= ld and shape[1] <= 4096 else 0


def _elements(spec: OperandSpec, ld: int) -> int:
    """The most of a pool that this operand takes."""
    count = int(ld * spec.shape[-1] if ld else math.prod(spec.shape))
    return count + -count % _ALIGNMENT + _ALIGNMENT


def _cold_pool_count(targets: Iterable[Target]) -> int:
    """The most there are: for each precision, one that is read and one that is written."""
    cold = (each for each in targets if each.cache == "cold" and uses_pools(each))
    return 2 * len({each.kernel.precision for each in cold})


class OperandSource:
    """Stages calls in one worker's memory. `release` ends a set of them.

    The cold pools of `targets` take `allowance` bytes at most, unless one call needs more.
    `is_cold` is False if that is too little to keep their operands out of the cache.
    """

    def __init__(
        self,
        memory: Allocator,
        seed: int,
        targets: Iterable[Target] = (),
        allowance: float = math.inf,
    ) -> None:
        self.memory, self._seed = memory, seed
        self._flush_lines = line_flusher() if isinstance(memory, HostMemory) else None
        cache = memory.cache_bytes()
        affordable = allowance / (_POOL_MULTIPLE * _cold_pool_count(targets) + _SWEEP_MULTIPLE)
        #: The cache that the pools are sized for.
        self._cache_bytes = int(
            min(cache, affordable, LEAST_CACHE_BYTES if self._flush_lines else math.inf)
        )
        self.is_cold = bool(self._flush_lines) or _SWEEP_MULTIPLE * self._cache_bytes >= cache
        self._pools: dict[_PoolKey, _OperandPool] = {}
        self._noises: dict[DType, _Noise] = {}
        self._constants: dict[tuple[DType, int], Array] = {}
        self._inputs: OrderedDict[tuple[Key, Shape], list[Array]] = OrderedDict()
        self._kept_bytes = self._staged_bytes = 0
        self._to_refill: list[tuple[_Noise, Array]] = []
        self._touched = False  # whether staging has brought cold operands into the cache
        self._sweep_buffers: list[Array] = []
        self._random = random.Random(seed)
        self._usual_ld = _LEADING_DIMENSIONS[0]

    def stage(
        self, target: Target, shape: Shape, count: int, *, must_fit: bool
    ) -> list[StagedCall]:
        """Up to `count` calls with operands of their own. Warm calls all share one set.

        It gives none if there is no room until the next `release`, unless it `must_fit`.
        """
        count = count if target.cache == "cold" else 1
        args = arguments(target, shape)
        if uses_pools(target):
            return self._from_pools(target, operand_specs(target, shape), args, count, must_fit)
        return self._from_inputs(target, shape, args, count, must_fit)

    def flush(self, calls: Iterable[StagedCall], *, have_run: bool = False) -> None:
        """Remove the operands of these cold calls from the caches."""
        if self._flush_lines is not None:
            for call in calls:
                for operand in call.operands:
                    self._flush_lines(operand)
        elif self._touched or have_run:
            self._sweep()
        self._touched = False

    def _sweep(self) -> None:
        if not self._sweep_buffers:
            on_host = isinstance(self.memory, HostMemory)
            ones = np.ones(_SWEEP_MULTIPLE * self._cache_bytes // 8)
            self._sweep_buffers = [ones] if on_host else [clone(self.memory, ones) for _ in "ab"]
        if len(self._sweep_buffers) == 1:
            self._sweep_buffers[0][::8].sum()  # one word of each cache line
        else:
            self.memory.copy(*self._sweep_buffers)

    def release(self) -> None:
        """Put random numbers back wherever the staged calls have left others."""
        for noise, array in self._to_refill:
            noise.fill(array)
        self._to_refill.clear()
        self._usual_ld = self._random.choice(_LEADING_DIMENSIONS)
        self._staged_bytes = 0

    def _from_pools(
        self,
        target: Target,
        specs: Sequence[OperandSpec],
        args: dict[str, Any],
        count: int,
        must_fit: bool,
    ) -> list[StagedCall]:
        is_cold, on_host = target.cache == "cold", isinstance(self.memory, HostMemory)
        lds = _strides(target, specs, self._usual_ld) if on_host else [0] * len(specs)
        # Refilling a written operand brings it into the cache, which only a flush undoes.
        is_shared = is_cold and self._flush_lines is not None
        cuts, needs = [], Counter[_PoolKey]()
        for spec, mode, ld in zip(specs, target.kernel.modes, lds, strict=True):
            key: _PoolKey = spec.dtype, mode.writes and not is_shared, target.cache
            is_pooled = spec.content in ("random", "dominant")
            cuts.append(_Cut(spec, key if is_pooled else None, ld))
            if is_pooled:
                needs[key] += _elements(spec, ld)
        for key, need in needs.items() if must_fit else ():
            self._make_room(key, need, min(count, 2))
        calls: list[StagedCall] = []
        while len(calls) < count and (views := self._views(cuts)):
            calls.append(self._pooled_call(target, cuts, views, args))
        self._touched |= is_cold and any(spec.content == "dominant" for spec in specs)
        return calls if must_fit or len(calls) == count else []

    def _make_room(self, key: _PoolKey, need: int, calls: int) -> None:
        """Enlarge the pool for one call's `need`, and rewind it unless so many calls fit."""
        pool, dtype, is_cold = self._pools.get(key), key[0], key[2] == "cold"
        if pool is None or pool.size < need:
            least = _POOL_MULTIPLE * self._cache_bytes // dtype.itemsize if is_cold else 0
            size = max(need * 5 // 4, least, 2**16)  # with room, since refilling it takes time
            pool = self._pools.pop(key, None)  # freed first, since both may not fit
            del pool
            self._pools[key] = _OperandPool(self.memory, self._noise(dtype), dtype, size)
            self._touched |= is_cold
        elif not is_cold or pool.used + calls * need > pool.size:
            pool.rewind()

    def _views(self, cuts: Sequence[_Cut]) -> list[_View]:
        """The operands of one more call, or none if a pool has no room for them."""
        views = []
        for spec, key, ld in cuts:
            if key is None:
                views.append(_View(self._workspace(spec), None))
                continue
            if (pool := self._pools.get(key)) is None:
                return []
            place = pool.reserve(spec, ld)
            if pool.used > pool.size:
                return []
            views.append(pool.cut(spec, ld, *place))
        return views

    def _pooled_call(
        self, target: Target, cuts: Sequence[_Cut], views: Sequence[_View], args: dict[str, Any]
    ) -> StagedCall:
        pooled, changed = [], []
        compounds = any(view.diagonal is not None for view in views)
        for (_, key, _), view, mode in zip(cuts, views, target.kernel.modes, strict=True):
            if key is None:
                continue
            noise, has_own_pool = self._noises[key[0]], key[1]
            pooled.append(view.array)
            if view.diagonal is not None:
                self._set_diagonal(view)
                self._to_refill.append((noise, view.diagonal))
            if not (mode.writes and view.array.size):
                continue
            if not target.kernel.repeatable:
                changed.append((noise, view))
            # Short calls are looped, so their sums would grow in the same few places. Products
            # with a matrix near the identity compound, so they would overflow in a long run.
            is_small = view.array.size < 2**12
            if not (target.kernel.repeatable and has_own_pool) or is_small or compounds:
                self._to_refill.append((noise, view.array))

        def renew() -> None:
            for noise, view in changed:
                noise.fill(view.array)
                self._set_diagonal(view)

        run = partial(target.function, *(view.array for view in views), **args)
        return StagedCall(run, renew if changed else None, pooled)

    def _set_diagonal(self, view: _View) -> None:
        if view.diagonal is not None:
            self.memory.copy(view.diagonal, self._constant(view.array.dtype, 1, len(view.diagonal)))

    def _workspace(self, spec: OperandSpec) -> Array:
        """All calls share their workspaces, as a worker's tasks do."""
        shape = tuple(map(int, spec.shape))
        return self._constant(spec.dtype, 0, math.prod(shape)).reshape(shape, order="F")

    def _constant(self, dtype: DType, value: int, length: int) -> Array:
        held = self._constants.get((dtype, value))
        if held is None or len(held) < length:
            held = clone(self.memory, np.full(2 * length + 1, value, dtype))
            self._constants[dtype, value] = held
        return held[:length]

    def _noise(self, dtype: DType) -> _Noise:
        if dtype not in self._noises:
            self._noises[dtype] = _Noise(self.memory, dtype, self._seed)
        return self._noises[dtype]

    def _from_inputs(
        self, target: Target, shape: Shape, args: dict[str, Any], count: int, must_fit: bool
    ) -> list[StagedCall]:
        originals = self._originals(target, shape)
        size = max(_total_bytes(originals), 1)
        fitting = min(count, (_STAGED_BYTES - self._staged_bytes) // size)
        if fitting < count and not must_fit:
            return []
        self._staged_bytes += max(fitting, 1) * size
        self._touched |= target.cache == "cold" and bool(originals)
        return [self._copied_call(target, args, originals) for _ in range(max(fitting, 1))]

    def _originals(self, target: Target, shape: Shape) -> list[Array]:
        key = target.key, shape
        if key not in self._inputs:
            self._inputs[key] = make_inputs(target, shape, self._seed)
            self._kept_bytes += _total_bytes(self._inputs[key])
            while self._kept_bytes > _KEPT_BYTES and len(self._inputs) > 1:
                self._kept_bytes -= _total_bytes(self._inputs.popitem(last=False)[1])
        self._inputs.move_to_end(key)
        return self._inputs[key]

    def _copied_call(
        self, target: Target, args: dict[str, Any], originals: list[Array]
    ) -> StagedCall:
        operands = [clone(self.memory, array) for array in originals]

        def renew() -> None:
            for mode, operand, array in zip(target.kernel.modes, operands, originals, strict=True):
                if mode.reads and mode.writes:
                    self.memory.copy(operand, array)

        return StagedCall(partial(target.function, *operands, **args), renew, operands)


def _total_bytes(arrays: Sequence[Array]) -> int:
    return sum(array.nbytes for array in arrays)
