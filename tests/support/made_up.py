"""Made-up calibrations with known answers, for the tests of reports and comparisons."""

import msgspec
import numpy as np
import pandas as pd

from perfcal.formats.folder import publish
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.models.formula import Formula, parse_monomial
from perfcal_runtime.models.schema import VERSION, Device, Entry, Link, ModelFile, Spread, Term

GEMM = {"transa": "N", "transb": "T", "beta": "1"}
KERNELS = {
    "gemm": ("m*n*k", "mnk", GEMM),
    "trsm": ("m*n*n", "mn", {"side": "R", "uplo": "L", "transa": "T", "diag": "N"}),
    "syrk": ("n*n*k", "nk", {"uplo": "L", "trans": "N", "beta": "1"}),
    "potrf": ("n*n*n", "n", {"uplo": "L"}),
}
LINKS = (
    Link(source="host", target="cuda0", latency=1e-5, bandwidth=1e10),
    Link(source="cuda0", target="host", latency=1e-5, bandwidth=1e10),
)


def entry(kernel="dgemm", device="cpu", *, slope=1e-10, fixed=1e-6, sizes=(8, 1024), **fields):
    """A model of `slope * m*n*k + fixed`, or the like for the kernel's family."""
    monomial, dims, variant = KERNELS.get(kernel[1:], ("n", "n", {}))
    made = Entry(
        kernel=kernel,
        device=device,
        variant=variant,
        dims=tuple(dims),
        terms=(Term(coefficient=slope, factors=parse_monomial(monomial)), Term(coefficient=fixed)),
        floor=1e-9,
        range=dict.fromkeys(dims, sizes),
        interval=(0.93, 1.07),
        error=Spread(median=0.02, p95=0.06),
        noise_floor=Spread(median=0.0075, p95=0.025),
        samples=360,
        shapes=60,
        peak_flops=2 / slope,
    )
    return msgspec.structs.replace(made, **fields)


def samples(entry, *, seed=0, shape_seed=0, noise=0.03, rounds=6, levels=None, factor=None):
    """Timings of 60 shapes. `levels` scales each round, and `factor(**dims)` each shape."""
    shapes = np.random.default_rng(shape_seed)
    dims = {
        dim: np.tile(np.rint(np.exp(shapes.uniform(*np.log(entry.range[dim]), 60))), rounds)
        for dim in entry.dims
    }
    seconds = Formula(entry).array(list(dims.values())) * (factor(**dims) if factor else 1)
    seconds *= np.exp(np.random.default_rng(seed).normal(0, noise, len(seconds)))
    drift = np.repeat(np.ones(rounds) if levels is None else levels, 60)
    return pd.DataFrame(
        {
            "kernel": entry.kernel,
            "device": entry.device,
            **dims,
            **entry.variant,
            "time_s": seconds,
            "raw_s": seconds * drift,
            "round": np.repeat(np.arange(rounds), 60),
            "at_s": np.linspace(0, 60, len(seconds)),
            "drift": drift,
        }
    )


def model_file(entries, *, libraries=None, **fields):
    devices = [
        Device(name=name, kind="cuda", workers=1, memories=("cuda0",), hardware="A GPU")
        if name.startswith("cuda")
        else Device(name=name, kind="cpu", workers=2, hardware="A core")
        for name in dict.fromkeys(each.device for each in entries)
    ]
    made = ModelFile(
        version=VERSION,
        created="2026-01-02T03:04:05Z",
        fingerprint=Fingerprint(
            hardware={"cpu": "A core"}, libraries=libraries or {"blas": "OpenBLAS 0.3.21"}
        ),
        devices=tuple(devices),
        links=LINKS if any(each.kind == "cuda" for each in devices) else (),
        entries=tuple(entries),
    )
    return msgspec.structs.replace(made, **fields)


def calibration(folder, entries, rows=None, **fields):
    """Write a calibration folder, with samples of each entry unless `rows` are given."""
    if rows is None:
        rows = pd.concat([samples(each, seed=seed) for seed, each in enumerate(entries)])
    publish(folder, model_file(entries, **fields), rows.reset_index(drop=True))
    return folder
