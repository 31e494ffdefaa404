"""The built-in policies use only what docs/runtime.md offers to a user's policy."""

import re
from pathlib import Path

import pytest

from perfcal_runtime import Model, Policy, linalg, simulate
from perfcal_runtime.core.estimates import Estimate
from perfcal_runtime.core.handles import Memory
from perfcal_runtime.core.platform import Worker
from perfcal_runtime.core.registry import stand_in
from perfcal_runtime.core.task import Task
from perfcal_runtime.policies import POLICIES
from support.made_up import entry, model_file

PAGE = Path(__file__).resolve().parents[2] / "docs/runtime.md"
KINDS = {"task": Task, "worker": Worker, "memory": Memory, "estimate": Estimate}


def documented():
    rows = PAGE.read_text().partition("| Of | Name | Meaning |\n|---|---|---|\n")[2]
    names = {kind: set() for kind in KINDS.values()}
    for row in rows.partition("\n\n")[0].splitlines():
        _, owner, cell, *_ = row.split("|")
        if owner.strip():
            current = names[KINDS[owner.strip()]]
        current.update(re.findall(r"`(\w+)", cell))
    return names


class Proxy:
    """One of the runtime's objects, with its documented attributes alone."""

    def __init__(self, real, boundary):
        self._real, self._boundary = real, boundary

    def __getattr__(self, name):
        assert name in self._boundary.names[type(self._real)], f"{name} is not in the contract"
        return self._boundary.wrap(getattr(self._real, name))


def unwrap(value):
    return value._real if isinstance(value, Proxy) else value


class Restricted(Policy):
    """Runs a policy on proxies."""

    def __init__(self, inner):
        self.inner, self.names, self.proxies = inner, documented(), {}

    def wrap(self, value):
        if type(value) in self.names:
            return self.proxies.setdefault(value, Proxy(value, self))
        if type(value) in (list, tuple, frozenset):
            return type(value)(map(self.wrap, value))
        if type(value) is dict:
            return {self.wrap(key): each for key, each in value.items()}
        if callable(value):
            return lambda *args, **named: self.wrap(
                value(*map(unwrap, args), **{name: unwrap(v) for name, v in named.items()})
            )
        return value

    def start(self, workers, now):
        self.inner.start(self.wrap(workers), now)
        self.review_seconds = self.inner.review_seconds

    def on_submit(self, task):
        self.inner.on_submit(self.wrap(task))

    def push(self, task):
        self.inner.push(self.wrap(task))

    def pop(self, worker):
        return unwrap(self.inner.pop(self.wrap(worker)))

    def finished(self, task, worker):
        self.inner.finished(self.wrap(task), self.wrap(worker))

    def review(self):
        self.inner.review()

    def prepare(self, *, waiting):
        return self.inner.prepare(waiting=waiting)

    def flush(self):
        self.inner.flush()


@pytest.mark.parametrize("name", POLICIES)
def test_a_built_in_policy_gives_the_same_schedule_through_the_contract_alone(name):
    model = Model(model_file([entry(), entry(device="cuda", slope=1e-11)]))

    def program(rt):
        a = stand_in((1024, 1024), float)
        linalg.matmul(rt, a, a, tile=256)

    workers = {"cpu": 2, "cuda": 2}
    direct = simulate(program, model, workers=workers, policy=name)
    assert direct.tasks["cuda"] > 0
    assert simulate(program, model, workers=workers, policy=Restricted(POLICIES[name]())) == direct
