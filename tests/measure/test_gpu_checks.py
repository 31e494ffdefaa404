"""Checking a GPU's results at the default size, on a host whose time is made up."""

import math
from types import SimpleNamespace

import pytest

from perfcal.measure import checking
from perfcal.measure.kernel_spec import choose
from perfcal.measure.operands import operand_specs
from perfcal.measure.plan import make_targets
from perfcal.measure.records import Fault, Plan
from perfcal.measure.rounds import Cell
from perfcal.measure.variants import SampledVariant
from perfcal_runtime.devices import plan_workers
from support.gpu_double import fake_gpus

SECONDS = 45


@pytest.fixture
def host(monkeypatch):
    """It takes 10 ns for each element of the operands, and computes at 30 GFlop/s."""
    host = SimpleNamespace(now=0.0, is_wrong=lambda shape: False)

    def check_call(target, shape, backend, memory, *, compares):
        host.now += 1e-8 * sum(math.prod(spec.shape) for spec in operand_specs(target, shape))
        host.now += target.work(shape) / 3e10 if compares else 0.0
        return Fault("wrong-result", "") if compares and host.is_wrong(shape) else None

    monkeypatch.setattr(checking, "_check_call", check_call)
    monkeypatch.setattr(checking, "time", SimpleNamespace(perf_counter=lambda: host.now))
    return host


def faults(gpus=1, ranges=None):
    """Of each default target, from all the checks that it gets while its shapes grow to 8192."""
    with fake_gpus(gpus, memory_bytes=80 << 30):
        machine = plan_workers({"cuda": gpus})
        plan = Plan(
            machine=machine, targets=make_targets(choose(None, None), machine, ranges=ranges)
        )
    found, weights = [], sum(target.weight for target in plan.targets)
    for index, target in enumerate(plan.targets):
        share = SECONDS * gpus * target.weight / weights
        variant = SampledVariant(index, target, on_gpu=True)
        requests = [variant.first_check()]
        for size in (7136, 8192):
            shape = tuple(32 if dim in ("ib", "l") else size for dim in target.kernel.dims)
            variant.cells[shape] = Cell(index, shape, 0.02, 0.02, [0.02])
            variant.has_new_shapes = True
            requests.append(variant.largest_check(share, gpus, math.inf))
        checked = (checking.check_results(target, r, None, None, int) for r in requests if r)
        found.append((target.key, next(filter(None, checked), None)))
    return found


@pytest.mark.parametrize("options", [{}, {"gpus": 4}, {"ranges": {"n": "4096:8192"}}])
def test_checks_take_under_a_tenth_of_the_time(host, options):
    assert not any(fault for _, fault in faults(**options))
    assert SECONDS / 50 < host.now < SECONDS / 10


@pytest.mark.parametrize(
    "is_wrong",
    [lambda s: min(s) >= 400, lambda s: s[0] > 4096, lambda s: s[-1] > 4096],
    ids=["large", "tall", "deep"],
)
def test_a_gemm_that_is_wrong_only_at_large_sizes_is_caught(host, is_wrong):
    host.is_wrong = is_wrong
    gemms = [fault for key, fault in faults() if key.kernel.endswith("gemm")]
    assert gemms and all(gemms)
