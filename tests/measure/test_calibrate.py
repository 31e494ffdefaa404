"""`calibrate` and `validate` from end to end, with made-up timings."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfcal import calibrate, validate
from perfcal.calibration.checkpoint import Journal
from perfcal.calibration.commands import fresh_samples
from perfcal.calibration.run import report_folder
from perfcal.measure import plan, records
from perfcal.report.rendering import Gallery, Picture
from perfcal_runtime import load_model
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from support.damage import damaged
from support.fake_bench import FakeBench, plain_seconds

OUT = Path("calibrations/local")
QUICK = {"kernels": "dpotrf", "budget": 2, "workers": {"cpu": 1}, "report": False, "quiet": True}
FLAGS = ("--kernels", "dpotrf", "--budget", 2, "--workers", "cpu=1", "--no-report")


@pytest.fixture
def bench(monkeypatch):
    return FakeBench(noise=0.01).install(monkeypatch)


def test_a_calibration_recovers_the_times_and_records_its_conditions(bench):
    start = bench.now
    model = calibrate(**QUICK | {"kernels": "dgemm:NN", "budget": 5, "seed": 7, "cache": "warm"})
    assert bench.now - start == pytest.approx(5, rel=0.15)
    assert model.predict("dgemm", m=480, n=480, k=480) == pytest.approx(2 * 480**3 / 50e9, rel=0.02)
    (entry,), (device,) = model.file.entries, model.file.devices
    assert (entry.variant["transb"], entry.seed, entry.warnings) == ("N", 7, ())
    assert (entry.conditions.cache, entry.conditions.busy_workers) == ("warm", 1)
    assert (device.name, device.workers, device.dispatch_seconds) == ("cpu", 1, 4e-6)
    assert model.file == load_model(OUT).file
    names = {path.name for path in OUT.iterdir()} - {".lock"}
    assert names == {"samples.csv", "model.json", "generated_model.h"}
    samples = pd.read_csv(OUT / "samples.csv")
    assert len(samples) == entry.samples
    assert {"raw_s", "round", "at_s", "drift", "worker", "cache", "threads", "busy"} < {*samples}


def test_a_second_calibration_adds_to_the_folder_and_prints_only_its_own(bench, cli):
    calibrate(**QUICK | {"kernels": "spotrf"})
    result = cli("calibrate", *FLAGS, "--json")
    (summary,) = result.json
    assert (summary["kernel"], summary["device"]) == ("dpotrf", "cpu")
    assert summary["median_error"] < summary["p95_error"] < 0.05
    assert 0 < summary["noise"] < 0.03
    assert "of 2 s: measuring" in result.err
    assert [entry.kernel for entry in load_model(OUT).file.entries] == ["spotrf", "dpotrf"]


@pytest.mark.parametrize(("budget", "fits"), [(10, True), (2, False)])
def test_the_report_is_within_the_budget_or_the_overtime_is_explained(
    bench, cli, monkeypatch, budget, fits
):
    def draw(gallery, drawing):
        bench.now += 0.125
        return Picture(drawing.caption, "", 1, 1, {}, wide=False)

    monkeypatch.setattr(Gallery, "__call__", draw)
    start = bench.now
    result = cli("calibrate", "--budget", budget, "--workers", "cpu=1")
    assert (bench.now - start == pytest.approx(budget, rel=0.15)) == fits
    assert ("too short for this job" in result.err) != fits
    assert ("3.1 s writing the report)" in result.err) != fits
    if fits:  # the report of a further kernel draws the earlier ones again
        start = bench.now
        calibrate(**QUICK | {"kernels": "dtrmm", "budget": 7, "report": True})
        assert bench.now - start == pytest.approx(7, rel=0.15)


def test_the_target_error_ends_a_calibration_early(bench):
    start = bench.now
    calibrate(**QUICK | {"budget": 20, "target_error": 0.03})
    assert bench.now - start < 5


@pytest.mark.parametrize(
    ("out", "report"),
    [
        ("calibrations/box", "reports/box"),
        ("/data/calibrations/box", "/data/reports/box"),
        ("models/box", "models/box/report"),
        ("box", "box/report"),
    ],
)
def test_where_the_report_goes(out, report):
    assert report_folder(Path(out)).absolute() == Path(report).absolute()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--kernels", "gemmm"), "no kernel 'gemmm'"),
        (("--precisions", "q"), "'q' is none of"),
        (("--budget", "0"), "budget must be"),
        (("--budget", "nan"), "budget must be"),
        (("--max-size", "0"), "max-size must be a whole number from 1"),
        (("--max-size", "10000000"), "max-size: 10000000 needs"),
        (("--cache", "hot"), "cache must be cold or warm"),
        (("--threads", "0"), "threads must be"),
        (("--threads", "100000"), "one call cannot have 100000 cores"),
        (("--seed", "-1"), "seed must be"),
        (("--target-error", "3"), "0.03 is 3%"),
        (("--workers", "tpu=1"), "no device class 'tpu'"),
        (("--blas", "x=absent.so"), "absent.so"),
        (("--out", "file/sub"), "cannot write to file/sub"),
        (("--out", "damaged"), "model.json"),
    ],
)
def test_bad_input_is_refused_before_measuring(bench, cli, flags, words):
    Path("file").touch()
    Path("damaged").mkdir()
    Path("damaged/model.json").write_text("{")
    result = cli("calibrate", *flags)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert words in result.err
    assert not bench.calls
    assert not OUT.exists()


def test_the_default_size_shrinks_to_the_memory(bench, monkeypatch):
    monkeypatch.setattr(plan, "host_bytes", lambda: 2**25)
    assert calibrate(**QUICK).file.entries[0].range["n"] == (8, 512)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda rng: -1.0, "timings were zero, negative or not a number"),
        (lambda rng: 10 ** rng.uniform(-7, -3), "repeats of one shape differ by"),
    ],
)
def test_unusable_samples_are_kept_and_leave_the_earlier_model(bench, cli, spoil, words):
    calibrate(**QUICK)
    before, start, rng = (OUT / "model.json").read_bytes(), bench.now, random.Random(0)
    bench.seconds = lambda target, shape: spoil(rng)
    result = cli("calibrate", *FLAGS)
    assert result.status == 1
    assert words in result.err
    assert bench.now - start < 2.3
    assert (OUT / "model.json").read_bytes() == before
    (kept,) = OUT.glob("rejected-*.csv")
    assert len(pd.read_csv(kept)) > 100


def test_one_failing_kernel_does_not_stop_the_others(bench):
    bench.fault = lambda target: "its result is wrong" if target.key.kernel == "spotrf" else None
    with pytest.warns(ModelWarning, match="no new model of spotrf.*its result is wrong"):
        model = calibrate(**QUICK | {"kernels": "potrf"})
    assert [entry.kernel for entry in model.file.entries] == ["dpotrf"]


def test_a_kernel_that_fails_its_check_is_not_timed(bench):
    bench.fault = lambda target: "its result is wrong"
    with pytest.raises(RuntimeError, match=r"no model was written: dpotrf.*its result is wrong"):
        calibrate(**QUICK)
    assert not bench.calls
    assert not list(OUT.iterdir())


def test_the_thread_count_that_is_saved_is_the_one_observed(bench):
    bench.threads = {"cpu": 3}
    assert calibrate(**QUICK).file.entries[0].conditions.threads == 3


def test_a_noisy_fit_is_published_with_a_warning(bench):
    bench.noise = 0.25
    assert any("noisy" in warning for warning in calibrate(**QUICK).file.entries[0].warnings)


def interrupt(bench, after, **options):
    """Press Ctrl-C after that many seconds, and return the journal."""
    end = bench.now + after

    def slowdown(*_):
        if bench.now > end:
            raise KeyboardInterrupt
        return 1

    bench.slowdown = slowdown
    with pytest.raises(KeyboardInterrupt):
        calibrate(**QUICK | options)
    bench.slowdown = lambda *_: 1
    return max(OUT.glob("journal-*.jsonl"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("again", [QUICK | {"budget": 4}, {"report": False}])
def test_resume_keeps_every_whole_record_and_spends_the_rest(bench, again):
    journal = interrupt(bench, 2.5, budget=4, cache="warm")
    journal.write_bytes(journal.read_bytes()[:-40])
    whole = [json.loads(line) for line in journal.read_text().splitlines()[1:-1]]
    start = bench.now
    (entry,) = calibrate(**again, resume=True).file.entries
    assert bench.now - start == pytest.approx(1.5, abs=0.4)
    samples = pd.read_csv(OUT / "samples.csv")
    assert list(samples.raw_s[: len(whole)]) == pytest.approx([w["raw_s"] for w in whole], rel=1e-4)
    assert samples.at_s.is_monotonic_increasing
    assert not samples.duplicated(["n", "round"]).any()
    assert entry.conditions.cache == "warm"
    assert not list(OUT.glob("*journal*"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cache": "warm"}, "--cache was 'cold' and is 'warm'"),
        ({"kernels": "spotrf"}, "it measures dpotrf"),
    ],
)
def test_resume_refuses_other_conditions(bench, change, words):
    journal = interrupt(bench, 1)
    before = journal.read_bytes()
    with pytest.raises(InputError, match=words):
        calibrate(**QUICK | change, resume=True)
    assert journal.read_bytes() == before
    assert calibrate(**QUICK, resume=True).measured


def test_an_unfinished_folder_says_how_to_go_on(bench):
    interrupt(bench, 1)
    with pytest.raises(InputError, match="calibrate --resume"):
        load_model(OUT)


def test_resume_refuses_other_hardware(bench, monkeypatch):
    interrupt(bench, 1)
    monkeypatch.setattr(records, "fingerprint", lambda _: Fingerprint(hardware={"cpu": "Z80"}))
    with pytest.raises(InputError, match=r"on other hardware.*is 'Z80'"):
        calibrate(**QUICK, resume=True)


def test_resume_leaves_the_journal_of_a_running_job(bench, capsys):
    running = Journal(interrupt(bench, 1))
    before = running.path.read_bytes()
    calibrate(**QUICK | {"quiet": False}, resume=True)
    assert "Starting afresh" in capsys.readouterr().err
    assert running.path.read_bytes() == before
    running.close()


def test_a_damaged_journal_is_resumed_or_refused(bench, tmp_path):
    lines = interrupt(bench, 0.5, budget=0.8).read_text().splitlines(keepends=True)
    numbers = iter(range(10**6))

    @pytest.mark.filterwarnings("ignore")
    @settings(derandomize=True, max_examples=15, deadline=None, suppress_health_check=HealthCheck)
    @given(st.booleans(), damaged(lines[0]), damaged("".join(lines[1:4])))
    def resume(in_header, header, records):
        out = tmp_path / str(next(numbers))
        out.mkdir()
        text = header + "".join(lines[1:]) if in_header else f"{lines[0]}{records}\n{lines[4]}"
        (out / "journal-0.jsonl").write_text(text, errors="replace")
        try:
            model = calibrate(**QUICK | {"budget": 0.8}, out=out, resume=True)
        except InputError as error:
            assert "cannot resume" in str(error)
        else:
            assert model.predict("dpotrf", n=8) == pytest.approx(2e-6, rel=0.1)

    resume()


@pytest.mark.parametrize(
    ("change", "verdict", "ratio"),
    [
        (lambda shape: 1.0, "ok", 1.0),
        (lambda shape: 1.3, "slower", 1.3),
        (lambda shape: 0.8, "faster", 0.8),
        (lambda shape: 1 + (shape[0] > 400), "wrong shape", None),
    ],
)
def test_validate_tells_a_slowdown_from_a_wrong_shape(bench, change, verdict, ratio):
    calibrate(**QUICK)
    bench.seconds = lambda target, shape: plain_seconds(target, shape) * change(shape)
    start = bench.now
    (result,) = validate(OUT, budget=2, quiet=True)
    assert bench.now - start == pytest.approx(2, rel=0.15)
    assert result.verdict == verdict
    if ratio is not None:
        assert result.ratio == pytest.approx(ratio, rel=0.02)
        assert result.median_error == pytest.approx(abs(1 / ratio - 1), abs=0.02)
        assert result.shape_error < 0.02


def test_time_lost_to_other_processes_is_left_out_of_a_model_and_shown_by_validate(bench):
    bench.stolen = lambda seconds: seconds * (seconds > 2e-4)
    model = calibrate(**QUICK)
    assert model.predict("dpotrf", n=600) == pytest.approx(600**3 / 3 / 50e9, rel=0.03)
    assert "other processes held the cores" in model.file.entries[0].warnings[0]
    (result,) = validate(model, budget=2, quiet=True)
    assert (result.verdict, result.ratio) == ("slower", pytest.approx(2, rel=0.05))


def test_fresh_shapes_are_unseen_in_range_and_under_the_entrys_conditions(bench):
    calibrate(**QUICK | {"cache": "warm", "max_size": 300})
    with pytest.warns(ModelWarning, match="two folders"):
        calibrate(**QUICK | {"kernels": "dtrsm:LLNN"})
    old, fresh = pd.read_csv(OUT / "samples.csv"), fresh_samples(OUT, budget=2)
    assert dict(zip(fresh.kernel, fresh.cache, strict=True)) == {"dpotrf": "warm", "dtrsm": "cold"}
    assert set(fresh.side.dropna()) == {"L"}
    sizes = set(fresh[fresh.kernel == "dpotrf"].n)
    assert len(sizes) > 16
    assert max(sizes) <= 300
    assert not sizes & set(old[old.kernel == "dpotrf"].n)


def test_validate_fails_above_a_limit(bench, cli):
    calibrate(**QUICK)
    assert cli("validate", OUT, "--budget", 1, "--fail-above", 0.1).status == 0
    bench.slowdown = lambda *_: 1.5
    result = cli("validate", OUT, "--budget", 1, "--fail-above", 0.1, "--json")
    assert (result.status, result.json[0]["verdict"]) == (1, "slower")
    assert "median error above 10.0%: dpotrf on cpu" in result.err
