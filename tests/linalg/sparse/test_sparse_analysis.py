import tracemalloc
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from perfcal_runtime import Model, linalg, simulate
from perfcal_runtime.linalg.sparse.analysis import analyse
from perfcal_runtime.linalg.sparse.matrices import as_symmetric
from perfcal_runtime.linalg.sparse.ordering import find_ordering
from perfcal_runtime.linalg.sparse.symbolic import FREE_ZEROS, amalgamate
from support import made_up
from support.sparse_matrices import laplacian, random_pattern, with_pattern

CUBE = laplacian(14, 14, 14)


def model(slope=1e-10, one_gpu=None, **costs):
    names = ["dgemm", "dtrsm", "dpotrf"]
    entries = [made_up.entry(name, slope=slope) for name in names]
    entries += [made_up.entry(name, "cuda", **one_gpu) for name in names if one_gpu]
    file = made_up.model_file(entries)
    devices = tuple(msgspec.structs.replace(each, **costs) for each in file.devices)
    return Model(msgspec.structs.replace(file, devices=devices))


def analysed(a, calibration, tile=256, policy=None):
    found, problem = [], as_symmetric(a, "cholesky")
    simulate(
        lambda rt: found.append(analyse(rt, problem, find_ordering(problem.matrix), tile)),
        calibration,
        policy=policy,
    )
    tables = found[0].graphs.tables
    layout = tables.layout
    return SimpleNamespace(widths=layout.widths, groups=np.diff(layout.offsets[tables.bounds]))


@pytest.mark.parametrize("seed", range(12))
def test_the_tree_and_the_counts_are_those_of_dense_elimination(seed):
    a = with_pattern(random_pattern(90, 0.3 + seed / 5, seed))
    found = find_ordering(a)
    assert sorted(found.order) == list(range(90))
    filled = a.toarray()[np.ix_(found.order, found.order)] != 0
    for j in range(90):
        below = j + 1 + np.flatnonzero(filled[j + 1 :, j])
        filled[np.ix_(below, below)] = True
        assert (found.counts[j], found.parent[j]) == (len(below) + 1, min(below, default=90))


def test_nested_dissection_beats_a_band():
    assert find_ordering(CUBE).entries < 0.4 * CUBE.shape[0] * 14 * 14


def test_the_price_decides_what_is_amalgamated():
    elimination = find_ordering(CUBE)

    def supernodes(overhead):
        return len(amalgamate(elimination, lambda w, h: overhead + w * (w + h)).parent)

    assert supernodes(0) > 2 * supernodes(100) > 4 * supernodes(1e4)


def test_zeros_are_bounded_whatever_the_price():
    diagonal = with_pattern(random_pattern(3000, 0))
    widths = np.diff(amalgamate(find_ordering(diagonal), lambda w, h: 1.0).starts)
    assert FREE_ZEROS / 2 < widths.max() ** 2 / 2 < FREE_ZEROS * 1.1


def test_the_model_decides_how_many_panels_and_tasks_there_are():
    cheap, dear_calls, dear_tasks = (
        analysed(CUBE, model(1e-8, dispatch_seconds=call, task_seconds=task), policy="dmdas")
        for call, task in ((1e-7, 1e-6), (1e-3, 1e-6), (1e-7, 10.0))
    )
    assert len(cheap.widths) == len(dear_tasks.widths) > 2 * len(dear_calls.widths)
    assert len(cheap.groups) > 16 and len(dear_tasks.groups) == 1


def test_pythons_costs_do_not_shape_the_tasks_of_the_native_executor():
    costly = model(1e-8, dispatch_seconds=1e-3, task_seconds=10.0)
    assert analysed(CUBE, costly).groups.tolist() == analysed(CUBE, model(1e-8)).groups.tolist()


def test_wide_supernodes_are_cut_to_the_tile():
    assert analysed(CUBE, model()).widths.max() > 40 >= analysed(CUBE, model(), 40).widths.max()


def test_a_simulation_allocates_no_factor():
    a = laplacian(24, 24, 24)
    stored = 8 * analysed(a, model()).groups.sum()
    held = []

    def program(runtime):
        tracemalloc.start()
        factor = linalg.sparse_factor(runtime, a)
        factor.solve(np.ones(a.shape[0]))
        held.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    assert simulate(program, model()).seconds > 0
    assert held[0] < stored


def test_the_tree_keeps_several_workers_busy():
    def seconds(workers, policy="dmdas"):
        a, slow = laplacian(18, 18, 18), model(1e-8)
        return simulate(
            lambda rt: linalg.sparse_factor(rt, a, tile=64), slow, workers=workers, policy=policy
        ).seconds

    assert seconds({"cpu": 1}) > 3.4 * seconds({"cpu": 4})
    assert seconds({"cpu": 4}, policy=None) < seconds({"cpu": 4})


def test_a_gpu_with_slow_launches_shares_the_work_with_the_cores():
    calibration, a = model(1e-9, one_gpu={"slope": 1e-12, "fixed": 3e-4}), laplacian(20, 20, 20)
    both, cores, one_gpu = (
        simulate(lambda rt: linalg.sparse_factor(rt, a), calibration, workers=workers)
        for workers in ({"cpu": 2, "cuda": 1}, {"cpu": 2}, {"cuda": 1})
    )
    assert both.tasks["cpu"] and both.tasks["cuda"]
    assert both.seconds < min(cores.seconds, one_gpu.seconds)
