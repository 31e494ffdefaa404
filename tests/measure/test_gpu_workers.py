"""Calibrating on the GPU double, whose workers are new interpreters, as a real GPU's are."""

import ctypes
import os
import sys

import pandas as pd
import pytest

from perfcal import calibrate, list_devices, validate
from perfcal.measure import measurement, quality
from perfcal.measure.plan import capacity
from perfcal.measure.processes import call_on_devices, fork
from perfcal.measure.readings import Readings
from perfcal.measure.records import SampleBatch
from perfcal.measure.timer import GpuTimerChoice
from perfcal_runtime import RW, ModelWarning, codelet
from perfcal_runtime.devices import open_memory, plan_workers
from perfcal_runtime.models.schema import Conditions, Key
from support.gpu_double import CompileException, fake_gpus
from support.gpu_double_core import Timing

SMALL = {"budget": 0.5, "max_size": 48, "report": False, "quiet": True}
ONE_GPU = {"cuda": 1}
gpu_kernel = codelet(modes=(RW,), devices="cuda", dims="n", inputs=lambda rng, n: [rng.random(n)])


@pytest.fixture(autouse=True)
def any_noise_will_do(monkeypatch):
    monkeypatch.setattr(quality, "_USELESS", float("inf"))


@pytest.fixture
def no_links(monkeypatch):
    """Saves the start of an interpreter."""
    monkeypatch.setattr(measurement, "_links", lambda *_: ())


def test_exclusive_gpus_are_calibrated_and_validated_by_their_own_clock_and_left_free():
    timing = Timing(api_seconds=15e-6, launch_floor=3e-6, load_seconds=0.3)
    with fake_gpus(2, timing=timing) as gpus:
        gpus.exclusive = True
        assert list_devices()[-1].memory_bytes > 0
        model = calibrate(kernels="sgemm,strsm,spotrf", workers={"cuda": 2}, **SMALL)
        results = validate(model, budget=0.3, workers=ONE_GPU, quiet=True)
        assert gpus.contexts == set()
        assert gpus.calls["new interpreter"] == 7  # three trials, the links, and three workers
    for kernel, dims in {"sgemm": "mnk", "strsm": "mn", "spotrf": "n"}.items():
        seconds = model.predict(kernel, device="cuda", **dict.fromkeys(dims, 24))
        assert seconds == pytest.approx(3e-6, rel=0.05)
    assert [each.verdict for each in results] == ["ok"] * 3
    (device,) = model.file.devices
    assert (device.kind, device.workers, device.memories) == ("cuda", 2, ("cuda0", "cuda1"))
    assert device.launch_seconds > 0
    assert 0 < device.memory_bytes <= gpus.memory_bytes
    assert len(model.file.links) == 10


def test_a_crashed_workers_successor_gets_its_exclusive_gpu_beside_cpu_workers(no_links, cli):
    @gpu_kernel
    def fragile(x):
        if len(x) == 32:
            os._exit(3)

    with fake_gpus() as gpus, pytest.warns(ModelWarning, match="fragile on cuda: at n=32"):
        gpus.exclusive = True
        model = calibrate(kernels=[fragile, "dpotrf"], workers={"cpu": 1} | ONE_GPU, **SMALL)
        assert gpus.calls["new interpreter"] == 3  # the trial, the worker and its successor
    assert {(e.kernel, e.device) for e in model.measured} == {("dpotrf", "cpu"), ("dpotrf", "cuda")}
    samples = pd.read_csv("calibrations/local/samples.csv")
    assert list(samples.gpu_timer.notna()) == list(samples.device == "cuda")
    refitted = cli("fit", "calibrations/local/samples.csv", "--out", "again")
    assert refitted.status == 0 and "gpu_timer" not in refitted.out + refitted.err


@pytest.mark.parametrize("sizes", [range(99), [32]], ids=["checked", "timed"])
def test_a_fatal_cuda_error_costs_only_its_own_kernel(no_links, sizes):
    @gpu_kernel
    def out_of_bounds(x):
        if len(x) in sizes:
            sys.modules["cupy"].cuda.runtime._gpus.unavailable[0] = 700  # in this process, for good
        x *= 1

    with fake_gpus(), pytest.warns(ModelWarning, match="out_of_bounds on cuda: at n=.*status 700"):
        model = calibrate(kernels=[out_of_bounds, "dpotrf"], workers=ONE_GPU, **SMALL)
    assert [(each.kernel, each.code) for each in model.failed] == [("out_of_bounds", "crashed")]
    (entry,) = model.measured
    assert entry.kernel == "dpotrf" and "failed-shapes" not in entry.warning_codes


def test_a_program_that_holds_an_exclusive_gpu_calibrates_every_kernel_in_its_own_process():
    with fake_gpus() as gpus:
        gpus.exclusive = True
        sys.modules["cupy"].empty(1)
        model = calibrate(
            kernels="gemm,trsm,trmm,syrk,potrf,getrf,gemqrt,tpmqrt",
            precisions="z",
            workers=ONE_GPU,
            **SMALL | {"max_size": 24},
        )
        assert gpus.calls["new interpreter"] == gpus.pinned() == 0
    assert (len(model.file.entries), len(model.file.links)) == (9, 4)
    assert not [w for entry in model.file.entries for w in entry.warnings if "left out" in w]


def test_only_the_shapes_that_wait_for_the_gpu_get_plain_events_and_are_marked(no_links):
    handle = ctypes.CDLL(None).labs  # which cannot be pickled, so the worker is a thread

    @gpu_kernel
    def waits_if_large(x):
        x *= handle(1)
        if len(x) > 20:
            float(x[0])

    with fake_gpus(timing=Timing(api_seconds=15e-6, launch_floor=3e-6)) as gpus:
        calibrate(kernels=waits_if_large, workers=ONE_GPU, cache="warm", **SMALL)
        assert gpus.calls["new interpreter"] == 1  # the trial
    samples = pd.read_csv("calibrations/local/samples.csv")
    small, large = samples[samples.n <= 20], samples[samples.n > 20]
    assert (set(small.gpu_timer), set(large.gpu_timer)) == ({"blocked"}, {"plain"})
    assert list(small.raw_s) == pytest.approx([3e-6] * len(small))
    assert large.raw_s.between(30e-6, 1e-3).all()


def test_a_gpu_that_cannot_compile_gets_plain_events_and_one_line(no_links, cli):
    with fake_gpus(2, timing=Timing(api_seconds=15e-6, launch_floor=3e-6)) as gpus:
        gpus.compile_error = CompileException("nvrtc: error: invalid value for\n--gpu-architecture")
        flags = "--workers", "cuda=2", "--budget", 0.5, "--max-size", 48, "--no-report"
        done = cli("calibrate", "--kernels", "dtrsm", *flags)
    (line,) = [line for line in done.err.splitlines() if "compile" in line]
    assert done.status == 0 and "plain events" in line and "extra cuda12" in line
    assert set(pd.read_csv("calibrations/local/samples.csv").gpu_timer) == {"plain"}


def test_without_a_cublas_handle_the_cpu_is_calibrated_and_no_kernel_is_blamed(cli):
    with fake_gpus() as gpus:
        gpus.no_handle[0] = "CUBLAS_STATUS_ARCH_MISMATCH"
        done = cli(
            "calibrate", "--kernels", "dgemm", "--budget", 1, "--max-size", 48, "--no-report"
        )
    (line,) = [line for line in done.err.splitlines() if "GPU" in line or "cuda" in line]
    assert done.status == 0 and "ARCH_MISMATCH); install a CUDA" in line
    assert line.endswith("Calibrating the CPU.")


def test_a_shape_that_keeps_timing_out_stands_for_larger_ones_only():
    choice = GpuTimerChoice()
    for timed_out in (True, True, False, True, True):  # code was loaded, or the host was slow
        choice.record((64, 64), timed_out=timed_out)
    assert choice.of((64, 64)) == "blocked"
    for _ in range(3):
        choice.record((1, 1), timed_out=True)  # size is not the cause: a larger one did not wait
        choice.record((128, 128), timed_out=True)
    shapes = [(1, 1), (2, 2), (512, 127), (128, 128), (128, 512)]
    assert list(map(choice.of, shapes)) == ["plain", "blocked", "blocked", "plain", "plain"]


def test_a_shape_that_got_both_timers_keeps_its_blocked_samples():
    key = Key.make("dpotrf", "cuda", {})
    batch = SampleBatch(
        key=key,
        worker="cuda0",
        dims=("n",),
        dispatch_s=0.0,
        shapes=[(8,), (8,), (8,), (64,)],
        raw_s=[1e-5, 2e-5, 2e-5, 9e-5],
        gpu_timer=["blocked", "plain", "plain", "plain"],
        round=[0, 1, 2, 0],
        **{name: [0.0] * 4 for name in ("preempted_s", "reference_s", "at_s")},
    )
    table = Readings([batch], {key: Conditions()}).table(key)
    rows = table[["n", "raw_s", "gpu_timer"]].to_numpy().tolist()
    assert rows == [[8, 1e-5, "blocked"], [64, 9e-5, "plain"]]


@pytest.mark.parametrize(("limit", "expected"), [("", 9000), ("50%", 4500), ("2000", 1800)])
def test_planning_finds_a_gpus_capacity_without_keeping_a_context(monkeypatch, limit, expected):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", limit)
    with fake_gpus(memory_bytes=10_000) as gpus:
        assert capacity(plan_workers(ONE_GPU).workers[0]) == expected
        assert gpus.contexts == set()


def test_links_that_cannot_be_timed_cost_a_warning(monkeypatch):
    monkeypatch.setattr(measurement, "links_of", lambda *_: os._exit(3))
    with fake_gpus(), pytest.warns(ModelWarning, match="could not be timed .*status 3"):
        assert measurement._links(plan_workers(ONE_GPU), 0.01) == ()


def test_the_double_refuses_a_second_process_on_an_exclusive_gpu():
    with pytest.raises(AssertionError, match="two processes"), fake_gpus() as gpus:
        gpus.exclusive = True
        (spec,) = plan_workers(ONE_GPU).workers
        open_memory(spec)
        gpus.contexts.clear()  # the lock stays, as if another job held it
        with pytest.raises(RuntimeError, match="status 46"):
            call_on_devices([spec], lambda: open_memory(spec), 1)


def test_the_double_refuses_a_forked_process():
    with pytest.raises(AssertionError, match="forked"), fake_gpus():
        os.waitpid(fork(lambda: plan_workers(ONE_GPU)), 0)
