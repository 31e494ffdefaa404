"""Simulates a task graph that is data, as the application that made it would submit it."""

from __future__ import annotations

import copy
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perfcal_runtime.codelets import COMMUTE
from perfcal_runtime.core.estimates import Call
from perfcal_runtime.core.graph import MODES, Graph, TaskKind
from perfcal_runtime.core.handles import Handle
from perfcal_runtime.core.interfaces import Policy
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import NO_ARGS, Task
from perfcal_runtime.executors.simulated import SimulatedExecutor, TimeSpent
from perfcal_runtime.policies.dmda import Dm
from perfcal_runtime.simulation.bounds import Bounds
from perfcal_runtime.simulation.graph_costs import GraphCosts, TimeSource, UntimedError, source_of
from perfcal_runtime.simulation.guesses import find_guesses
from perfcal_runtime.simulation.simulator import LimitedBy, Simulation, rare_collections
from perfcal_runtime.trace import Trace

#: Tasks between two reports of progress.
_STRIDE = 2000
_BYTE = np.dtype(np.uint8)


class Submissions(NamedTuple):
    """What an application does before it submits each task: it waits, and then it computes."""

    awaited: NDArray[np.int64]  # how many tasks must have ended, or 0 for no wait
    seconds: NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Application:
    """A graph, and what its source knows of the way in which it was submitted."""

    graph: Graph
    steps: frozenset[int] = frozenset()  # the kinds that only synchronise, and need no worker
    #: For kinds that a model would name otherwise, such as StarPU's `chol_model_gemm`.
    routines: Mapping[int, TaskKind] = field(default_factory=dict)
    submissions: Submissions | None = None  # without it, all tasks are submitted at once


@dataclass(frozen=True, kw_only=True)
class GraphSimulation(Simulation):
    """`overhead_seconds` is the application's own time, which the critical path includes."""

    work: dict[str, float]  # each class's share, where a task counts its time on its slowest class
    idle: dict[str, float]  # the share of the run, by device class
    link_seconds: dict[str, float]  # for which each `source->target` was in use
    critical_kernels: dict[str, dict[str, float]]  # `tasks` and `seconds` of each, longest first
    critical_application_seconds: float  # the application's own time on that path
    times_from: dict[TimeSource, dict[str, list[str]]]  # the kernels that ran, by device class
    untimed: dict[str, list[str]]  # the kernels that a class has no time for, and so never runs


class _PathBounds(Bounds):
    """Bounds that count the application's own time, and remember the critical path."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self.ended = 0  # tasks that workers have run
        self._earliest = 0.0  # no schedule submits the next task before this
        self._anchor = -1  # the task from whose end that counts
        self._last = -1  # the end of the critical path
        self._previous = array("q")
        self._least = array("d")
        self._names: list[str | None] = []
        # The updates that have commuted on each datum since its last other use: earliest start, id.
        self._updates: dict[Handle, list[tuple[float, int]]] = defaultdict(list)
        self._series: list[list[int]] = []  # of updates; a path names the first as -2, and so on

    def application(self, seconds: float, *, after_all: bool) -> None:
        """The application computes, maybe after a wait for all tasks so far."""
        if after_all:
            self._end_updates()
            if self.critical_path > self._earliest:
                self._earliest, self._anchor = self.critical_path, self._last
        self._earliest += seconds

    def submitted(self, task: Task, before: list[Task]) -> None:
        depth, previous = self._earliest, self._anchor
        for earlier in before:
            if earlier.depth > depth:
                depth, previous = earlier.depth, earlier.id
        least = self.count(task)
        if self._updates or COMMUTE in task.modes:
            for handle, mode in task.accesses:
                if mode is not COMMUTE and handle in self._updates:
                    depth, previous = max((depth, previous), self._in_series(handle))
            for handle, mode in task.accesses:
                if mode is COMMUTE:
                    self._updates[handle].append((depth, task.id))
        task.depth = depth = depth + least
        self._previous.append(previous)
        self._least.append(least)
        self._names.append(task.name if task.call else None)
        if depth > self.critical_path:
            self.critical_path, self._last = depth, task.id

    def _in_series(self, handle: Handle) -> tuple[float, int]:
        """The earliest end of a datum's updates, and the last of them that run without a pause."""
        end, series = 0.0, list[int]()
        for start, task in sorted(self._updates.pop(handle)):
            if start > end:
                end, series = start, []
            end += self._least[task]
            series.append(task)
        self._series.append(series)
        return end, -1 - len(self._series)

    def _end_updates(self) -> None:
        ends = map(self._in_series, list(self._updates))
        self.critical_path, self._last = max([(self.critical_path, self._last), *ends])

    def ran(self, task: Task, start: float, end: float) -> None:
        if task.call is not None:
            self.ended += 1

    def path(self) -> list[int]:
        """The longest chain. The commuting updates of one datum are a chain too, in some order."""
        self._end_updates()
        chain, last = list[int](), self._last
        while last != -1:
            chain += [last] if last >= 0 else reversed(self._series[-2 - last])
            last = self._previous[chain[-1]]
        return chain

    def kernels_of(self, chain: Sequence[int]) -> dict[str, dict[str, float]]:
        parts: dict[str, dict[str, float]] = defaultdict(lambda: {"tasks": 0, "seconds": 0.0})
        for task in chain:
            if (name := self._names[task]) is not None:
                parts[name]["tasks"] += 1
                parts[name]["seconds"] += self._least[task]
        return dict(sorted(parts.items(), key=lambda part: -part[1]["seconds"]))


def simulate_graph(
    application: Application,
    platform: Platform,
    policy: Policy,
    trace: Trace | None = None,
    progress: Callable[[float], None] = lambda share: None,
) -> GraphSimulation:
    """One run on a twin of the platform. `progress` is told the share that is done."""
    if isinstance(policy, Dm):
        policy = copy.copy(policy)
        policy.probes = False  # no run can correct a graph's times
    with rare_collections():
        run = _GraphRun(application, platform.twin(), policy, progress)
        if trace is not None:
            run.scheduler.observers.append(trace)
        run.submit_all()
        run.wait(run.scheduler.calls)
        run.scheduler.block(lambda: not run.scheduler.unfinished)
        if trace is not None:
            trace.write(run.scheduler, 0.0)
        return run.result()


class _AllAtOnce(Scheduler):
    """Starts nothing before the wait, so that priorities order the first ready tasks too."""

    def _advance(self) -> None:
        if self.waits:
            super()._advance()


class _GraphRun:
    def __init__(
        self,
        application: Application,
        platform: Platform,
        policy: Policy,
        progress: Callable[[float], None],
    ) -> None:
        self._application, self._platform, self._progress = application, platform, progress
        self._costs, self._spent = GraphCosts(platform), TimeSpent()
        self._bounds = _PathBounds(platform)
        self._calls = [self._call(number) for number in range(len(application.graph.kinds))]
        self._executor = SimulatedExecutor(spent=self._spent)
        scheduler = _AllAtOnce if application.submissions is None else Scheduler
        self.scheduler: Scheduler = scheduler(platform, policy, self._executor)
        self.scheduler.observers.append(self._bounds)
        self._executor.open(self.scheduler)

    def _call(self, number: int) -> Call | None:
        if number in self._application.steps:
            return None
        kind = self._application.graph.kinds[number]
        call = self._costs.call(kind, self._application.routines.get(number, kind))
        if call is None:
            classes = dict.fromkeys(worker.device for worker in self._platform.workers)
            raise UntimedError(f"{kind.kernel!r:.60} has no time on {' or '.join(classes)}", number)
        return call

    def _handles(self) -> list[Handle]:
        handles = [Handle((nbytes,), _BYTE) for nbytes in self._application.graph.nbytes.tolist()]
        for handle in handles:
            handle.temporary = False
            if self.scheduler.coherence is not None:
                self.scheduler.coherence.adopt(handle)
        return handles

    def submit_all(self) -> None:
        graph, submissions = self._application.graph, self._application.submissions
        scheduler, platform, calls = self.scheduler, self._platform, self._calls
        handles, names = self._handles(), [kind.kernel for kind in graph.kinds]
        operands = graph.data.split(tuple([handles[each] for each in graph.data.items.tolist()]))
        modes = graph.data.split(tuple([MODES[each] for each in graph.modes.tolist()]))
        pauses: Iterable[tuple[int, float]] = itertools.repeat((0, 0.0))
        if submissions is not None:
            pauses = zip(submissions.awaited.tolist(), submissions.seconds.tolist(), strict=True)
        # Only the tasks that `after` names are kept, so that the others are freed as they end.
        wanted, named = set(graph.after.items.tolist()), dict[int, Task]()
        columns = graph.kind.tolist(), graph.priority.tolist(), operands, modes, graph.after.split()
        for number, (kind, priority, used, how, after, (awaited, seconds)) in enumerate(
            zip(*columns, pauses, strict=False)
        ):
            if awaited or seconds:
                self._pause(awaited, seconds)
            task = Task(
                scheduler, names[kind], tuple(used), tuple(how), calls[kind], NO_ARGS, priority
            )
            if platform.bounded and task.call is not None:
                platform.restrict(task, None)
            scheduler.submit(task, [named[each] for each in after])
            if number in wanted:
                named[number] = task
            if not number % _STRIDE:
                self._report()

    def _pause(self, awaited: int, seconds: float) -> None:
        self._bounds.application(seconds, after_all=awaited >= self.scheduler.calls)
        self.wait(min(awaited, self.scheduler.calls))
        self._executor.pass_time(seconds)

    def wait(self, count: int) -> None:
        """Until workers have run so many tasks."""
        bounds = self._bounds
        while bounds.ended < count:
            goal = min(count, bounds.ended + _STRIDE)
            self.scheduler.block(lambda: bounds.ended >= goal)  # noqa: B023
            if goal < count:
                self._report()

    def _report(self) -> None:
        done = 2 * self.scheduler.submitted - self.scheduler.unfinished
        self._progress(min(done / (2 * len(self._application.graph)), 1.0))

    def result(self) -> GraphSimulation:
        seconds, workers, bounds = self._executor.now(), self._platform.workers, self._bounds
        classes: dict[str, list[float]] = {worker.device: [] for worker in workers}
        for worker in workers:
            classes[worker.device].append(worker.busy_seconds)
        kernels: dict[str, dict[str, int]] = defaultdict(dict)
        for (kernel, device), count in self._costs.counts.items():
            if count.ran:
                kernels[kernel][device] = count.ran
        on_path, area = bounds.kernels_of(bounds.path()), bounds.area()
        own = max(bounds.critical_path - sum(each["seconds"] for each in on_path.values()), 0.0)
        submissions, coherence = self._application.submissions, self.scheduler.coherence
        moved = coherence.bytes_moved if coherence else {}
        guesses = find_guesses(self._platform, self._spent)
        return GraphSimulation(
            seconds=seconds,
            tasks={name: sum(each.get(name, 0) for each in kernels.values()) for name in classes},
            kernels=dict(kernels),
            bytes_moved=sum(moved.values()),
            links={"->".join(ends): nbytes for ends, nbytes in moved.items()},
            idle_seconds={each.name: max(seconds - each.busy_seconds, 0.0) for each in workers},
            low=None,
            high=None,
            lower_bound_seconds=min(max(area, bounds.critical_path), seconds),
            limited_by=_limit(area, bounds.critical_path, own),
            critical_path_seconds=bounds.critical_path,
            area_seconds=area,
            overhead_seconds=0.0 if submissions is None else float(submissions.seconds.sum()),
            guessed=guesses.sentences,
            extrapolated=guesses.share,
            extrapolated_calls=guesses.calls,
            work=dict.fromkeys(classes, 0.0) | self._work(),
            idle={
                name: max(1 - sum(busy) / len(busy) / (seconds or 1.0), 0.0)
                for name, busy in classes.items()
            },
            link_seconds={"->".join(ends): busy for ends, busy in self._spent.links.items()},
            critical_kernels=on_path,
            critical_application_seconds=0.0 if submissions is None else own,
            times_from=self._sources(),
            untimed=self._untimed(classes),
        )

    def _work(self) -> dict[str, float]:
        work: dict[str, float] = defaultdict(float)
        overhead = self._platform.task_overhead or 0.0
        for (call, estimate), seconds in self._spent.calls.items():
            slowest = max([options[0].work for options in call.options.values()])
            work[estimate.profile.device] += slowest * seconds / (estimate.work + overhead)
        return {device: own / sum(work.values()) for device, own in work.items()}

    def _untimed(self, classes: Iterable[str]) -> dict[str, list[str]]:
        timed = {(call.codelet.name, each) for call in self._calls if call for each in call.options}
        kernels = sorted({kernel for kernel, _ in timed})
        lacking = {name: [k for k in kernels if (k, name) not in timed] for name in classes}
        return {name: own for name, own in lacking.items() if own}

    def _sources(self) -> dict[TimeSource, dict[str, list[str]]]:
        found: dict[TimeSource, dict[str, list[str]]] = {}
        ran = {
            (source_of(estimate), estimate.profile.device, estimate.profile.kernel)
            for _, estimate in self._spent.calls
        }
        for source, device, kernel in sorted(ran):
            found.setdefault(source, {}).setdefault(device, []).append(kernel)
        return found


def _limit(area: float, path: float, application_on_path: float) -> LimitedBy:
    if area >= path:
        return "area"
    return "overhead" if application_on_path > path / 2 else "critical path"
