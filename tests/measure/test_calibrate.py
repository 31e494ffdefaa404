"""`calibrate` and `validate` from end to end, with made-up timings."""

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfcal import calibrate, fit_tables, validate
from perfcal.calibration.budget import Budget
from perfcal.calibration.campaign import report_folder
from perfcal.calibration.checkpoint import Journal
from perfcal.calibration.validation import plan_validation, time_fresh_shapes
from perfcal.measure import plan, records
from perfcal.measure.records import Fault
from perfcal.report.rendering import Gallery, Picture
from perfcal_runtime import RW, codelet, load_model
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from support.damage import damaged
from support.fake_workers import FakeWorkers, plain_seconds

WRONG = Fault("wrong-result", "its result is wrong")
OUT = Path("calibrations/local")
QUICK = {"kernels": "dpotrf", "budget": 2, "workers": {"cpu": 1}, "report": False, "quiet": True}
FLAGS = ("--kernels", "dpotrf", "--budget", 2, "--workers", "cpu=1", "--no-report")


@pytest.fixture
def fake(monkeypatch):
    return FakeWorkers(noise=0.01).install(monkeypatch)


def test_a_calibration_recovers_the_times_and_records_its_conditions(fake):
    start = fake.now
    model = calibrate(**QUICK | {"kernels": "dgemm:NN", "budget": 5, "seed": 7, "cache": "warm"})
    assert fake.now - start == pytest.approx(5, rel=0.15)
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


def test_a_second_calibration_adds_to_the_folder_and_prints_only_its_own(fake, cli):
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
    fake, cli, monkeypatch, budget, fits
):
    def draw(gallery, drawing):
        fake.now += 0.125
        return Picture(drawing.caption, "", 1, 1, {}, wide=False)

    monkeypatch.setattr(Gallery, "__call__", draw)
    start = fake.now
    kernels = ("--kernels", "gemm,trsm,syrk,potrf")
    result = cli("calibrate", *kernels, "--budget", budget, "--workers", "cpu=1")
    assert (fake.now - start == pytest.approx(budget, rel=0.15)) == fits
    assert ("too short for this job" in result.err) != fits
    assert ("s writing the report)" in result.err) != fits
    if fits:  # the report of a further kernel draws the earlier ones again
        start = fake.now
        calibrate(**QUICK | {"kernels": "dtrmm", "budget": 7, "report": True})
        assert fake.now - start == pytest.approx(7, rel=0.15)


def test_the_target_error_ends_a_calibration_early(fake):
    start = fake.now
    calibrate(**QUICK | {"budget": 20, "target_error": 0.03})
    assert fake.now - start < 5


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
def test_bad_input_is_refused_before_measuring(fake, cli, flags, words):
    Path("file").touch()
    Path("damaged").mkdir()
    Path("damaged/model.json").write_text("{")
    result = cli("calibrate", *flags)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert words in result.err
    assert not fake.calls
    assert not OUT.exists()


def far_shapes():
    samples = pd.read_csv(OUT / "samples.csv")
    return samples[samples[["m", "n", "k"]].max(axis=1) > 1024]


def test_a_default_calibration_times_a_few_shapes_far_out(fake):
    start = fake.now
    model = calibrate(**QUICK | {"kernels": "dgemm", "budget": 15})
    assert fake.now - start == pytest.approx(15, rel=0.15)
    far = far_shapes()
    counts = far.groupby(["m", "n", "k"]).size()
    assert set(far.far_out) == {"yes"}
    assert set(counts) == {3}
    assert {(16384, 128, 128), (128, 16384, 128), (128, 128, 16384)} < set(counts.index)
    assert any(m == n == k for m, n, k in counts.index)
    assert not model.estimate("dgemm", m=far.m, n=far.n, k=far.k).extrapolated.any()
    assert model.estimate("dgemm", m=8000, n=128, k=128).extrapolated
    for each in (model, fit_tables(OUT / "samples.csv").model):
        assert each.file.entries[0].range == dict.fromkeys("mnk", (1, 1024))


@pytest.mark.parametrize("limit", [{"max_size": 1024}, {"range": {"k": "1:512"}}, {"budget": 0.5}])
def test_a_given_size_or_a_short_budget_is_not_passed(fake, limit):
    calibrate(**QUICK | {"kernels": "dgemm", "budget": 15} | limit)
    assert far_shapes().empty


def test_shapes_far_out_keep_to_the_memory(fake, monkeypatch):
    monkeypatch.setattr(plan, "host_bytes", lambda: 2**27 + 2**23)
    calibrate(**QUICK | {"kernels": "dgemm", "budget": 15})
    far = far_shapes()
    assert 0 < (8 * (far.m * far.n + far.m * far.k + far.n * far.k)).max() < 2**25


def test_the_default_size_shrinks_to_the_memory(fake, monkeypatch):
    monkeypatch.setattr(plan, "host_bytes", lambda: 2**25)
    assert calibrate(**QUICK).file.entries[0].range["n"] == (1, 512)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda rng: -1.0, "timings were under a nanosecond or not a number"),
        (lambda rng: 10 ** rng.uniform(-7, -3), "its noise floor is"),
    ],
)
def test_unusable_samples_are_kept_and_leave_the_earlier_model(fake, cli, spoil, words):
    calibrate(**QUICK)
    before, start, rng = (OUT / "model.json").read_bytes(), fake.now, random.Random(0)
    fake.seconds = lambda target, shape: spoil(rng)
    result = cli("calibrate", *FLAGS)
    assert result.status == 1
    assert words in result.err
    assert fake.now - start < 2.3
    assert (OUT / "model.json").read_bytes() == before
    (kept,) = OUT.glob("rejected-*.csv")
    assert len(pd.read_csv(kept)) > 100


def test_one_failing_kernel_does_not_stop_the_others(fake):
    fake.fault = lambda target, shapes: WRONG if target.key.kernel == "spotrf" else None
    with pytest.warns(ModelWarning, match="no new model of spotrf.*its result is wrong"):
        model = calibrate(**QUICK | {"kernels": "potrf"})
    assert [entry.kernel for entry in model.file.entries] == ["dpotrf"]


def test_a_kernel_that_fails_its_check_is_not_timed(fake):
    fake.fault = lambda target, shapes: WRONG
    with pytest.raises(RuntimeError, match=r"no model was written: dpotrf.*its result is wrong"):
        calibrate(**QUICK)
    assert not fake.calls
    assert [each.kernel for each in load_model(OUT).file.failures] == ["dpotrf"]


def test_the_thread_count_that_is_saved_is_the_one_observed(fake):
    fake.threads = {"cpu": 3}
    assert calibrate(**QUICK).file.entries[0].conditions.threads == 3


def test_a_noisy_fit_is_published_with_a_warning(fake):
    fake.noise = 0.35
    assert any("noisy" in warning for warning in calibrate(**QUICK).file.entries[0].warnings)


def interrupt(fake, after, **options):
    """Press Ctrl-C after that many seconds, and return the journal."""
    end = fake.now + after

    def slowdown(*_):
        if fake.now > end:
            raise KeyboardInterrupt
        return 1

    fake.slowdown = slowdown
    with pytest.raises(KeyboardInterrupt):
        calibrate(**QUICK | options)
    fake.slowdown = lambda *_: 1
    return max(OUT.glob("journal-*.jsonl"), key=lambda path: path.stat().st_mtime_ns)


@pytest.mark.parametrize("again", [QUICK | {"budget": 4}, {"report": False}])
def test_resume_keeps_every_whole_record_and_spends_the_rest(fake, again):
    journal = interrupt(fake, 2.5, budget=4, cache="warm")
    journal.write_bytes(journal.read_bytes()[:-40])
    whole = [json.loads(line) for line in journal.read_text().splitlines()[1:-1]]
    start = fake.now
    (entry,) = calibrate(**again, resume=True).file.entries
    assert fake.now - start == pytest.approx(1.5, abs=0.4)
    samples = pd.read_csv(OUT / "samples.csv")
    kept = [seconds for batch in whole for seconds in batch["raw_s"]]
    assert list(samples.raw_s[: len(kept)]) == pytest.approx(kept, rel=1e-4)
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
def test_resume_refuses_other_conditions(fake, change, words):
    journal = interrupt(fake, 1)
    before = journal.read_bytes()
    with pytest.raises(InputError, match=words):
        calibrate(**QUICK | change, resume=True)
    assert journal.read_bytes() == before
    assert calibrate(**QUICK, resume=True).measured


def test_resume_does_not_take_a_users_kernel_for_the_built_in_of_its_name(fake):
    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)])
    def ddot(x): ...

    interrupt(fake, 1, kernels=[ddot], max_size=64)
    with pytest.raises(InputError, match="your kernel ddot"):
        calibrate(resume=True, report=False)
    with pytest.raises(InputError, match="another kernel called ddot"):
        calibrate(**QUICK | {"kernels": "ddot"}, resume=True)
    assert calibrate(**QUICK | {"kernels": [ddot]}, resume=True).measured


def test_an_unfinished_folder_says_how_to_go_on(fake):
    interrupt(fake, 1)
    with pytest.raises(InputError, match="calibrate --resume"):
        load_model(OUT)


def test_resume_refuses_other_hardware(fake, monkeypatch):
    interrupt(fake, 1)
    monkeypatch.setattr(records, "fingerprint", lambda _: Fingerprint(hardware={"cpu": "Z80"}))
    with pytest.raises(InputError, match=r"on other hardware.*is 'Z80'"):
        calibrate(**QUICK, resume=True)


def test_resume_leaves_the_journal_of_a_running_job(fake, capsys):
    running = Journal(interrupt(fake, 1))
    before = running.path.read_bytes()
    calibrate(**QUICK | {"quiet": False}, resume=True)
    assert "Starting afresh" in capsys.readouterr().err
    assert running.path.read_bytes() == before
    running.close()


def test_a_damaged_journal_is_resumed_or_refused(fake, tmp_path):
    lines = interrupt(fake, 0.7, budget=1.2).read_text().splitlines(keepends=True)
    numbers = iter(range(10**6))

    @pytest.mark.filterwarnings("ignore")
    @settings(derandomize=True, max_examples=8, deadline=None, suppress_health_check=HealthCheck)
    @given(st.booleans(), damaged(lines[0]), damaged("".join(lines[1:4])))
    def resume(in_header, header, records):
        out = tmp_path / str(next(numbers))
        out.mkdir()
        text = header + "".join(lines[1:]) if in_header else f"{lines[0]}{records}\n{lines[4]}"
        (out / "journal-0.jsonl").write_text(text, errors="replace")
        try:
            model = calibrate(**QUICK | {"budget": 1.2}, out=out, resume=True)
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
def test_validate_tells_a_slowdown_from_a_wrong_shape(fake, change, verdict, ratio):
    calibrate(**QUICK)
    fake.seconds = lambda target, shape: plain_seconds(target, shape) * change(shape)
    start = fake.now
    (result,) = validate(OUT, budget=2, quiet=True)
    assert fake.now - start == pytest.approx(2, rel=0.15)
    assert result.verdict == verdict
    if ratio is not None:
        assert result.ratio == pytest.approx(ratio, rel=0.02)
        assert result.median_error == pytest.approx(abs(1 / ratio - 1), abs=0.02)
        assert result.shape_error < 0.02


def test_time_lost_to_other_processes_is_left_out_of_a_model_and_shown_by_validate(fake):
    fake.preempted = lambda seconds: seconds * (seconds > 2e-4)
    model = calibrate(**QUICK)
    assert model.predict("dpotrf", n=600) == pytest.approx(600**3 / 3 / 50e9, rel=0.03)
    assert "other processes held the cores" in model.file.entries[0].warnings[0]
    (result,) = validate(model, budget=2, quiet=True)
    assert (result.verdict, result.ratio) == ("slower", pytest.approx(2, rel=0.05))


def test_fresh_shapes_are_unseen_in_range_and_under_the_entrys_conditions(fake):
    calibrate(**QUICK | {"cache": "warm", "max_size": 600})
    with pytest.warns(ModelWarning, match="two folders"):
        calibrate(**QUICK | {"kernels": "dtrsm:LLNN"})
    planned = plan_validation(load_model(OUT), None)
    readings, _ = time_fresh_shapes(planned.plan, Budget(2, fake.now), quiet=True)
    old, fresh = pd.read_csv(OUT / "samples.csv"), pd.concat(map(readings.table, planned.entries))
    assert dict(zip(fresh.kernel, fresh.cache, strict=True)) == {"dpotrf": "warm", "dtrsm": "cold"}
    assert set(fresh.side.dropna()) == {"L"}
    sizes = set(fresh[fresh.kernel == "dpotrf"].n)
    assert len(sizes) > 16
    assert max(sizes) <= 600
    assert not sizes & set(old[old.kernel == "dpotrf"].n)


@pytest.mark.parametrize("is_older_file", [False, True])
def test_validate_does_not_take_a_users_kernel_for_the_built_in_of_its_name(fake, is_older_file):
    @codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)])
    def ddot(x): ...

    calibrate(**QUICK | {"kernels": [ddot, "sdot"], "max_size": 64})
    if is_older_file:
        stored = json.loads((OUT / "model.json").read_text())
        del next(each for each in stored["entries"] if each["kernel"] == "ddot")["built_in"]
        (OUT / "model.json").write_text(json.dumps(stored))
    with pytest.warns(ModelWarning, match="ddot on cpu: not built in"):
        assert [each.kernel for each in validate(OUT, budget=1, quiet=True)] == ["sdot"]
    assert [each.kernel for each in validate(OUT, kernels=[ddot], budget=1, quiet=True)] == ["ddot"]


def test_validate_fails_above_a_limit(fake, cli):
    calibrate(**QUICK)
    assert cli("validate", OUT, "--budget", 1, "--fail-above", 0.1).status == 0
    fake.slowdown = lambda *_: 1.5
    result = cli("validate", OUT, "--budget", 1, "--fail-above", 0.1, "--json")
    assert (result.status, result.json[0]["verdict"]) == (1, "slower")
    assert "median error above 10.0%: dpotrf on cpu" in result.err


def test_a_wrong_result_is_saved_and_fails_all_three_commands(fake, cli):
    options = (*FLAGS[2:], "--kernels", "dpotrf,dtrsm")
    assert cli("calibrate", *options, "--out", "before").status == 0
    shutil.copytree("before", "reused")
    fake.fault = lambda target, shapes: WRONG if target.key.kernel == "dtrsm" else None
    for out in ("new", "reused"):
        result = cli("calibrate", *options, "--out", out, "--json")
        assert (result.status, [each["kernel"] for each in result.json]) == (1, ["dpotrf"])
        assert cli("compare", "before", out, "--fail-above", 0.1).status == 1
        result = cli("validate", out, "--budget", 1, "--fail-above", 0.1, "--json")
        assert result.status == 1
        assert {e["kernel"]: e["verdict"] for e in result.json} == {
            "dtrsm": "failed",
            "dpotrf": "ok",
        }
    fake.fault = lambda target, shapes: None
    assert cli("calibrate", *options, "--out", "reused").status == 0
    assert load_model("reused").file.failures == ()


def test_a_result_that_is_wrong_only_when_large_is_found(fake):
    fake.fault = lambda target, shapes: WRONG if shapes[-1][0] > 500 else None
    with pytest.raises(RuntimeError, match="its result is wrong"):
        calibrate(**QUICK)
    assert fake.calls


def test_the_coverage_of_a_loaded_machine_agrees_with_its_error(fake):
    model = calibrate(**QUICK)
    fake.preempted = lambda seconds: 2 * seconds * (seconds > 1e-3)
    (result,) = validate(model, budget=2, quiet=True)
    assert result.median_error > 0.5
    assert result.coverage < 0.05


def test_ranges_and_a_label_are_followed_and_saved(fake, cli):
    ranges = "--range", "m=100:300", "--range", "k=16,32,64"
    assert (
        cli("calibrate", *FLAGS[2:], "--kernels", "dgemm", *ranges, "--label", "a1b2").status == 0
    )
    samples = pd.read_csv(OUT / "samples.csv")
    assert (samples.m.min(), samples.m.max(), set(samples.k)) == (100, 300, {16, 32, 64})
    assert (samples.n.min(), samples.n.max()) == (1, 1024)
    assert load_model(OUT).file.label == "a1b2"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--range", "bs=8:16"), "no chosen kernel has a dimension 'bs'"),
        (("--range", "n=16:8"), "must rise"),
        (("--range", "n=1.5:8"), "neither two ends"),
        (("--range", "n=8:2000000"), "narrow --range"),
        (("--threads", "1,x"), "expected N or N,N"),
        (("--label", "two\nlines"), "one line"),
    ],
)
def test_bad_ranges_threads_and_labels_are_refused(fake, cli, flags, words):
    result = cli("calibrate", *FLAGS, *flags)
    assert (result.status, not fake.calls) == (2, True)
    assert words in result.err


def test_several_thread_counts_become_classes(fake):
    def seconds(target, shape):
        threads = fake.plan.workers(target)[0].threads
        return 5e-5 * (threads - 1) + plain_seconds(target, shape) / threads

    fake.seconds = seconds
    model = calibrate(**QUICK | {"threads": [1, 2], "workers": None, "budget": 4})
    assert {e.device: e.conditions.threads for e in model.file.entries} == {"cpu": 1, "cpu-t2": 2}
    small, large = (
        [model.predict("dpotrf", device=d, n=n) for d in ("cpu", "cpu-t2")] for n in (16, 600)
    )
    assert small[0] < small[1] and large[0] > 1.8 * large[1]
    results = validate(model, budget=2, quiet=True)
    assert [(each.device, each.verdict) for each in results] == [("cpu", "ok"), ("cpu-t2", "ok")]
    assert [e.device for e in calibrate(**QUICK | {"threads": [2]}, out="one").measured] == ["cpu"]


def test_a_table_of_calls_decides_kernels_ranges_threads_and_effort(fake, cli):
    Path("calls.csv").write_text(
        "kernel,m,n,k,transb,count,time_s,threads\n"
        "dgemm,2000,300,64,N,1000,2e-3,1\ndgemm,500,40,64,N,10,1e-4,1\ndgemm,0,40,64,N,5,1e-8,1\n"
        "dpotrf,,96,,,10,1e-5,2\ndpotrf,,400,,,1,1e-3,2\nmystery,3,3,3,,1,1e-3,1\n"
    )
    result = cli(
        "calibrate", "--shapes", "calls.csv", "--cache", "cold", "--budget", 5, "--no-report"
    )
    assert result.status == 0
    assert "no built-in kernel for mystery" in result.err
    assert "Timing cold, with 2 threads: dpotrf:L." in result.err
    assert (Path(OUT) / "calls.csv").read_text().count("dpotrf") == 2
    gemm, potrf = load_model(OUT).file.entries
    assert (gemm.variant["transb"], gemm.range) == (
        "N",
        {"m": (500, 2000), "n": (40, 300), "k": (64, 64)},
    )
    assert (gemm.conditions.threads, potrf.conditions.threads) == (1, 2)
    assert gemm.samples > 5 * potrf.samples
    # The recorded time is 2 ms, and the prediction is of the calibration's own timings.
    seconds = load_model(OUT).predict("dgemm", m=2000, n=300, k=64)
    assert seconds == pytest.approx(2 * 2000 * 300 * 64 / 50e9, rel=0.03)


def test_a_full_disk_names_the_journal_and_how_to_go_on(fake, monkeypatch):
    create = Journal.create

    def on_a_full_disk(folder, header):
        journal = create(folder, header)
        journal._file.close()
        journal._file = Path("/dev/full").open("wb", buffering=0)  # noqa: SIM115
        return journal

    monkeypatch.setattr(Journal, "create", on_a_full_disk)
    with pytest.raises(InputError, match=r"journal-.*No space left.*--resume"):
        calibrate(**QUICK)
