"""Times shapes with `timer.c` on SciPy's BLAS, as the truth that models are held to."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from perfcal_runtime.devices.cpu.library import load_library

DIMS = {"gemm": "mnk", "trsm": "mn", "syrk": "nk", "potrf": "n"}
#: For each family: its arguments as `timer.c` spells them, its sizes, and its operands' shapes.
_CALLS = {
    "gemm": ("{transa}{transb}iii1mm{beta}m", "m n k", "m,k k,n m,n"),
    "trsm": ("{side}{uplo}{transa}{diag}ii1tm", "m n", "side,side m,n"),
    "syrk": ("{uplo}{trans}ii1m{beta}m", "n k", "n,k n,n"),
    "potrf": ("{uplo}its", "n", "n,n"),
    "geqrt": ("iiimmws", "m n ib", "m,n ib,least"),
    "gemqrt": ("LTiiiimmmws", "m n k ib", "m,k ib,k m,n"),
    "tpqrt": ("iiiimmmws", "m n l ib", "n,n m,n ib,n"),
    "tpmqrt": ("LTiiiiimmmmws", "m n k l ib", "m,k ib,k k,n m,n"),
}
_MAIN_FLAGS = {
    "gemm": {"transa": "N", "transb": "T", "beta": "1"},
    "trsm": {"side": "R", "uplo": "L", "transa": "T", "diag": "N"},
    "syrk": {"uplo": "L", "trans": "N", "beta": "1"},
    "potrf": {"uplo": "L"},
}
_POOL_BYTES = 380_000_000


class _Timer(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("dgemm", "pool", "workspace", "fresh")),
        *((name, ctypes.c_long) for name in ("item_bytes", "cold", "ld", "columns")),
        ("cursor", ctypes.c_long * 3),
    )


@functools.cache
def _time_round() -> ctypes._CFuncPtr:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("timer.c"), f"{folder}/timer.so"
        flags = ["-O2", "-std=gnu11", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        function = ctypes.CDLL(built).time_round
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    return function


def log_uniform_shapes(kernel: str, count: int, seed: int) -> pd.DataFrame:
    """Distinct shapes whose sizes are log-uniform in 8..1024.

    QR has an inner block of 16, 32 or 64, and a flat or a binary tree, as tile algorithms do.
    """
    family, rng = kernel[1:], np.random.default_rng(seed)
    dims = _CALLS[family][1].split()
    logs = rng.uniform(np.log(8), np.log(1024), (count, len(dims)))
    shapes = pd.DataFrame(np.rint(np.exp(logs)).astype(int), columns=dims)
    if family == "gemqrt":
        shapes["k"] = np.minimum(shapes.m, shapes.k)
    if "ib" in dims:
        reflectors = shapes.get("k", shapes.n if "l" in dims else np.minimum(shapes.m, shapes.n))
        shapes["ib"] = np.minimum(rng.choice([16, 32, 64], count), reflectors)
        if "l" in dims:
            shapes["l"] = rng.integers(0, 2, count) * np.minimum(shapes.m, reflectors)
    return shapes.drop_duplicates()


def at_baseline(rounds: np.ndarray) -> np.ndarray:
    """Each shape's median over the rounds that lie within 8% of its quickest ones."""
    quick = np.quantile(rounds, 0.1, axis=0, method="lower")
    return np.nanmedian(np.where(rounds <= 1.08 * quick, rounds, np.nan), axis=0)


def _shape_records(family: str, flags: Mapping[str, str], shapes: pd.DataFrame) -> np.ndarray:
    """A `struct shape` of `timer.c` in each row."""
    _, dims, matrices = _CALLS[family]
    sizes = dict(shapes.items())
    sizes["side"] = sizes.get("m" if flags.get("side") == "L" else "n")
    sizes["least"] = np.minimum(sizes.get("m", 0), sizes["n"])
    operands = [each.split(",") for each in matrices.split()]
    for at, flag in enumerate({"gemm": ["transa", "transb"], "syrk": ["trans"]}.get(family, ())):
        operands[at] = operands[at][:: 1 if flags[flag] == "N" else -1]
    records = np.zeros((len(shapes), 13), np.int32)
    for first, names in zip((0, 5, 9), (dims.split(), *zip(*operands, strict=True)), strict=True):
        records[:, first : first + len(names)] = np.transpose([sizes[name] for name in names])
    return records


def time_shapes(
    kernel: str,
    shapes: pd.DataFrame,
    *,
    cold: bool,
    rounds: int,
    variant: Mapping[str, str] = {},
    ld: int = 2096,
    ramped: bool = False,
) -> np.ndarray:
    """A row of seconds for each shuffled round. Cold rounds run on all cores at once.

    ramped: precede each shape by 2 ms of dense arithmetic, as a busy program's calls are.
    """
    family, dtype = kernel[1:], np.dtype({"s": "f4", "d": "f8"}[kernel[0]])
    flags = _MAIN_FLAGS.get(family, {}) | dict(variant)
    records, arguments = _shape_records(family, flags, shapes), _CALLS[family][0].format(**flags)
    columns = _POOL_BYTES // ld // dtype.itemsize if cold else 2048
    cpus = sorted(os.sched_getaffinity(0))[: None if cold else 1]
    library, time_round = load_library(None), _time_round()
    dgemm = library.address("dgemm") if ramped else None
    routines = library.address(kernel), arguments.encode(), dgemm
    # The results of these would decay to denormals, or lose their rank, as later calls' inputs.
    decays = family in ("geqrt", "tpqrt") or flags.get("beta") == "0"

    def on_core(cpu: int) -> list[np.ndarray]:
        os.sched_setaffinity(0, {cpu})
        rng, rows, workspace = np.random.default_rng(cpu), [], np.ones(2**18, dtype)
        block = ((rng.random(ld * 257) - 0.5) * 1e-4).astype(dtype)
        for _ in range(-(-rounds // len(cpus))):
            pool = np.resize(block, ld * columns + 1024)
            pool = pool[-pool.ctypes.data % 4096 // dtype.itemsize :]
            order = rng.permutation(len(records))
            shuffled, seconds = records[order], np.empty(len(records))
            memory = pool.ctypes.data, workspace.ctypes.data, block.ctypes.data if decays else None
            timer = ctypes.byref(_Timer(*routines, *memory, dtype.itemsize, cold, ld, columns))
            time_round(timer, shuffled.ctypes.data, len(records), seconds.ctypes.data)
            rows.append(seconds[np.argsort(order)])
        return rows

    with threadpool_limits(1), ThreadPoolExecutor(len(cpus)) as threads:
        return np.array([row for rows in threads.map(on_core, cpus) for row in rows])
