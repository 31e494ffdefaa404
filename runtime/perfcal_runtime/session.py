"""The session: one run's platform, executor, scheduler, predictor and data, opened together.

`Runtime` is the public face of a session. `linalg`, the simulator and the workloads need more than
users do, and get it from here through `runtime.session_of`.
"""

from __future__ import annotations

import os
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

from numpy.typing import NDArray

from perfcal_runtime import devices
from perfcal_runtime.codelets import Codelet, can_run
from perfcal_runtime.core import sharing
from perfcal_runtime.core.interfaces import Executor, Policy
from perfcal_runtime.core.overlap import overlaps_itself
from perfcal_runtime.core.platform import Platform
from perfcal_runtime.core.registry import Registry
from perfcal_runtime.core.scheduler import Scheduler
from perfcal_runtime.core.task import Task
from perfcal_runtime.devices.cpu.claims import claim_cores
from perfcal_runtime.devices.cpu.openmp_binding import unbound
from perfcal_runtime.devices.cpu.topology import require_host_memory
from perfcal_runtime.devices.fingerprints import Fingerprint
from perfcal_runtime.errors import InputError, TaskError
from perfcal_runtime.executors.dask.connection import Cluster, connect
from perfcal_runtime.executors.threads import LocalExecutor
from perfcal_runtime.models import Model
from perfcal_runtime.native.library import warn_of_loss, why_unavailable
from perfcal_runtime.perfmodel.discovery import find_model, warn_if_unfit
from perfcal_runtime.perfmodel.history import History, history_path
from perfcal_runtime.perfmodel.predictor import Predictor
from perfcal_runtime.policies import make_policy
from perfcal_runtime.trace import Trace

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What a run has done so far."""

    seconds: float  # since the runtime started
    tasks: dict[str, int]  # that succeeded, by device class
    kernels: dict[str, dict[str, int]]  # the same, by kernel first
    bytes_moved: int
    links: dict[str, int]  # bytes, by `source->target`
    idle_seconds: dict[str, float]  # by worker


class Session:
    """The parts of one run. Algorithms use it alike on threads, on Dask and in simulation."""

    def __init__(
        self,
        platform: Platform,
        executor: Executor,
        history: History,
        policy: Policy,
        trace: Trace | None = None,
        *,
        native: bool = False,
    ) -> None:
        """With `native`, whole graphs go to the native executor, if all workers are local cores."""
        self.platform = platform
        self.workers = platform.workers
        self.devices = list(dict.fromkeys(worker.device for worker in self.workers))
        self.may_be_native = native and len(platform.memories) == 1
        #: The `Capture` of each thread that is inside `Runtime.capture`, by its identity.
        self.captures: dict[int, Any] = {}
        self.executor = executor
        self.trace = trace
        self.closed = False
        self.claims = ExitStack()  # on cores, given up when it stops
        self._ended: float | None = None  # when closing began
        try:
            self.predictor = Predictor(platform, history)
            self.scheduler = Scheduler(platform, policy, executor)
            self.data = Registry(self.scheduler)
            executor.open(self.scheduler)
        except BaseException:
            executor.close()
            raise
        self._began = executor.now()
        if trace is not None:
            self.scheduler.observers.append(trace)
        if not executor.simulated:
            _threaded.add(self)
            sharing.enrol(self.data)

    @property
    def is_open(self) -> bool:
        """Whether closing has not begun."""
        return self._ended is None

    @property
    def is_running(self) -> bool:
        """Whether tasks can still start: neither closing nor an interrupt has stopped it."""
        return self.scheduler.stopped is None

    def is_native(self) -> bool:
        """Whether the native executor runs its graphs. The first call may have to compile it."""
        if self.may_be_native and (reason := why_unavailable()):
            self.may_be_native = False
            warn_of_loss("the native executor is off", reason)
        return self.may_be_native

    def executor_name(self) -> str:
        """What runs its graphs, or would in a real run: `native`, `threads` or `dask`."""
        if any(worker.node for worker in self.workers):
            return "dask"
        return "native" if self.is_native() else "threads"

    def is_capturing(self) -> bool:
        """Whether the calling thread is inside `Runtime.capture`."""
        return bool(self.captures) and threading.get_ident() in self.captures

    def require_not_capturing(self, what: str) -> None:
        if self.is_capturing():
            raise InputError(f"{what} cannot be used inside a capture, where no task runs")

    def has_worker(self, kernel: Codelet) -> bool:
        """Whether any worker can run the kernel."""
        kinds = {each.kind for each in kernel.implementations}
        specs = [worker.spec for worker in self.workers]
        return any(spec.kind in kinds and self.platform.can_run(spec, kernel) for spec in specs)

    def wait_for(self, tasks: Sequence[Task]) -> list[TaskError]:
        """Wait for these tasks alone. Their failures are returned, and count as reported."""
        pending = list(tasks)

        def done() -> bool:
            while pending and pending[-1].finished:
                pending.pop()
            return not pending

        if pending:
            self.scheduler.block(done)
        failures = dict.fromkeys(each for task in tasks if task.failure for each in task.failures())
        return [self.scheduler.report(failure) for failure in failures]

    def compute_on_host(self, compute: Callable[[], T]) -> T | None:
        """Run code that needs real values on the calling thread. A simulation gives None."""
        return None if self.executor.simulated else compute()

    def can_write(self, array: NDArray[Any]) -> bool:
        """Whether tasks may write the array. A simulation writes nothing, so there they may."""
        return self.executor.simulated or (array.flags.writeable and not overlaps_itself(array))

    def is_stand_in(self, array: NDArray[Any]) -> bool:
        """Whether the array only stands for a matrix of its shape, in any layout that suits."""
        return self.executor.simulated and not any(array.strides)

    def require_host_memory(
        self, what: str, nbytes: int, advice: str, *, temporary: bool = False
    ) -> None:
        """Refuse data that this machine would have to hold and cannot.

        A simulation holds nothing, and a cluster's nodes hold the temporaries.
        """
        if self.executor.local or not (temporary or self.executor.simulated):
            require_host_memory(what, nbytes, advice)

    def restart_clock(self) -> None:
        """Before the first task: leave the time spent so far out of the trace and statistics."""
        self._began = self.executor.now()

    def statistics(self) -> Statistics:
        with self.executor.lock:
            now = self.executor.now() if self._ended is None else self._ended
            seconds, coherence = now - self._began, self.scheduler.coherence
            tasks = Counter({worker.device: 0 for worker in self.workers})
            kernels: dict[str, dict[str, int]] = {}
            for (kernel, device), count in self.predictor.task_counts.items():
                if count.ran:
                    tasks[device] += count.ran
                    kernels.setdefault(kernel, {})[device] = count.ran
            moved = coherence.bytes_moved if coherence else {}
            return Statistics(
                seconds=seconds,
                tasks=dict(tasks),
                kernels=kernels,
                bytes_moved=sum(moved.values()),
                links={f"{source}->{target}": n for (source, target), n in moved.items()},
                idle_seconds={w.name: max(seconds - w.busy_seconds, 0.0) for w in self.workers},
            )

    def stop(self) -> None:
        """Start no further task, and save the history and the trace. It may be called again."""
        if self.closed:
            return
        self._ended = self.executor.now()
        self.scheduler.stop(
            InputError("it is closed, so fetch results before its `with` block ends")
        )
        self.closed = True
        sharing.withdraw(self.data)
        self.claims.close()
        try:
            if not self.executor.simulated:
                self.predictor.history.save(self.predictor.profiles.values())
            if self.trace is not None:
                self.trace.write(self.scheduler, self._began)
        finally:
            if running := self.executor.still_running():
                message = f"the runtime has closed, but {' and '.join(running)} did not end"
                warnings.warn(f"{message}, and may still write its arrays", RuntimeWarning, 4)

    def after_fork(self) -> None:
        """In a forked child: refuse all work, and leave the history and the trace to the parent."""
        self.executor.after_fork()
        self.data.peers.clear()
        self.scheduler.stopped = InputError(
            f"its threads belong to process {os.getppid()}, from which this one was forked. "
            "Open a new Runtime in the child"
        )
        self._ended, self.closed = self._ended or self.executor.now(), True


#: The sessions that have threads, which a forked child does not inherit.
_threaded: weakref.WeakSet[Session] = weakref.WeakSet()


def _after_fork() -> None:
    for session in _threaded:
        session.after_fork()


os.register_at_fork(after_in_child=_after_fork)


def local_session(
    model: Model | None,
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
    policy: Policy,
    trace: Trace | None,
    native: bool,
) -> Session:
    """A session on this machine, with its history. With no model, its calibration is looked for."""
    machine = devices.plan_workers(workers, blas=blas, trial=devices.start_faults)
    if machine.has_unusable_gpu:
        warnings.warn(f"{machine.no_gpu_reason}. Using the CPU", RuntimeWarning, stacklevel=3)
    here = devices.fingerprint(machine)
    model = model or find_model(here)
    warn_if_unfit(model, here)
    history = History(history_path(here))
    with ExitStack() as claims, unbound():  # unpinned workers inherit this thread's CPUs
        machine = claim_cores(machine, claims)
        session = threaded_session(machine, model, history, policy, trace, native=native)
        session.claims = claims.pop_all()
        return session


def threaded_session(
    machine: devices.Machine,
    model: Model | None = None,
    history: History | None = None,
    policy: Policy | None = None,
    trace: Trace | None = None,
    *,
    native: bool = False,
) -> Session:
    """A session on these workers. By default it has no model and keeps no history."""
    executor = LocalExecutor(machine)
    try:
        capacities = executor.open_gpus()
    except BaseException:
        executor.close()  # the GPUs before the one that failed
        raise
    platform = Platform(machine.workers, model, capacities=capacities, can_run=can_run)
    return Session(
        platform, executor, history or History(), make_policy(policy), trace, native=native
    )


def cluster_session(
    cluster: Cluster,
    model: Model | None,
    workers: Mapping[str, int] | None,
    blas: Mapping[str, str] | None,
    policy: Policy,
    trace: Trace | None,
) -> Session:
    """A session on Dask. With no model, a calibration of the nodes serves, or of the first one."""
    with ExitStack() as resources:
        client = resources.enter_context(connect(cluster))
        # These need Dask, whose absence `connect` has explained.
        from perfcal_runtime.executors.dask.executor import DaskExecutor
        from perfcal_runtime.executors.dask.nodes import plan_fleet, probe_workers

        probes = probe_workers(client, blas)
        fleet = plan_fleet(probes, workers, model.file.fingerprint if model else None)
        here, alone = fleet.fingerprint, probes[fleet.nodes[0].address].fingerprint
        model = model or find_model(here) or find_model(alone)
        both = Fingerprint(hardware=here.hardware | alone.hardware, libraries=here.libraries)
        warn_if_unfit(model, both)
        platform = Platform(fleet.workers, model, capacities={}, can_run=fleet.can_run)
        history = History(history_path(here))
        executor = DaskExecutor(client, fleet, resources.pop_all())
        return Session(platform, executor, history, policy, trace)
