"""`calibrate --shapes` follows the recording: its warmth, strides, library and load."""

import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from perfcal import calibrate, predict, validate
from perfcal.calibration import programs
from perfcal.installed_blas import InstalledLibrary, installed_libraries
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cpu.topology import read_topology
from perfcal_runtime.errors import InputError, ModelWarning
from support.fake_workers import FakeWorkers

OUT = Path("calibrations/local")
QUICK = {"budget": 2, "report": False, "quiet": True}
ONE = QUICK | {"workers": {"cpu": 1}}


@pytest.fixture
def fake(monkeypatch):
    """A call takes 4 ns for each element cold and 1 ns warm, and twice that in another library."""
    fake = FakeWorkers(noise=0.002).install(monkeypatch)
    fake.warm = lambda target, shape: 1e-9 * shape[0] * (1 if target.key.device == "cpu" else 2)
    fake.seconds = lambda target, shape: 4 * fake.warm(target, shape) * target.increment
    return fake


@pytest.fixture
def blis():
    found = [each for each in installed_libraries() if each.name.startswith("blis")]
    if not found:
        pytest.skip("BLIS is not installed")
    return found[0]


def calls(nanoseconds, sizes=(1000, 1100), **columns):
    table = pd.DataFrame({"kernel": "daxpy", "n": sizes, "count": 1000, **columns})
    return table.assign(time_s=1e-9 * table["n"] * nanoseconds)


def nanoseconds(model, n, device="cpu", **flags):
    return model.predict("daxpy", n=n, device=device, **flags) / n * 1e9


@pytest.mark.parametrize(
    ("recorded", "predicted", "cache"),
    [(0.5, 1, "warm"), (2, 2, "warm"), (3, 3, "cold"), (9, 4, "cold")],
)
def test_times_lie_between_warm_and_cold_as_the_recording_says(fake, recorded, predicted, cache):
    model = calibrate(shapes=calls(recorded), **ONE)
    assert nanoseconds(model, 1000) == pytest.approx(predicted, rel=0.03)
    assert model.measured[0].conditions.cache == cache
    [check] = validate(OUT, budget=1, quiet=True)
    assert check.ratio == pytest.approx(1, abs=0.03)


def test_small_calls_may_be_warm_where_large_ones_are_cold(fake):
    model = calibrate(shapes=calls([1, 1, 4, 4], [1000, 1100, 10**6, 11 * 10**5]), **ONE)
    (_, small), (_, large) = model.measured[0].conditions.cold_shares
    assert (small, large) == pytest.approx((0, 1), abs=0.02)


def test_a_slow_machine_in_the_recording_is_not_taken_for_cold_caches(fake):
    model = calibrate(shapes=calls(3, arithmetic_s=1.5 * 5e-6), **ONE)
    assert nanoseconds(model, 1000) == pytest.approx(2, rel=0.05)


def test_the_recorded_library_is_a_class_and_decides_the_share_of_all(fake, blis):
    version = load_library(blis.path).describe()
    table = calls(4, library=blis.path, library_version=version, wall_s=1)
    model = calibrate(shapes=table, **QUICK)
    found = [nanoseconds(model, 1000, device) for device in ("cpu", f"cpu-{blis.name}")]
    assert found == pytest.approx([2, 4], rel=0.03)
    _, recorded, _ = predict(model, shapes=OUT / "calls.csv", total=True)
    assert (recorded.anchor, recorded.speedup) == (f"cpu-{blis.name}", 1)


def test_a_library_is_added_neither_twice_nor_against_the_workers(fake, blis):
    table = calls(4, library=blis.path)
    named = calibrate(shapes=table, blas={"mine": blis.path}, **QUICK).file.devices
    assert [each.name for each in named] == ["cpu", "cpu-mine"]
    assert [each.name for each in calibrate(shapes=table, out="b", **ONE).file.devices] == ["cpu"]


def test_a_table_causes_no_other_file_to_be_loaded(fake, monkeypatch, tmp_path):
    loaded, path = [], tmp_path / "libblas.so.3"
    path.touch()
    other = InstalledLibrary(name="other", path="other.so", source="system", files=("other.so",))
    monkeypatch.setattr(programs, "installed_libraries", lambda: [other])
    monkeypatch.setattr(programs, "load_library", lambda p: loaded.append(p) or load_library(p))
    with pytest.warns(ModelWarning, match="add --blas recorded=PATH"):
        model = calibrate(shapes=calls(2, library=str(path)), **QUICK)
    assert (set(loaded), [each.name for each in model.file.devices]) == ({None}, ["cpu"])


def test_as_many_workers_are_busy_as_the_program_had_callers(fake):
    cores = read_topology().quota
    for columns, workers, busy in (
        ({"callers": 1.02}, None, 1),
        ({"callers": 1000}, None, cores),
        ({}, None, cores),
        ({"callers": 1}, {"cpu": cores}, cores),
    ):
        out = tempfile.mkdtemp(dir=".")
        model = calibrate(shapes=calls(2, **columns), workers=workers, out=out, **QUICK)
        assert model.measured[0].conditions.busy_workers == busy


def test_strided_calls_are_a_variant_that_is_validated_with_its_stride(fake):
    table = calls(1, [1000, 1100] * 2, inc=[1, 1, 10, 10], ld=None)
    model = calibrate(shapes=table, cache="cold", **ONE)
    assert nanoseconds(model, 1000) == pytest.approx(4, rel=0.03)
    assert nanoseconds(model, 1000, impl="strided") == pytest.approx(40, rel=0.03)
    ratios = [each.ratio for each in validate(OUT, budget=1, quiet=True)]
    assert ratios == pytest.approx([1, 1], abs=0.03)


def test_the_leading_dimension_is_that_of_most_of_the_time(fake):
    table = pd.DataFrame({"kernel": "dpotrf", "n": [50, 60, 70], "ld": [None, 300, 900]})
    model = calibrate(shapes=table.assign(time_s=[1e-6, 5e-6, 1e-6]), **ONE)
    assert model.measured[0].conditions.leading_dimension == 300


def test_a_batch_is_timed_as_its_products(fake):
    table = pd.DataFrame({"kernel": ["dgemm"], "m": 64, "n": 8, "k": 8, "batch": 200})
    model = calibrate(shapes=table.assign(time_s=200 * 64 * 2e-9), **ONE)
    assert model.predict("dgemm", m=64, n=8, k=8) == pytest.approx(64 * 2e-9, rel=0.03)


@pytest.mark.parametrize(("is_released", "expected"), [(False, 2), (True, 4)])
def test_an_interrupted_calibration_goes_on_in_its_cache_modes(fake, is_released, expected):
    def interrupt(*_, end=fake.now + 1):
        if fake.now > end:
            raise KeyboardInterrupt
        return 1

    fake.slowdown = interrupt
    with pytest.raises(KeyboardInterrupt):
        calibrate(shapes=calls(2), **ONE)
    fake.slowdown = lambda *_: 1
    if is_released:  # a trial had chosen one mode
        [journal] = OUT.glob("journal-*.jsonl")
        header, *batches = map(json.loads, journal.read_text().splitlines())
        header |= {"version": 2, "warm": header["keys"]}
        lines = [header, *({k: v for k, v in b.items() if k != "warm_s"} for b in batches)]
        journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(InputError, match="give --shapes as before"):
        calibrate(resume=True)
    model = calibrate(shapes=calls(2), resume=True, **ONE)
    assert nanoseconds(model, 1000) == pytest.approx(expected, rel=0.03)
    assert model.measured[0].conditions.cache == "warm"
