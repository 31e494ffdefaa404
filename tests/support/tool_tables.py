"""Made-up timings of gemm, and the same timings as benchmarking tools write them."""

import json

import numpy as np
import pandas as pd

SHAPES = [(256, 512, 128), (1024, 256, 512), (384, 384, 384), (2048, 128, 1024), (64, 96, 4096)]


def seconds(m, n, k):
    return 5e-6 + 2 * m * n * k / 2e13


def gflops(m, n, k):
    return 2 * m * n * k / seconds(m, n, k) / 1e9


def gemms(count=None):
    """A table of `SHAPES`, or of so many random ones."""
    random = np.exp(np.random.default_rng(0).uniform(5, 8, (count or 0, 3))).astype(int)
    table = pd.DataFrame(random if count else SHAPES, columns=["m", "n", "k"])
    return table.assign(time_s=seconds(table.m, table.n, table.k))


def google_benchmark(named=True, plain_runs=True):
    runs = []
    for shape in SHAPES:
        args = [f"{dim}:{size}" if named else size for dim, size in zip("mnk", shape, strict=True)]
        name = "/".join(map(str, ["BM_sgemm", *args, "repeats:2", "real_time"]))
        time = seconds(*shape) * 1e6
        common = {"run_name": name, "threads": 1, "iterations": 700, "time_unit": "us"}
        if plain_runs:
            runs.append(
                {"name": name, "run_type": "iteration", "real_time": time, "cpu_time": 1} | common
            )
        for statistic, value in {
            "mean": 2 * time,
            "median": time,
            "stddev": 0.1,
            "cv": 0.01,
        }.items():
            runs.append(
                {
                    "name": f"{name}_{statistic}",
                    "run_type": "aggregate",
                    "aggregate_name": statistic,
                }
                | {"real_time": value, "cpu_time": value}
                | common
            )
    runs.append(
        {"name": "BM_sgemm_RMS", "run_type": "aggregate", "aggregate_name": "RMS", "rms": 1}
    )
    return json.dumps({"context": {"num_cpus": 8}, "benchmarks": runs}, indent=1)


def google_benchmark_csv():
    lines = ["Run on (8 X 2400 MHz CPU s)", "Load Average: 0.52, 0.58, 0.59"]
    lines.append("name,iterations,real_time,cpu_time,time_unit,label,error_occurred,error_message")
    for m, n, k in SHAPES:
        lines.append(f'"sgemm/m:{m}/n:{n}/k:{k}",90,{seconds(m, n, k) * 1e9},7,ns,,,')
    return "\n".join(lines)


def nvbench():
    def state(shape, time):
        axes = [
            {"name": dim, "type": "int64", "value": str(size)}
            for dim, size in zip("MNK", shape, strict=True)
        ]
        summaries = [
            {"tag": tag, "data": [{"name": "value", "type": "float64", "value": str(value)}]}
            for tag, value in {"nv/cold/time/cpu/mean": 1.0, "nv/cold/time/gpu/mean": time}.items()
        ]
        return {
            "device": 1,
            "min_time": 0.5,
            "axis_values": [{"name": "T", "type": "string", "value": "F32"}, *axes],
            "summaries": summaries if time else None,
            "is_skipped": not time,
        }

    states = [*(state(shape, seconds(*shape)) for shape in SHAPES), state((1, 1, 1), None)]
    devices = [{"id": 0, "name": "NVIDIA T400"}, {"id": 1, "name": "NVIDIA L40S"}]
    return json.dumps({"devices": devices, "benchmarks": [{"name": "gemm", "states": states}]})


def kernel_tuner_cache(size, closed=True):
    """Three block sizes, of which 64 is the quickest and 1024 does not compile."""
    cache = {
        str(block): {"block_size_x": block, "time": time, "times": [1, 2], "compile_time": 900.0}
        for block, time in {
            32: size / 500,
            64: size / 1000,
            1024: "CompilationFailedConfig",
        }.items()
    }
    head = {"device_name": "NVIDIA A40", "kernel_name": "vector_add", "problem_size": size}
    text = json.dumps(head | {"tune_params_keys": ["block_size_x"], "cache": cache}, indent="")
    return text if closed else text[:-4] + ","


_ROCM_BANNER = """\
Query device success: there are 1 devices
-------------------------------------------------------------------------------
Device ID 0 : AMD Instinct MI210 gfx90a:sramecc+:xnack-
with 68.7 GB memory, max. SCLK 1700 MHz, max. MCLK 1600 MHz, compute capability 9.0

"""


def rocblas_bench():
    """One run after another, each checked against the CPU."""
    header = (
        "transA,transB,M,N,K,alpha,lda,beta,cold_iters,hot_iters,rocblas-Gflops,us,CPU-Gflops,us"
    )
    return "".join(
        f"{_ROCM_BANNER}{header}\n"
        f"N,T,{m},{n},{k},1,{m},0,2,10, {gflops(m, n, k):g}, {seconds(m, n, k) * 1e6:g},9.5,7000\n"
        for m, n, k in SHAPES
    )


def hipblaslt_bench():
    header = (
        "transA,transB,batch_count,m,n,k,a_type,compute_type,hipblaslt-Gflops,hipblaslt-GB/s,us"
    )
    return "".join(
        f"hipBLASLt version: 1000\n{_ROCM_BANNER}Is supported 1 / Total solutions: 1\n"
        f"[{at}]:{header}\n"
        f"    T,N,1,{m},{n},{k},f32_r,xf32_r,{gflops(m, n, k):g},80.5,{seconds(m, n, k) * 1e6:g}\n"
        "    --Solution index: 4711\n"
        for at, (m, n, k) in enumerate(SHAPES)
    )


def blaspp_tester(two_line_header=False):
    reference = ["time (s)", "Gflop/s"] if two_line_header else ["ref time (s)", "ref gflop/s"]
    titles = ["type", "layout", "transA", "transB", "m", "n", "k", "beta", "time (s)", "gflop/s"]
    rows = [[*titles, *reference, "status"]]
    if two_line_header:
        rows.insert(0, [""] * 8 + ["BLAS++", "BLAS++", "Ref.", "Ref.", ""])
    for m, n, k in SHAPES:
        timing = [f"{seconds(m, n, k):.6g}", f"{gflops(m, n, k):.3f}", "NA", "NA", "no check"]
        rows.append(["s", "col", "notrans", "trans", m, n, k, "2.7+1.7i", *timing])
    table = "\n".join("".join(f"{cell:>12}  " for cell in row) for row in rows)
    heading = "BLAS++ version 2024.05.31, id 1a2b\ninput: ./tester --type s gemm"
    return f"{heading}\n\n{table}\nAll tests passed for gemm.\n"
