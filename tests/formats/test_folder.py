import csv
import json
import multiprocessing
import os
import stat

import msgspec
import pandas as pd
import pytest

from perfcal.comparison.sides import read_history
from perfcal.formats.folder import publish, require_compatible
from perfcal.messages import Notice
from perfcal.record.calls import read_calls
from perfcal.samples.table import read_samples
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import load_model
from perfcal_runtime.models.schema import Conditions
from perfcal_runtime.publishing import require_writable
from support import made_up
from support.made_up import GEMM, calibration, entry, model_file, samples


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_calibration_replaces_what_it_measured_and_keeps_the_rest(tmp_path):
    gemm, trsm = entry(), entry("dtrsm")
    other = entry(variant=GEMM | {"transb": "N"})
    first = pd.concat([samples(each) for each in (gemm, trsm, other)]).assign(rack="007")
    calibration(tmp_path, [gemm, trsm, other], first)
    slower = entry(slope=3e-10)
    calibration(tmp_path, [slower], samples(slower, rounds=2))

    assert load_model(tmp_path).file.entries == (slower, trsm, other)
    rows = read_samples(tmp_path)
    replaced = (rows.kernel == "dgemm") & (rows.transb == "T")
    assert rows[replaced].time_s.tolist() == samples(slower, rounds=2).time_s.tolist()
    assert rows[~replaced].time_s.tolist() == first.time_s.tolist()[360:]
    assert set(rows[~replaced].rack) == {"007"}
    assert set(rows.beta.dropna()) == {"1"}
    assert ".0," not in (tmp_path / "samples.csv").read_text().split("\n")[1][:30]


def test_an_entry_without_flags_replaces_the_main_variant_and_no_other(tmp_path):
    other, plain = entry(variant=GEMM | {"transb": "N"}), entry(variant={}, slope=3e-10)
    calibration(tmp_path, [entry(), other])
    calibration(tmp_path, [plain])
    assert load_model(tmp_path).file.entries == (plain, other)
    assert read_samples(tmp_path).transb.fillna("").value_counts().to_dict() == {"N": 360, "": 360}
    calibration(tmp_path, [entry()])
    assert load_model(tmp_path).file.entries == (entry(), other)
    assert read_samples(tmp_path).transb.fillna("").value_counts().to_dict() == {"N": 360, "T": 360}


def test_samples_without_an_entry_are_kept_apart_from_the_earlier_good_ones(tmp_path):
    calibration(tmp_path, [entry()])
    calibration(tmp_path, [], samples(entry(), rounds=1))
    assert load_model(tmp_path).file.entries == (entry(),)
    assert len(read_samples(tmp_path)) == 360
    assert len(pd.read_csv(tmp_path / "unused_samples.csv")) == 60


def test_cells_stay_text_in_a_spreadsheet_and_read_back_the_same(tmp_path):
    notes = ["=1+1", "@cmd", "-x", "+x", "'=quoted", "'plain", "-3.5", "NA", 'a,"b"\nc', "\tx"]
    rows = samples(entry(), rounds=1).head(len(notes)).assign(**{"=note": notes})
    calibration(tmp_path, [entry()], rows)
    with (tmp_path / "samples.csv").open(newline="") as stream:
        cells = [row[-1] for row in csv.reader(stream)]
    assert [cell for cell in cells if cell[0] in "=@+-\t"] == ["-3.5"]
    assert read_samples(tmp_path)["=note"].tolist() == notes


def test_files_have_ordinary_permissions(tmp_path):
    earlier = os.umask(0o022)
    try:
        calibration(tmp_path, [entry()])
    finally:
        os.umask(earlier)
    modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in tmp_path.iterdir() if p.suffix}
    assert modes == dict.fromkeys(["samples.csv", "model.json", "generated_model.h"], 0o644)


def test_other_hardware_is_refused_and_nothing_is_lost(tmp_path):
    calibration(tmp_path, [entry()])
    before = contents(tmp_path)
    other = Fingerprint(hardware={"cpu": "Another core"})
    with pytest.raises(InputError, match=r"'A core'.*'Another core'"):
        require_compatible(tmp_path, other)
    with pytest.raises(InputError, match="other hardware"):
        calibration(tmp_path, [entry("dtrsm")], fingerprint=other)
    assert contents(tmp_path) == before
    require_compatible(tmp_path, Fingerprint(hardware={"cpu": "A core", "cuda": "A GPU"}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.json", '{"version": 999}', "999"),
        ("model.json", '{"version": 1, "crea', "JSON"),
        ("samples.csv", "kernel;device;time_s\n", "no column 'kernel'"),
        ("samples.csv", "kernel,device,time_s\ndgemm,cpu,slow\n", "time_s"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_and_left_as_it_is(tmp_path, name, text, message):
    calibration(tmp_path, [entry()])
    (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=message):
        require_compatible(tmp_path, Fingerprint())
    with pytest.raises(InputError, match=message):
        calibration(tmp_path, [entry("dtrsm")])
    assert contents(tmp_path) == before


def test_a_model_that_could_not_be_loaded_again_is_not_published(tmp_path):
    calibration(tmp_path, [entry()])
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"peak_flops.*nothing was written"):
        calibration(tmp_path, [entry("dtrsm", peak_flops=1e99)])
    assert contents(tmp_path) == before


def test_kept_entries_of_another_cache_mode_are_pointed_out(tmp_path):
    calibration(tmp_path, [entry(conditions=Conditions(cache="cold"))])
    with pytest.warns(ModelWarning, match="dgemm on cpu, measured with a cold cache"):
        calibration(tmp_path, [entry("dtrsm", conditions=Conditions(cache="warm"))])


def test_kept_entries_remember_that_the_library_changed(tmp_path):
    calibration(tmp_path, [entry()], libraries={"blas": "old"})
    with pytest.warns(ModelWarning, match="'old' and is 'new'"):
        calibration(tmp_path, [entry("dtrsm")], libraries={"blas": "new"})
    gemm, trsm = load_model(tmp_path).file.entries
    assert "libraries changed" in gemm.warnings[0]
    assert not trsm.warnings


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generated_model.h", "#define GEMM_CPU_A 1\n"),
        ("samples.csv", "kernel,device,n,time_s\ndpotrf,cpu,8,1e-6\n"),
        ("calls.csv", "kernel,n,count\ndpotrf,8,1\n"),
    ],
)
def test_a_users_own_file_is_kept_and_the_save_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} is not a .* that perfcal wrote"):
        require_compatible(tmp_path, Fingerprint(), potrf_calls(9))
    with pytest.raises(InputError, match=f"{name} is not a .* that perfcal wrote"):
        publish(tmp_path, model_file([entry()]), samples(entry()), potrf_calls(9))
    assert contents(tmp_path) == {name: text.encode(), ".lock": b""}


def potrf_calls(order):
    table = {"kernel": "dpotrf", "n": [order, 70], "count": 3, "time_ms": 2, "callers": 2}
    return read_calls(pd.DataFrame(table))


def test_what_a_save_replaces_is_kept_as_a_calibration(tmp_path):
    gemm, trsm = entry(), entry("dtrsm")
    publish(tmp_path, model_file([gemm, trsm], label="old"), None, potrf_calls(9))
    for _ in range(2):
        calibration(tmp_path, [gemm, trsm])
    assert not (tmp_path / "replaced").exists()  # they are the same models
    before = read_samples(tmp_path).query("kernel == 'dgemm'").time_s.tolist()
    (tmp_path / "samples.csv").chmod(0o600)
    for slope in (2e-10, 3e-10):
        with pytest.warns(Notice, match=f"is kept in {tmp_path}/replaced/20"):
            calibration(tmp_path, [entry(slope=slope), entry(f"{slope}")], label="new")
    first, second = sorted((tmp_path / "replaced").iterdir())
    assert (load_model(first).file.entries, load_model(first).file.label) == ((gemm,), "old")
    assert read_samples(first).time_s.tolist() == before
    assert stat.S_IMODE((first / "samples.csv").stat().st_mode) == 0o600
    assert load_model(second).file.entries == (entry(slope=2e-10),)
    pd.testing.assert_frame_equal(read_calls(first / "calls.csv").table, potrf_calls(9).table)


def test_other_calls_and_links_are_kept_too(tmp_path):
    publish(tmp_path, model_file([entry(device="cuda")]), None, potrf_calls(9))
    publish(tmp_path, model_file([entry("dtrsm")]), None, potrf_calls(10))
    slower = tuple(msgspec.structs.replace(each, latency=1.0) for each in made_up.LINKS)
    publish(tmp_path, model_file([entry("dsyrk", "cuda")], links=slower), None)
    calls, links = sorted((tmp_path / "replaced").iterdir())
    assert read_calls(calls / "calls.csv").table.n.tolist() == [9, 70]
    assert load_model(calls).file.entries == ()
    assert load_model(links).file.links == made_up.LINKS


def test_rows_and_a_header_that_the_user_has_changed_are_kept(tmp_path):
    calibration(tmp_path, [entry()])
    header = (tmp_path / "generated_model.h").read_text() + "#define OVERHEAD 5\n"
    (tmp_path / "generated_model.h").write_text(header)
    samples(entry(), seed=9).to_csv(tmp_path / "samples.csv", index=False)
    calibration(tmp_path, [entry()])
    (kept,) = (tmp_path / "replaced").iterdir()
    assert (kept / "generated_model.h").read_text() == header
    assert read_samples(kept).time_s.tolist() == pytest.approx(samples(entry(), seed=9).time_s)


def test_a_run_on_fewer_workers_leaves_the_device_of_the_models_that_stay(tmp_path):
    (wide,) = load_model(calibration(tmp_path, [entry()])).file.devices
    narrow = (msgspec.structs.replace(wide, workers=1, task_seconds=1.0),)
    calibration(tmp_path, [entry("dtrsm")], devices=narrow)
    assert load_model(tmp_path).file.devices == (wide,)
    calibration(tmp_path, [entry(slope=1e-9), entry("dtrsm")], devices=narrow)
    assert load_model(tmp_path).file.devices == narrow


def test_a_save_takes_the_home_out_of_a_released_table_of_calls(tmp_path):
    text = "kernel,n,count,library,wall_s\ndpotrf,8,1,{}libmine.so,1\ndpotrf,9,1,/usr/lib/a.so,1\n"
    (calibration(tmp_path, [entry()]) / "calls.csv").write_text(text.format("/home/alice/"))
    calibration(tmp_path, [entry(slope=1e-9)])
    assert [each.read_text() for each in tmp_path.rglob("calls.csv")] == [text.format("")] * 2


def test_measurements_without_their_model_are_kept(tmp_path):
    before = (calibration(tmp_path, [entry()]) / "samples.csv").read_bytes()
    (tmp_path / "model.json").unlink()
    calibration(tmp_path, [entry("dtrsm")])
    assert [each.read_bytes() for each in tmp_path.glob("replaced/*/samples.csv")] == [before]


@pytest.mark.filterwarnings("default:What this save replaced")
def test_fit_says_in_one_line_what_it_kept_and_searches_skip_that(tmp_path, cli):
    calibration(tmp_path, [entry()], fingerprint=Fingerprint())
    samples(entry(slope=1e-9), rounds=1).head(7).to_csv("seven.csv", index=False)
    said = cli("fit", "seven.csv", "--out", tmp_path).err.splitlines()
    (kept,) = (tmp_path / "replaced").iterdir()
    assert [line for line in said if "replaced" in line.replace(str(tmp_path), "")] == [
        f"What this save replaced is kept in {kept}"
    ]
    calibration(tmp_path / "nightly", [entry()])
    models, others = read_history(tmp_path)
    assert ([each.folder.name for each in models], others) == (["nightly"], [])


def test_an_unwritable_folder_is_refused_and_a_writable_one_is_not_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is not a folder"):
        require_writable(tmp_path / "file" / "below")
    require_writable(tmp_path / "new" / "deep")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def _publish_many(folder, job):
    for number in range(4):
        made = msgspec.structs.replace(entry("dpotrf"), kernel=f"job{job}_{number}")
        publish(folder, model_file([made]), samples(made))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_jobs_that_save_at_once_lose_nothing_and_a_reader_sees_whole_files(tmp_path):
    calibration(tmp_path, [entry()])
    context = multiprocessing.get_context("fork")
    jobs = [context.Process(target=_publish_many, args=(tmp_path, job)) for job in range(3)]
    for job in jobs:
        job.start()
    while any(job.is_alive() for job in jobs):
        entries = json.loads((tmp_path / "model.json").read_text())["entries"]
        assert (tmp_path / "generated_model.h").read_text().endswith("#endif\n")
        counts = read_samples(tmp_path).kernel.value_counts()
        assert set(counts) == {360}
        assert {each["kernel"] for each in entries} <= set(counts.index)
    assert [job.exitcode for job in jobs] == [0, 0, 0]
    assert len(load_model(tmp_path).file.entries) == read_samples(tmp_path).kernel.nunique() == 13


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("threads", 2, "threads 1 by one with 2"), ("cache", "warm", "cache cold by one with warm")],
)
def test_replacing_an_entry_by_one_of_other_conditions_warns(tmp_path, field, value, words):
    usual = {"cache": "cold", "threads": 1}
    for _ in range(2):  # the same conditions give no warning
        made_up.calibration(tmp_path, [made_up.entry(conditions=Conditions(**usual))])
    with pytest.warns(ModelWarning, match=f"{words}, for dgemm on cpu"):
        other = Conditions(**usual | {field: value})
        made_up.calibration(tmp_path, [made_up.entry(conditions=other)])
