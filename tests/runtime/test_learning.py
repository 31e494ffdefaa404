"""Placement and learning, on a fake clock wherever time matters."""

import functools
import json
import shutil
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pytest

import perfcal
from perfcal_runtime import (
    RW,
    InputError,
    Model,
    ModelWarning,
    R,
    Runtime,
    codelet,
    devices,
    linalg,
    load_model,
)
from perfcal_runtime.perfmodel.discovery import warn_of_gaps
from perfcal_runtime.perfmodel.history import history_path
from perfcal_runtime.trace import Trace
from support.made_up import calibration, entry, model_file
from support.programs import virtual_runtime, work, work_model

ONE_EACH = {"cpu": 1, "cpu-b": 1}


def independent(rt, count, kernel=work, **options):
    for _ in range(count):
        rt.submit(kernel, rt.register(shape=1), **options)
    rt.wait()
    return rt.statistics()


def here():
    return devices.fingerprint(devices.plan_workers({"cpu": 1}))


def model_warnings(program, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with Runtime(workers={"cpu": 1}, **options) as rt:
            program(rt)
    return rt, [str(each.message) for each in caught if each.category is ModelWarning]


@pytest.mark.parametrize("policy", ["dm", "dmda", "dmdas"])
def test_six_fast_and_eight_slow_cores_share_work_by_speed(policy):
    model, workers = work_model(cpu=1e-3, cpu_e=3e-3), {"cpu": 6, "cpu-e": 8}
    run = independent(virtual_runtime(model, workers, policy=policy), 260)
    assert run.tasks == {"cpu": 180, "cpu-e": 80}
    assert run.seconds == pytest.approx(0.030)


@pytest.mark.parametrize(("policy", "device"), [("dm", "cuda"), ("dmda", "cpu")])
def test_only_data_aware_policies_weigh_the_transfer(policy, device):
    rt = virtual_runtime(work_model(cpu=2e-3, cuda=1e-3), {"cpu": 1, "cuda": 1}, policy=policy)
    rt.submit(work, rt.register(shape=10**7), args={"n": 1})
    rt.wait()
    assert rt.statistics().tasks[device] == 1


def test_transfers_overlap_with_kernels():
    rt = virtual_runtime(work_model(cuda=0.01), {"cuda": 1})
    for _ in range(20):
        rt.submit(work, rt.register(shape=10**7), args={"n": 1})  # 8 ms to fetch
    rt.wait()
    assert rt.statistics().seconds == pytest.approx(0.008 + 20 * 0.01, rel=0.01)


@pytest.mark.parametrize("slow_calls", [0, 12])
def test_a_gpu_that_was_timed_while_warming_up_is_probed_and_recovers(slow_calls):
    calls = []

    def really(task, worker):
        calls.append(worker.device)
        if worker.device == "cpu":
            return 0.01
        return 0.07 if calls.count("cuda") <= slow_calls else 190e-6

    rt = virtual_runtime(work_model(cpu=0.01, cuda=0.07), {"cpu": 1, "cuda": 1}, really)
    handle = rt.register(shape=1)
    for _ in range(2500):
        rt.submit(work, handle)
    rt.wait()
    assert calls[-300:].count("cuda") >= 295


def test_work_behind_an_overrunning_task_moves_and_the_trace_shows_the_miss(tmp_path):
    def really(task, worker):
        return task.estimate.prior() * (100 if task.name == "stuck" else 1)

    model, trace = work_model(cpu=0.005, cpu_b=0.03), Trace(tmp_path / "t.json")
    with virtual_runtime(model, ONE_EACH, really, trace=trace) as rt:
        rt.submit(work, rt.register(shape=1), name="stuck")
        run = independent(rt, 4)
    assert run.tasks == {"cpu": 1, "cpu-b": 4}
    assert run.seconds == pytest.approx(0.5)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    (stuck,) = (event for event in events if event["name"] == "stuck")
    assert stuck["dur"] / stuck["args"]["predicted_us"] == pytest.approx(100)


def test_history_corrects_the_model_and_ignores_first_calls_and_absurd_values():
    durations = iter([0.3, 0.02, 0.02, 50.0, 0.02, 1e-9, 0.02, 0.02, 0.04])
    rt = virtual_runtime(work_model(cpu=0.01), {"cpu": 1}, lambda *_: next(durations))
    handle = rt.register(shape=1)
    tasks = [rt.submit(work, handle, args={"n": n}) for n in [1] * 8 + [2]]
    rt.wait()
    assert tasks[1].predicted == pytest.approx(0.01)
    assert [task.predicted for task in tasks[4:8]] == pytest.approx([0.02] * 4)
    assert 0.025 < tasks[8].predicted < 0.06  # a new shape gains from the others too


def test_a_codelet_with_no_model_finds_its_best_device_and_implementation():
    plain = codelet(modes=(RW,), name="stencil")(lambda x: None)

    @plain.implement("cpu")
    def blocked(x):
        pass

    ran = []

    def really(task, worker):
        ran.append((worker.device, task.estimate.function is blocked))
        return 0.001 if ran[-1] == ("cpu-b", True) else 0.01

    rt = virtual_runtime(work_model(cpu=1, cpu_b=1), ONE_EACH, really)
    handle = rt.register(shape=1)
    for _ in range(60):
        rt.submit(plain, handle)
    rt.wait()
    assert len(set(ran)) == 4
    assert set(ran[-30:]) == {("cpu-b", True)}


def test_a_codelet_with_no_model_is_remembered_and_can_be_fitted(tmp_path):
    def sorter():
        return codelet(modes=(R,), name="=sort", dims=("n",))(lambda x: np.sort(x))

    kernel = sorter()
    with Runtime(workers={"cpu": 1}) as rt:
        for n in (1000, 4000, 16000, 64000):
            handle = rt.register(np.random.default_rng(n).random(n))
            tasks = [rt.submit(kernel, handle) for _ in range(7)]
        rt.wait()
        rt.save_samples(tmp_path / "run.csv")
    with Runtime(workers={"cpu": 1}) as rt:
        again = rt.submit(sorter(), rt.register(np.zeros(64000)))
    assert again.predicted == tasks[-1].estimate.learned > 0
    perfcal.fit_tables([tmp_path / "run.csv"], out=tmp_path / "fitted")
    (fitted,) = json.loads((tmp_path / "fitted/model.json").read_text())["entries"]
    assert (fitted["kernel"], fitted["dims"], fitted["shapes"]) == ("=sort", ["n"], 4)


def test_the_first_history_format_is_read():
    history_path(here()).parent.mkdir()
    shutil.copy(Path(__file__).parents[1] / "frozen/v1/history.json", history_path(here()))
    with Runtime(workers={"cpu": 1}) as rt:
        task = rt.submit(work, rt.register(shape=1), args={"n": 64})
    assert task.predicted == 0.25


@pytest.mark.parametrize("text", ["", '{"version": 3, "entries": []}', '{"version": 1, "entr'])
def test_an_unreadable_history_is_reported_and_left_alone(text):
    path = history_path(here())
    path.parent.mkdir()
    path.write_text(text)
    _, messages = model_warnings(lambda rt: independent(rt, 6))
    assert sum(str(path) in message for message in messages) == 1
    assert path.read_text() == text


def test_models_are_found_by_hardware_not_by_name(tmp_path, monkeypatch):
    other = msgspec.structs.replace(here(), hardware=dict.fromkeys(here().hardware, "another"))
    calibration(tmp_path / "a-other", [entry()], fingerprint=other)
    calibration(tmp_path / "b-mine", [entry()], fingerprint=here())
    monkeypatch.setenv("PERFCAL_MODEL_PATH", str(tmp_path))
    monkeypatch.setattr("socket.gethostname", lambda: "a-other")
    rt, messages = model_warnings(lambda rt: None)
    assert (rt.model.folder.name, messages) == ("b-mine", [])


def test_a_changed_library_makes_one_warning_with_both_values():
    name, version = next(iter(here().libraries.items()))
    then = msgspec.structs.replace(here(), libraries={name: "OldBLAS 0.1"})
    calibration(Path("calibrations/mine"), [entry()], fingerprint=then)
    _, (message,) = model_warnings(lambda rt: None)
    assert all(part in message for part in ("stale", "the cpu library was 'OldBLAS 0.1", version))


@pytest.mark.parametrize("modelled", [(), ("dgemm", "dtrsm", "dsyrk")])
def test_a_missing_model_gives_the_right_result_and_one_warning(modelled):
    a = np.eye(40) * 50 + 1
    model = Model(model_file([*map(entry, modelled)], fingerprint=here())) if modelled else None

    def factor(rt):
        np.testing.assert_allclose(linalg.cholesky(rt, a, tile=8), np.linalg.cholesky(a))

    _, (message,) = model_warnings(factor, model=model)
    assert "perfcal calibrate" in message
    assert ("dpotrf on cpu" in message and "--kernels potrf" in message) == bool(modelled)


@pytest.mark.parametrize("ours", [True, False])
def test_the_advice_on_a_gap_names_the_folder_only_if_calibrate_would_take_it(ours):
    other = msgspec.structs.replace(here(), hardware=dict.fromkeys(here().hardware, "another"))
    folder = calibration(Path("box"), [entry()], fingerprint=here() if ours else other)
    with pytest.warns(ModelWarning, match="--kernels potrf") as caught:
        warn_of_gaps(load_model(folder), [("dpotrf", "cpu")])
    assert ("--out" in str(caught[0].message)) == ours


def test_a_function_with_no_name_needs_one_to_be_remembered_by():
    with pytest.raises(InputError, match="name="):
        codelet(modes=())(functools.partial(print))
    assert codelet(modes=(), name="shout")(functools.partial(print)).name == "shout"
