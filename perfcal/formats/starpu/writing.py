"""Exporting to StarPU: a folder for `STARPU_PERF_MODEL_DIR`, or a header of cost functions."""

from __future__ import annotations

import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

import pandas as pd

from perfcal.fit.classic import devices_of_kind
from perfcal.formats.base import ExportFiles
from perfcal.formats.code.functions import Function, function_of, lay_out, render
from perfcal.formats.code.header import C
from perfcal.formats.code.identifiers import PREFIX, Names, c_comment, prefixed, wrapped
from perfcal.formats.starpu.codelet_file import (
    CPU,
    CUDA,
    KIND_OF_TYPE,
    Block,
    HistoryEntry,
    StarpuWorker,
    format_codelet_file,
)
from perfcal.formats.starpu.histories import Z90
from perfcal.formats.starpu.symbols import (
    CHAMELEON,
    CHOLESKY,
    LAYOUTS,
    Symbol,
    elements,
    footprint,
    itemsize,
    kernel_flops,
    own_symbol,
)
from perfcal.formats.subject import provenance
from perfcal_runtime import kernels
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Cost, Model
from perfcal_runtime.models.classic import MICROSECOND

# Exporting a folder that StarPU takes as `STARPU_PERF_MODEL_DIR`.

DEFAULT_TILES = (128, 256, 320, 384, 480, 512, 640, 960, 1024)
MAX_TILE = 2**16
_INNER_BLOCKS = (32, 48)  # Chameleon's usual ones
_CALLED_SHAPES = 200  # of each kernel in a table of calls
_SAMPLES = 10  # the least count at which StarPU takes an entry as calibrated
_PRESETS = {"cholesky": CHOLESKY, "chameleon": CHAMELEON}


def write_histories(
    model: Model,
    host: str | None,
    tiles: Sequence[int],
    symbols: str | Mapping[str, str],
    calls: pd.DataFrame | None,
) -> ExportFiles:
    """A file for each symbol whose kernel the model has."""
    host = host or os.environ.get("STARPU_HOSTNAME") or socket.gethostname().partition(".")[0]
    if not re.fullmatch(r"\w[\w.-]*", host):
        raise InputError(f"--host must be a host name, such as node1, not {host!r}")
    for tile in tiles:
        if not (isinstance(tile, Integral) and 1 <= tile <= MAX_TILE):
            raise InputError(f"--tiles takes whole numbers from 1 to {MAX_TILE}, not {tile!r}")
    workers = list(workers_of(model))
    comments = wrapped(provenance(model))
    texts, notes = {}, []
    for symbol in _symbols(symbols):
        kernel = _kernel_of(model, symbol)
        if kernel is None:
            if symbols != "chameleon":
                wanted = symbol.precisions[0] + symbol.family
                notes.append(f"{symbol.name} is not written: the model has no {wanted}")
            continue
        if kernels.get(kernel).precision != symbol.precisions[0]:
            notes.append(f"{symbol.name} has {kernel}'s times, but StarPU's example uses floats")
        histories = {}
        for device in dict.fromkeys(str(worker.device) for worker in workers):
            if cost := _cost(model, kernel, device, symbol):
                shapes = _shapes(cost, tiles, calls)
                histories[device] = tuple(h for s in shapes for h in _histories(symbol, cost, s))
                notes += _extrapolations(cost, shapes)
            else:
                notes.append(
                    f"{kernel} has no model on {device}; StarPU calibrates it if run there"
                )
        blocks = [Block((w,), histories[w.device]) for w in workers if w.device in histories]
        texts[f"codelets/45/{symbol.name}.{host}"] = format_codelet_file(blocks, comments)
    if not texts:
        have = ", ".join(dict.fromkeys(entry.kernel for entry in model.file.entries))
        raise InputError(
            f"no symbol stands for a kernel of the model, which has {have}; "
            "give --symbols chameleon, or --symbols NAME=KERNEL"
        )
    return ExportFiles(texts, [*dict.fromkeys(notes), *_class_notes(workers)])


def workers_of(model: Model) -> Iterator[StarpuWorker]:
    """StarPU's device ids. One CPU id serves every core, unless cores are of several classes."""
    devices = {device.name: device for device in model.file.devices}
    timed = {entry.device for entry in model.file.entries}
    cpus = [name for name in devices_of_kind(model, "cpu") if name in timed]
    cores = [name for name in cpus for _ in range(max(devices[name].workers, 1))]
    for number, name in enumerate(cores if len(cpus) > 1 else cpus):
        yield StarpuWorker(CPU, number, device=name)
    gpus: dict[int, str] = {}
    for name in devices_of_kind(model, KIND_OF_TYPE[CUDA]):
        for memory in devices[name].memories:
            if name in timed and (match := re.fullmatch(r"cuda(\d{1,4})", memory)):
                gpus.setdefault(int(match[1]), name)
    for number, name in sorted(gpus.items()):
        yield StarpuWorker(CUDA, number, device=name)


def _class_notes(workers: Sequence[StarpuWorker]) -> list[str]:
    ids: dict[str | None, list[int]] = {}
    for worker in workers:
        if worker.type == CPU:
            ids.setdefault(worker.device, []).append(worker.id)
    if len(ids) < 2:
        return []
    order = ", ".join(f"{own[0]} to {own[-1]} are {name}" for name, own in ids.items())
    return [
        f"CPU workers {order}: set STARPU_PERF_MODEL_HOMOGENEOUS_CPU=0, and list the cores in "
        "that order in STARPU_WORKERS_CPUID. Otherwise every core takes the first class's times"
    ]


def _symbols(symbols: str | Mapping[str, str]) -> Sequence[Symbol]:
    if not isinstance(symbols, str):
        return [own_symbol(name, kernel, any_interface=False) for name, kernel in symbols.items()]
    if symbols not in _PRESETS:
        raise InputError(f"--symbols takes {', '.join(_PRESETS)} or NAME=KERNEL, not {symbols!r}")
    return _PRESETS[symbols]


def _cost(model: Model, kernel: str, device: str, symbol: Symbol) -> Cost | None:
    cost = model.find(kernel, device, symbol.variant)
    return cost if cost and set(cost.entry.dims) == set(kernels.get(kernel).dims) else None


def _kernel_of(model: Model, symbol: Symbol) -> str | None:
    for kernel in (letter + symbol.family for letter in symbol.precisions):
        if any(_cost(model, kernel, device.name, symbol) for device in model.file.devices):
            return kernel
    return None


def _shapes(cost: Cost, tiles: Sequence[int], calls: pd.DataFrame | None) -> list[dict[str, int]]:
    """Square tiles. Without a choice of them, the usual ones, and the shapes that were recorded."""
    dims = cost.dims
    shapes = [
        tuple({"l": 0, "ib": min(ib, tile)}.get(dim, tile) for dim in dims)
        for tile in tiles or DEFAULT_TILES
        for ib in _INNER_BLOCKS
    ]
    if not tiles:
        shapes += [each.shape for each in cost.entry.exact if max(each.shape) <= MAX_TILE]
    if not tiles and calls is not None and cost.entry.kernel in set(calls["kernel"]):
        own = calls[calls["kernel"] == cost.entry.kernel].groupby(list(dims), as_index=False)
        commonest = own["count"].sum().nlargest(_CALLED_SHAPES, "count")[list(dims)]
        called = commonest.astype(int).to_numpy().tolist()
        shapes += [tuple(each) for each in called if 0 < min(each) <= max(each) <= MAX_TILE]
    return [dict(zip(dims, shape, strict=True)) for shape in dict.fromkeys(shapes)]


def _histories(symbol: Symbol, cost: Cost, shape: dict[str, int]) -> Iterator[HistoryEntry]:
    kernel = cost.entry.kernel
    seconds, _, high, _ = cost.estimate(shape)
    item_bytes = itemsize(kernels.get(kernel).precision)
    for build, interface in itertools.product(symbol.layout.builds, symbol.interfaces):
        buffers = symbol.layout.buffers({**symbol.variant, **build}, **shape)
        yield HistoryEntry(
            footprint=int(footprint(buffers, item_bytes, interface)),
            size=elements(buffers) * item_bytes,
            flops=kernel_flops(kernel, symbol.variant, shape),
            mean=seconds / MICROSECOND,
            deviation=max(high - seconds, 0) / Z90 / MICROSECOND,
            count=_SAMPLES,
        )


def _extrapolations(cost: Cost, shapes: Sequence[dict[str, int]]) -> list[str]:
    subject = f"{cost.entry.kernel} on {cost.entry.device}"
    if cost.stands_in:
        return [f"{subject}: another variant stands in for the one that StarPU calls"]
    tiles = sorted({max(each.values()) for each in shapes if cost.estimate(each).extrapolated})
    return [f"{subject} is extrapolated at {', '.join(map(str, tiles))}"] if tiles else []


# `perfcal_starpu.h`: cost functions for StarPU's per-architecture models.

# Each dimension, from the matrices of a task. Products of sides make transposition irrelevant.
_ROWS, _COLUMNS = "perfcal_starpu_rows(task, {})".format, "perfcal_starpu_columns(task, {})".format
_INNER = f"{_ROWS(0)} * {_COLUMNS(0)} / perfcal_max(1, {{}})".format
_LEFT = f"{_ROWS(0)} < {_COLUMNS(1)} || {_ROWS(0)} > {_COLUMNS(1)}"
_TRIANGULAR = {"m": f"{_LEFT} ? {_COLUMNS(1)} : {_ROWS(1)}", "n": _ROWS(0)}
_RANK_K = {"n": _ROWS(1), "k": _INNER(_ROWS(1))}
_OF_TASK = {
    "gemm": {"m": _ROWS(2), "n": _COLUMNS(2), "k": _INNER(_ROWS(2))},
    "trsm": _TRIANGULAR,
    "trmm": _TRIANGULAR,
    "syrk": _RANK_K,
    "herk": _RANK_K,
    "potrf": {"n": _ROWS(0)},
    "sytrf": {"n": _ROWS(0)},
    "getrf": {"m": _ROWS(0), "n": _COLUMNS(0)},
}


class _CostFunction(NamedTuple):
    kernel: str
    name: str
    by_shape: str
    parameters: tuple[str, ...]
    branches: list[tuple[str, str]]  # a condition on the device, and a call
    of_task: list[str] | None


def format_cost_header(model: Model, prefix: str = PREFIX) -> str:
    functions = lay_out(model, C)
    taken = [name for each in functions for name in (each.name, each.alias) if name]
    names = Names([*taken, "perfcal_starpu_rows", "perfcal_starpu_columns"])
    workers = list(workers_of(model))
    listed = dict.fromkeys(entry.kernel for entry in model.file.entries)
    made = [_kernel(model, kernel, workers, functions, names) for kernel in listed]
    return render(
        "perfcal_starpu.h",
        prefix,
        comment=c_comment,
        provenance=provenance(model),
        named=lambda code: prefixed(code, prefix),
        kernels=[each for each in made if each.branches],
    )


def _kernel(
    model: Model,
    kernel: str,
    workers: Sequence[StarpuWorker],
    functions: list[Function],
    names: Names,
) -> _CostFunction:
    first = next(f for f in functions if f.entry and f.entry.kernel == kernel)
    assert first.entry is not None
    parameters = dict(zip(first.entry.dims, first.parameters, strict=True))
    family = kernels.family_of(kernel) if kernels.find(kernel) else ""
    variant = LAYOUTS[family].variant if family in LAYOUTS else {}
    branches = []
    for device, condition in _conditions(workers):
        cost = model.find(kernel, device, variant)
        if cost and set(cost.entry.dims) == set(parameters):
            arguments = ", ".join(parameters[dim] for dim in cost.dims)
            branches.append((condition, f"{function_of(cost.entry, functions)}({arguments})"))
    of_task = _OF_TASK.get(family, {})
    return _CostFunction(
        kernel,
        names.claim("starpu", kernel),
        names.claim("starpu", kernel, "shape"),
        first.parameters,
        branches,
        [of_task[dim] for dim in parameters] if of_task and {*of_task} == {*parameters} else None,
    )


def _conditions(workers: Sequence[StarpuWorker]) -> Iterator[tuple[str, str]]:
    """For each device class, a C condition. The only class of a type serves every id."""
    for (kind, device), run in itertools.groupby(workers, lambda w: (w.type, w.device)):
        ids = [worker.id for worker in run]
        condition = f"device->type == STARPU_{'CPU' if kind == CPU else 'CUDA'}_WORKER"
        if any(other.type == kind and other.device != device for other in workers):
            condition += f" && device->devid >= {ids[0]} && device->devid <= {ids[-1]}"
        yield str(device), condition
