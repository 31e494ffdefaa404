"""Files of each released format version open whole. Never change a file under `frozen/`."""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import perfcal
from perfcal.calibration.builds import builds_of
from perfcal.calibration.checkpoint import Journal
from perfcal.calibration.planning import make_plan
from perfcal.calibration.settings import checked
from perfcal.formats.folder import publish
from perfcal.measure.kernel_spec import choose
from perfcal.record.calls import read_calls
from perfcal.samples.table import read_samples
from perfcal_runtime import load_model
from perfcal_runtime.models.schema import VERSION

FROZEN = Path(__file__).parent / "frozen"


def versions_with(name):
    """Run a test on each version that has this file. A version holds the formats it changed."""
    found = sorted(path.parent for path in FROZEN.glob(f"*/{name}"))
    assert found
    return pytest.mark.parametrize("frozen", found, ids=lambda path: path.name)


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items() if key != "version")
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@versions_with("model.json")
def test_a_model_keeps_every_field_and_predicts_the_same(frozen):
    model = load_model(frozen)
    stored = json.loads((frozen / "model.json").read_text())
    assert holds(json.loads(msgspec.json.encode(model.file)), stored)
    for kernel, device, dims, seconds in json.loads((frozen / "predictions.json").read_text()):
        assert model.predict(kernel, device=device, **dims) == pytest.approx(seconds, rel=1e-9)


@versions_with("model.json")
def test_a_model_is_of_the_current_format_once_it_is_loaded(frozen):
    file, stored = load_model(frozen).file, json.loads((frozen / "model.json").read_text())
    assert file.version == VERSION
    for entry, fields in zip(file.entries, stored["entries"], strict=True):
        assert entry.built_in is (entry.kernel != "mine")
        assert len(entry.warning_codes) == len(entry.warnings)
        if fields.get("noise") and not fields.get("noise_floor"):
            assert entry.noise_floor.median == fields["noise"]["median"] / 2


def test_an_entry_that_lists_all_its_shapes_gets_their_region(tmp_path):
    stored = json.loads((FROZEN / "v1/model.json").read_text())
    exact = [{"shape": [size] * 3, "seconds": 1e-3} for size in (64, 128)]
    stored["entries"][1] |= {"exact": exact, "shapes": 2}
    (tmp_path / "model.json").write_text(json.dumps(stored))
    unlisted, listed, _ = load_model(tmp_path).file.entries
    assert unlisted.region is None
    assert (listed.region.work.low, listed.region.work.high) == (64**3, 128**3)


@versions_with("interrupted")
def test_a_journals_header_says_what_its_format_did_not_record(frozen, tmp_path):
    (path,) = shutil.copytree(frozen / "interrupted", tmp_path / "old").iterdir()
    with closing(Journal(path)) as journal:
        header = journal.header()
    assert (header.builds is None, header.warm is None) == (header.version < 4, header.version > 2)
    assert header.own == ()


@versions_with("samples.csv")
def test_samples_survive_another_save_into_their_folder(frozen, tmp_path):
    folder = shutil.copytree(frozen, tmp_path / "old")
    rows = list(csv.DictReader((frozen / "samples.csv").read_text().splitlines()))
    publish(folder, msgspec.structs.replace(load_model(folder).file, entries=()), None)
    samples = read_samples(folder)
    assert set(samples.columns) >= {name for row in rows for name in row if row[name]}
    assert list(samples.time_s) == [float(row["time_s"]) for row in rows]
    assert load_model(folder).file.entries == load_model(frozen).file.entries


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def header_as_in(calibration, header):
    """A journal resumes only on the hardware, and with the builds, that it names."""
    stored = json.loads(header)
    stored["fingerprint"] = json.loads((calibration / "model.json").read_text())["fingerprint"]
    if "builds" in stored:
        plan = make_plan(checked(max_size=32), choose("dgemm", None), None)
        stored["builds"] = [each.digest for each in builds_of(plan)]
    return json.dumps(stored)


def timings_in(lines):
    timings = []
    for record in map(json.loads, lines):
        if "shapes" in record:
            timings += zip(map(tuple, record["shapes"]), record["raw_s"], strict=True)
        else:
            timings.append((tuple(record["dims"].values()), record["raw_s"]))
    return timings


def assert_kept(lines, folder):
    kept = {
        (*(int(row[dim]) for dim in "mnk"), float(row["raw_s"]))
        for row in read_rows(folder / "samples.csv")
    }
    for shape, raw in timings_in(lines):
        seconds = float(f"{raw:.5g}")
        quickest = min((each[3] for each in kept if each[:3] == shape), default=seconds)
        warming_up = seconds > 2.9 * quickest  # fitting leaves these out, resumed or not
        assert (*shape, seconds) in kept or warming_up


@pytest.mark.filterwarnings("ignore::perfcal_runtime.ModelWarning")
@versions_with("interrupted")
def test_an_interrupted_calibration_resumes_with_every_whole_record(frozen, tmp_path, capfd):
    (journal,) = (frozen / "interrupted").glob("journal-*.jsonl")
    first, *whole, cut = journal.read_text().split("\n")
    assert cut and not cut.endswith("}")
    here = tmp_path / "here"
    perfcal.calibrate(
        out=here, kernels="dgemm", workers={"cpu": 1}, max_size=32, budget=0.1, report=False
    )
    folder = tmp_path / "old"
    folder.mkdir()
    (folder / journal.name).write_text("\n".join([header_as_in(here, first), *whole, cut]))

    model = perfcal.calibrate(out=folder, resume=True, budget=1, report=False)

    assert f"Resuming with {len(timings_in(whole))} samples" in capfd.readouterr().err
    assert [entry.kernel for entry in model.measured] == ["dgemm"]
    assert not list(folder.glob("journal-*"))
    assert_kept(whole, folder)


@pytest.mark.filterwarnings("ignore::perfcal_runtime.ModelWarning")
@versions_with("interrupted_cluster")
def test_a_cluster_resumes_without_measuring_a_finished_node_again(frozen, tmp_path, capfd):
    (journal,) = (frozen / "interrupted_cluster").glob("journal-*.jsonl")
    first, *samples, finished = journal.read_text().splitlines()
    here = tmp_path / "here"
    (node,) = perfcal.calibrate(
        out=here, cluster="local:1", kernels="dgemm", max_size=32, budget=0.1, report=False
    ).nodes
    place = f"{node.host}/{node.device}/{'+'.join(map(str, node.cpus))}"
    text = "\n".join([header_as_in(here, first), *samples, finished, ""])
    folder = tmp_path / "old"
    folder.mkdir()
    (folder / journal.name).write_text(text.replace(json.loads(finished)["place"], place))

    model = perfcal.calibrate(out=folder, cluster="local:1", resume=True, report=False)

    assert "Calibrating 0 of 1 nodes" in capfd.readouterr().err
    assert [each.samples for each in model.nodes] == [len(samples)]
    assert_kept(samples, folder)


@versions_with("trace.json")
def test_traces_are_reported_with_every_task(frozen, tmp_path):
    real, simulated = frozen / "trace.json", frozen / "simulated_trace.json"
    page = perfcal.write_report(real, simulated=simulated, out=tmp_path).read_text()
    events = json.loads(real.read_text())["traceEvents"]
    tasks = [event["args"] for event in events if event.get("cat") == "task"]
    kernels = [task["kernel"] for task in tasks if task["device"] != "host"]
    assert f"{len(kernels)} tasks" in page
    assert all(kernel in page for kernel in kernels)


@versions_with("generated_model.h")
def test_a_generated_header_still_loads_as_a_model(frozen):
    model = load_model(frozen / "generated_model.h")
    for kernel, device, dims, seconds in json.loads(
        (frozen / "header_predictions.json").read_text()
    ):
        assert model.predict(kernel, device=device, **dims) == pytest.approx(seconds, rel=1e-9)


@pytest.mark.parametrize("name", ["samples.csv", "unused_samples.csv", "run_samples.csv"])
@versions_with("run_samples.csv")
def test_every_row_of_a_stored_table_can_be_fitted(frozen, name):
    fitted = perfcal.fit_tables(frozen / name)
    assert not fitted.left_out
    assert sum(each.samples for each in fitted.summaries) == len(read_rows(frozen / name))


@versions_with("calls.csv")
def test_a_table_of_calls_keeps_every_call_and_its_time(frozen):
    rows, calls = read_rows(frozen / "calls.csv"), read_calls(frozen / "calls.csv").table
    stored = [(row["kernel"], int(row["count"]), float(row["time_s"])) for row in rows]
    assert list(zip(calls["kernel"], calls["count"], calls["time_s"], strict=True)) == stored
