"""What a simulation adds to the kernels, and its agreement with `run`."""

import threading

import msgspec
import pytest

import perfcal
from perfcal.measure.overheads import measure_runtime_costs
from perfcal_runtime import Model, R, Runtime, W, codelet, devices, linalg, simulate
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.executors.task_costs import FLUSHING_BYTES
from perfcal_runtime.models.schema import Device
from perfcal_runtime.policies import plan
from perfcal_runtime.runtime import session_of
from perfcal_runtime.simulation import autotune
from support.made_up import LINKS
from support.matrices import made_up_model
from support.programs import virtual_runtime, work, work_model

pytestmark = pytest.mark.filterwarnings("ignore::perfcal_runtime.ModelWarning")

fill = codelet(modes=(W,), name="fill")(lambda tile: None)
scan = codelet(modes=(R,), name="scan")(lambda tile: None)


def with_costs(model, **costs):
    first, *others = model.file.devices
    records = (msgspec.structs.replace(first, **costs), *others)
    return Model(msgspec.structs.replace(model.file, devices=records))


def test_a_new_matrix_is_touched_once_and_by_whole_columns():
    # In seconds a byte: 4 to touch, 2 to copy and 1 to scan.
    costs = {"touch_bandwidth": 1 / 4, "copy_bandwidth": 1 / 6, "scan_bandwidth": 1.0}
    model = with_costs(work_model(cpu=1.0), workers=1, **costs)

    def run(*steps):
        def program(rt):
            tiles = rt.partition(rt.register(shape=(200, 200)), 100)
            for kernel, place in steps:
                rt.submit(kernel, tiles[place])

        found = simulate(program, model)
        assert found.lower_bound_seconds <= found.seconds * (1 + 1e-9)
        return pytest.approx(found.seconds / (100 * 100 * 8), rel=1e-3)

    assert run((scan, (0, 0))) == 1
    assert run((fill, (0, 0))) == 2 * 4 + 2
    assert run((fill, (0, 0)), (fill, (1, 0))) == 2 * 4 + 2 * 2
    assert run((fill, (0, 0)), (fill, (0, 1))) == 4 * 4 + 2 * 2


@pytest.mark.parametrize(("share", "overhead"), [(0, 1), (0.5, 3), (1, 5), (10, 5)])
def test_pythons_part_grows_with_what_a_task_flushes(share, overhead):
    model = with_costs(work_model(cpu=1.0), task_seconds=1.0, cold_task_seconds=5.0)
    entries = int(share * FLUSHING_BYTES / 8)
    run = simulate(lambda rt: rt.submit(work, rt.register(shape=entries), args={"n": 1}), model)
    assert run.seconds == pytest.approx(1 + overhead)


def test_partitions_and_joins_take_time():
    def program(rt):
        handle = rt.register(shape=4)
        rt.submit(work, rt.partition(handle, 2)[0], args={"n": 1})
        rt.join(handle)
        rt.submit(work, handle, args={"n": 1})

    assert simulate(program, with_costs(work_model(cpu=1.0), step_seconds=5.0)).seconds == 11


def test_the_measured_costs_are_fields_of_a_device():
    costs = measure_runtime_costs(devices.plan_workers({"cpu": 1}))
    device = msgspec.convert(
        {"name": "cpu", "kind": "cpu", "workers": 1, **costs._asdict()}, Device
    )
    assert all(getattr(device, name) == value for name, value in costs._asdict().items())
    assert 0 < device.copy_bandwidth < device.touch_bandwidth
    assert 0 < device.task_seconds <= device.cold_task_seconds


def test_qr_panels_cost_the_calling_thread_where_there_is_no_cpu_worker():
    model = made_up_model(cuda_slope=1e-12)
    panel = model.predict("dgeqrt", m=512, n=512)

    def seconds(**workers):
        program = lambda rt: linalg.qr(rt, stand_in((2048, 2048), float), tile=512)  # noqa: E731
        return simulate(program, model, workers=workers).seconds

    assert seconds(cuda=1) > 10 * panel  # four geqrt and six tpqrt
    assert seconds(cuda=1) >= seconds(cuda=1, cpu=1)


@pytest.mark.parametrize("name", ["gemm", "cholesky", "qr"])
def test_run_predicts_what_simulate_does_whatever_has_run_before(name):
    options = {"size": 400, "model": made_up_model(), "workers": {"cpu": 2}}
    simulated = perfcal.simulate(name, **options)
    for _ in range(2):
        done = perfcal.run(name, **options)
        assert (done.tile, done.predicted_seconds) == (simulated.tile, simulated.seconds)


def test_a_run_searches_for_its_own_plan(monkeypatch):
    searches, search = [], plan.search
    monkeypatch.setattr(plan, "search", lambda graph, _: searches.append(1) or search(graph, 100))
    plan.forget_plans()
    perfcal.run("gemm", size=40, tile=20, model=made_up_model(), policy="plan")
    plan.forget_plans()
    assert len(searches) == 2  # the prediction's, and the one that is timed


def test_the_cached_tile_is_for_one_platform(monkeypatch, tmp_path):
    searches = []
    monkeypatch.setattr(autotune, "_search", lambda *_: searches.append(1) or 512)
    model = Model(msgspec.structs.replace(made_up_model(cuda_slope=1e-12).file, links=LINKS))

    def choose(change):
        rt = virtual_runtime(model, {"cpu": 1, "cuda": 1})
        platform = rt._scheduler.platform
        change(platform.memories["cuda0"], platform.host)
        autotune.choose_tile(rt, tmp_path, 4096, None)
        return len(searches)

    assert choose(lambda gpu, host: None) == choose(lambda gpu, host: None) == 1
    assert choose(lambda gpu, host: setattr(gpu, "size", 10**8)) == 2
    assert choose(lambda gpu, host: gpu.routes.update({host: (1.0, 1.0)})) == 3


@pytest.mark.parametrize("waits", [True, False])
def test_a_plan_is_searched_for_once_and_outside_the_lock(monkeypatch, waits):
    locked, searched, search = [], threading.Event(), plan.search

    def watched(graph, _):
        locked.append(session_of(rt).executor.lock._is_owned())
        searched.set()
        return search(graph, 100)

    monkeypatch.setattr(plan, "search", watched)
    plan.forget_plans()
    with Runtime(workers={"cpu": 1}, policy="plan") as rt:
        tasks = [rt.submit(scan, rt.register(shape=1)) for _ in range(3)]
        assert waits or searched.wait(10)
    plan.forget_plans()
    assert locked == [False]
    assert all(task.finished for task in tasks)
