"""Turns, the machine's speed and honest uncertainty, on made-up timings and a few real readings."""

import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from perfcal import calibrate, fit_tables, machine_speed
from perfcal.calibration.planning import make_plan
from perfcal.calibration.settings import Settings
from perfcal.fit.diagnostics import verdict_of
from perfcal.machine_speed import SpeedMonitor, slowdown
from perfcal.measure.kernel_spec import choose
from perfcal_runtime import RW, codelet, load_model
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError
from support.blas_libraries import debian_blas
from support.fake_workers import FakeWorkers, plain_seconds
from support.tools import require

QUICK = {"kernels": "dgemm", "budget": 4, "report": False, "quiet": True}
TILE = {"m": 300, "n": 300, "k": 300}
TRUTH = 2e-6 + 2 * 300**3 / 50e9


def interference(now):
    return 1.5 if now % 1.3 < 0.6 else 1.0


def libraries():
    return {name: debian_blas("ref") for name in "abc"}


@pytest.mark.filterwarnings("error")
def test_libraries_and_thread_counts_never_oversubscribe_the_cores():
    plan = make_plan(Settings(threads=(1, 2)), choose("dgemm", None), libraries())
    assert len(plan.groups) == 8
    cores = []
    for number in range(8):
        group = plan.group(number)
        assert sum(worker.threads for worker in group) <= read_topology().quota
        cores.append({cpu for worker in group for cpu in worker.cpus})
    assert cores[0] and cores[:4] == [cores[0]] * 4


def test_classes_take_short_turns_so_that_interference_leaves_their_ratio(monkeypatch):
    def seconds(target, shape):
        return plain_seconds(target, shape) * (1.1 if target.key.device == "cpu-a" else 1)

    fake = FakeWorkers(seconds, noise=0.01, drift=interference).install(monkeypatch)
    workers = {"cpu-a": 1, "cpu-b": 1}
    model = calibrate(**QUICK | {"budget": 8}, blas=libraries(), workers=workers)
    spans = sorted(fake.spans, key=lambda span: span[1:])
    assert all(first[2] <= then[1] for first, then in itertools.pairwise(spans))
    assert len(list(itertools.groupby(name for name, *_ in spans))) > 40
    a, b = (
        model.predict("dgemm", device=entry.device, **TILE) * entry.mean_over_median
        for entry in model.file.entries
    )
    assert a / b == pytest.approx(1.1, rel=0.02)
    assert [entry.conditions.busy_workers for entry in model.file.entries] == [1, 1]


def test_a_model_gives_the_baseline_time_and_its_mean_allows_for_interference(monkeypatch):
    FakeWorkers(noise=0.01, drift=interference).install(monkeypatch)
    model = calibrate(**QUICK | {"budget": 8})
    (entry,) = model.file.entries
    means = [1 + (factor - 1) * 0.6 / 1.3 for factor in (1.5, 1.5**0.6)]  # the loop's, the kernel's
    assert model.predict("dgemm", **TILE) == pytest.approx(TRUTH, rel=0.02)
    assert entry.speed.arithmetic_seconds == pytest.approx(5e-6, rel=0.02)
    assert (entry.speed.mean_slowdown, entry.mean_over_median) == pytest.approx(means, rel=0.05)
    assert model.estimate("dgemm", **TILE).high > 1.45**0.6 * TRUTH


def test_a_whole_calibration_on_a_slowed_machine_is_noticed_and_can_be_taken_out(monkeypatch, cli):
    fake = FakeWorkers(noise=0.005).install(monkeypatch)
    quiet = calibrate(**QUICK, out="quiet")
    fake.drift = lambda now: 1.4
    done = cli("calibrate", "--kernels", "dgemm", "--budget", 4, "--no-report", "--out", "slow")
    (old,), (new,) = quiet.file.entries, load_model("slow").file.entries
    assert "slower than it is known to run" in done.err
    assert (old.warning_codes, new.warning_codes) == ((), ("slow-machine",))
    assert slowdown(old, new) == pytest.approx(1.4, rel=0.01)
    assert new.interval == pytest.approx(old.interval, rel=0.005)  # speeds.json only warns


def test_a_users_kernel_neither_sets_nor_is_held_to_the_known_speed(monkeypatch):
    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)])
    def mine(x): ...

    fake = FakeWorkers(noise=0.005).install(monkeypatch)
    fake.drift = lambda now: 0.5
    calibrate(**QUICK | {"kernels": mine}, out="quick")
    fake.drift = lambda now: 1.0
    assert calibrate(**QUICK, out="usual").file.entries[0].warning_codes == ()
    fake.drift = lambda now: 1.4
    (entry,) = calibrate(**QUICK | {"kernels": mine}, out="slow").file.entries
    assert "slow-machine" not in entry.warning_codes


def test_the_interval_holds_single_calls_though_samples_are_medians_of_several(monkeypatch):
    FakeWorkers(noise=0.15).install(monkeypatch).calls_in_sample = 9
    model = calibrate(**QUICK | {"budget": 8}, cache="warm", out="model")
    _, low, high, _ = model.estimate("dgemm", m=20, n=20, k=20)
    calls = (2e-6 + 2 * 20**3 / 50e9) * np.random.default_rng(0).lognormal(0, 0.15, 4000)
    assert np.mean((low < calls) & (calls < high)) == pytest.approx(0.9, abs=0.04)
    refitted = fit_tables("model/samples.csv").model.file.entries[0]
    assert refitted.interval == pytest.approx(model.file.entries[0].interval, rel=0.03)


@pytest.mark.parametrize(("cache", "short_call"), [("cold", 0.15), ("warm", 0.033)])
def test_only_a_short_cold_call_has_room_for_its_context_in_the_interval(
    monkeypatch, cache, short_call
):
    FakeWorkers().install(monkeypatch).reference_noise = 0
    model = calibrate(**QUICK, cache=cache)
    seconds, low, high, _ = model.estimate("dgemm", m=[21, 201], n=[21, 201], k=[21, 201])
    for ratios in (seconds / low, high / seconds):
        assert np.log(ratios) == pytest.approx([short_call, 0.033], abs=0.002)


def test_a_model_that_no_hardware_could_follow_is_refused(monkeypatch):
    FakeWorkers(lambda target, shape: 1.3e-9).install(monkeypatch)
    with pytest.raises(RuntimeError, match=r"no model was written: ztrsv.*no hardware reaches"):
        calibrate(**QUICK | {"kernels": "ztrsv"})


def timings(sizes, repeats, noise, factor=lambda n: 1.0):
    n = np.tile(sizes, repeats)
    seconds = factor(n) * n**3 / 6e10 * np.random.default_rng(1).lognormal(0, noise, len(n))
    return pd.DataFrame({"kernel": "dpotrf", "n": n, "time_s": seconds})


@pytest.mark.parametrize("repeats", [2, 3, 6])
def test_the_noise_floor_is_what_a_perfect_model_scores(repeats, cli):
    table = timings(np.arange(100, 1100), repeats, 0.1)
    table.to_csv("times.csv", index=False)
    medians = table.groupby("n").time_s.median()
    perfect = np.median(np.abs(medians.index**3 / 6e10 / medians - 1))
    (summary,) = cli("fit", "times.csv", "--out", "model", "--json").json
    assert summary["noise_floor"] == pytest.approx(perfect, rel=0.1)
    assert summary["noise"] == summary["noise_floor"]


def test_a_model_at_the_noise_floor_is_judged_by_that():
    (entry,) = fit_tables(timings(np.arange(100, 400), 2, 0.12)).model.file.entries
    assert entry.noise_floor.median > 0.05
    assert verdict_of(entry).word == "fair"


@pytest.mark.parametrize("count", [1, 2, 5, 60])
def test_a_shape_that_was_timed_often_is_known_as_well_as_its_samples_say(count):
    sizes = 100 + 20 * np.arange(count)
    model = fit_tables(timings(sizes, 30, 0.005, lambda n: 1 + 0.5 * (n == 120))).model
    seconds, low, high, _ = model.estimate("dpotrf", n=sizes)
    assert seconds == pytest.approx(sizes**3 / 6e10 * (1 + 0.5 * (sizes == 120)), rel=0.005)
    assert (high / low < 1.03).all()


def test_the_mean_of_skewed_timings_is_kept():
    table = timings(np.arange(100, 200), 10, 0.01)
    table.loc[800:, "time_s"] *= 2
    (entry,) = fit_tables(table).model.file.entries
    assert entry.mean_over_median == pytest.approx(1.2, rel=0.01)


def test_a_misspelt_key_in_a_model_file_is_named():
    fit_tables(timings(np.arange(100, 110), 2, 0.01), out="model")
    file = json.loads(Path("model/model.json").read_text())
    file["entries"][0]["bosting"] = file["entries"][0].pop("boosting")
    Path("model/model.json").write_text(json.dumps(file))
    with pytest.raises(InputError, match=r"`bosting`.*entries\[0\]"):
        load_model("model")


def test_the_monitor_reads_both_real_loops():
    require("cc")
    with SpeedMonitor() as monitor:
        pass
    assert monitor.speed.arithmetic_seconds > 0 and monitor.speed.memory_seconds > 0


def test_the_arithmetic_loop_keeps_its_sums_in_registers_on_aarch64():
    if not (compiler := shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs Debian's gcc-aarch64-linux-gnu")
    source = Path(machine_speed.__file__).with_name("reference_loops.c")
    text = subprocess.check_output([compiler, "-O2", "-fPIC", "-S", source, "-o", "-"], text=True)
    blocks = re.split(r"^\.L\d+:|\tbne.*", text, flags=re.MULTILINE)
    loops = [block for block in blocks if "fmla" in block]
    assert {block.count("fmla") for block in loops} == {20}  # ten sums of four doubles
    assert not re.search(r"\tst[rp1]|\[sp", "".join(loops))
