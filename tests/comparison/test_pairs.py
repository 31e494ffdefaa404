"""Two libraries, or two values of a choice, that one calibration times in turns."""

import copy
import json
import math
import random

import pytest

import perfcal
from perfcal.calibration import planning
from perfcal.comparison import text
from perfcal.measure.plan import machines_for
from perfcal.measure.records import Fault
from perfcal.samples.table import read_samples
from perfcal_runtime import InputError, ModelWarning, codelet
from perfcal_runtime.devices import Machine, WorkerSpec
from support.blas_libraries import debian_blas
from support.fake_workers import FakeWorkers, plain_seconds
from support.pages import Page

CLASSES = ["cpu-old", "cpu-new"]


def neighbour(workers, worker, target):
    """A load that comes and goes over seconds, and that the reference loop does not feel."""
    return 1.3 + 0.3 * math.sin(workers.at)


@pytest.fixture
def libraries(monkeypatch, tmp_path):
    """Calibrate classes on the same cores, of which the new one takes `ratio` times as long."""

    def run(ratio, classes=CLASSES, *, cores=1, kernels="dgemm"):
        def truth(target, shape):
            return plain_seconds(target, shape) * (ratio if target.key.device == "cpu-new" else 1)

        def machine(name):
            specs = (WorkerSpec(name=f"{name}{at}", device=name, kind="cpu") for at in range(cores))
            return Machine(workers=tuple(specs))

        FakeWorkers(truth, noise=0.02, slowdown=neighbour).install(monkeypatch)
        monkeypatch.setattr(planning, "machines_for", lambda *_: list(map(machine, classes)))
        out = tmp_path / "model"
        return perfcal.calibrate(kernels=kernels, budget=20, out=out, report=False, quiet=True)

    return run


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Calibrate a kernel whose last value of `build` takes `ratio` times as long as the others."""

    def run(ratio, values=("old", "new"), sizes="100:1000", fault=None, slowdown=neighbour):
        def truth(target, shape):
            call = target.named(shape) | target.flags
            n = call.get("n", 500)
            slower = ratio(n) if callable(ratio) else ratio
            return 1e-5 * n * (slower if call["build"] == values[-1] else 1)

        ranges = {"n": sizes, "build": values} if sizes else {"build": values}
        flags = {"build": values} if isinstance(values[0], str) else {}
        dims = tuple(name for name in ranges if name not in flags)
        mine = codelet(name="mine", modes=(), dims=dims, flags=flags, inputs=lambda rng, **_: [])
        workers = FakeWorkers(truth, noise=0.02, slowdown=slowdown)
        workers.fault = fault or workers.fault
        workers.install(monkeypatch)
        options = {"workers": {"cpu": 1}, "budget": 10, "report": False, "quiet": True}
        out = tmp_path / "model"
        perfcal.calibrate(kernels=[mine(lambda **call: None)], range=ranges, out=out, **options)
        return out

    return run


@pytest.mark.parametrize(("cores", "kernels"), [(1, "dgemm"), (2, "dgemm,dtrsm")])
def test_libraries_are_timed_at_the_same_shapes_and_a_neighbour_cancels(libraries, cores, kernels):
    model = libraries(1.15, cores=cores, kernels=kernels)
    comparison = perfcal.compare(model, devices=CLASSES)
    samples = sum(entry.samples for entry in model.file.entries if entry.device == "cpu-new")
    assert sum(change.pairs for change in comparison.changes) > 0.8 * samples
    for change in comparison.changes:
        assert 1.09 < change.low < 1.15 < change.high < 1.21
    assert len(comparison.regressions("10%")) == len(comparison.changes)
    backwards = perfcal.compare(model, devices=CLASSES[::-1])
    assert {change.verdict for change in backwards.changes} == {"faster"}


def test_an_unchanged_library_passes_a_strict_gate_beside_a_third_class(libraries):
    model = libraries(1, ["cpu", *CLASSES])
    comparison = perfcal.compare(model, devices=CLASSES, fail_above="10%", strict=True)
    assert (comparison.changes[0].verdict, comparison.gate()) == ("same", [])
    assert any(line.startswith("Timed in turns") for line in text.remarks(comparison))


def test_a_much_slower_library_and_a_quick_one_both_keep_their_large_shapes(libraries):
    folder = libraries(20).folder
    samples = read_samples(folder).assign(volume=lambda rows: rows.m * rows.n * rows.k)
    largest = samples.groupby("device").volume.max()
    assert largest["cpu-old"] == 1024**3 > largest["cpu-new"] > 256**3


def test_classes_of_two_measurements_in_one_folder_are_no_pairs(libraries, monkeypatch):
    libraries(1, CLASSES)
    monkeypatch.setattr(FakeWorkers, "_time", _with_other_memory_speed(FakeWorkers._time))
    [change] = perfcal.compare(libraries(1, CLASSES[:1]), devices=CLASSES).changes
    assert (change.pairs, change.verdict) == (0, "undecided")


def _with_other_memory_speed(time):
    return lambda *arguments: time(*arguments)._replace(memory_seconds=7.1e-6)


@pytest.mark.parametrize("workers", [None, {"cpu-old": 1, "cpu-new": 1}])
def test_libraries_get_the_same_cores(workers):
    path = debian_blas("ref")
    *_, old, new = machines_for(workers, {"old": path, "new": path}, 1)
    assert [each.cpus for each in old.workers] == [each.cpus for each in new.workers]


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        (("old", "new"), "100:1000"),
        (("old", "new"), "500"),
        ((2, 1), "100:1000"),
        ((2, 1), "500"),
        ((2, 1), None),
    ],
)
def test_the_values_of_a_choice_are_gated_in_the_order_given(builds, cli, values, sizes):
    folder, (old, new) = builds(1.15, values, sizes), values
    gate = "--fail-above", "10%", "--strict"
    outcome = cli("compare", folder, "--values", f"build={old},{new}", *gate, "--json")
    [change] = outcome.json
    assert (outcome.status, change["verdict"], change["new"]) == (1, "slower", f"build={new}")
    assert change["pairs"] and 1.1 < change["low"] < 1.15 < change["high"] < 1.2
    assert cli("compare", folder, "--values", f"build={new},{old}", *gate, "--out", "r").status == 0
    assert f"build={old} is faster than build={new}" in Page("r/index.html").text


def test_runs_that_were_preempted_do_not_leave_two_builds_undecided(builds):
    rng = random.Random(0)
    folder = builds(1, slowdown=lambda *_: rng.uniform(2, 9) if rng.random() < 0.1 else 1)
    [change] = perfcal.compare(folder, values="build=old,new", fail_above="5%").changes
    assert change.verdict == "same"


def test_a_slowdown_of_the_largest_sizes_alone_fails_the_gate(builds):
    comparison = perfcal.compare(builds(lambda n: 3 if n > 800 else 1), values="build=old,new")
    [change] = comparison.regressions("10%")
    assert change.verdict == "slower"
    assert change.regions[0].range["n"][0] > 800 and change.regions[0].low > 2.5


def test_a_slowdown_of_scattered_sizes_is_not_taken_for_other_load(builds):
    [change] = perfcal.compare(builds(lambda n: 1 if n % 8 else 3), values="build=old,new").changes
    assert change.verdict == "slower" and change.ratio > 1.1


def test_a_build_that_fails_at_some_sizes_fails_the_gate(builds):
    folder = builds(1)
    file = json.loads((folder / "model.json").read_text())
    [new] = [entry for entry in file["entries"] if entry["variant"] == {"build": "new"}]
    new |= {"warnings": ["7 shape(s) were left out"], "warning_codes": ["failed-shapes"]}
    (folder / "model.json").write_text(json.dumps(file))
    [cause] = perfcal.compare(folder, values="build=old,new").gate()
    assert cause == "mine failed at some shapes in build=new: 7 shape(s) were left out"
    assert not perfcal.compare(folder, values="build=new,old").gate()


def test_classes_are_compared_in_the_order_of_the_calibration(libraries):
    comparison = perfcal.compare(libraries(4), fail_above="250%")
    assert comparison.sides == tuple(CLASSES)
    assert copy.deepcopy(comparison).gate() == ["slower by more than 250%: dgemm NT"]


def test_a_slowdown_at_one_of_a_few_sizes_fails_the_gate(builds):
    folder = builds(lambda n: 1.25 if n == 1100 else 1, sizes="70,300,1100")
    comparison = perfcal.compare(folder, values="build=old,new")
    [change] = comparison.regressions("10%")
    assert change.ratio < 1.1
    assert (change.regions[0].range, change.regions[0].verdict) == ({"n": (1100, 1100)}, "slower")


def test_a_value_that_failed_fails_the_gate(builds):
    def fault(target, shapes):
        return Fault("crashed", "signal 11") if target.flags["build"] == "new" else None

    with pytest.warns(ModelWarning, match="no new model"):
        folder = builds(1, fault=fault)
    [cause] = perfcal.compare(folder, values={"build": ["old", "new"]}).gate()
    assert cause == "mine on cpu failed in build=new (crashed): signal 11"


def test_wrong_values_get_a_message(builds):
    folder = builds(1)
    for options, cause in [
        ({"values": "built=old,new"}, r"no choice 'built' \(it has build\)"),
        ({"values": "build=old,next"}, "no build=next; choose from (old, new|new, old)"),
        ({"values": "old,new"}, "as in build=old,new"),
        ({"values": "build=old"}, "as in build=old,new"),
        ({"values": {"build": "old,old"}}, "different values"),
        ({"values": "build=old,new", "devices": ["cpu", "cuda"]}, "one device class or all"),
    ]:
        with pytest.raises(InputError, match=cause):
            perfcal.compare(folder, **options)
    with pytest.raises(InputError, match="within one calibration"):
        perfcal.compare(folder, folder, values="build=old,new")
