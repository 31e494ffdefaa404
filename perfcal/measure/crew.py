"""One thread for each worker, of which one at a time runs Python.

A timed call must take the GIL back before it can read the clock, so two measuring threads would
time each other. Instead, the workers whose turn it is not run *ballast*: long calls that hold no
GIL and load the machine as a real run does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from perfcal_runtime.devices import open_backend
from perfcal_runtime.devices.base import Backend, WorkerSpec

T = TypeVar("T")


class Hand:
    """A worker's thread, with its backend open."""

    backend: Backend

    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        self.ballast: Callable[[], object] | None = None
        self._thread = ThreadPoolExecutor(1, f"perfcal-{spec.name}")
        self._stack = ExitStack()
        self._loaded = False
        self._load: Future[None] | None = None

    def open(self) -> None:
        self.backend = self.run(lambda: self._stack.enter_context(open_backend(self.spec)))

    def close(self) -> None:
        self._loaded = False
        closed = self._thread.submit(self._stack.close)
        self._thread.shutdown()
        closed.result()

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Stop the ballast, and begin `work` on this thread."""
        self.unload()
        return self._thread.submit(work)

    def run(self, work: Callable[[], T]) -> T:
        return self.start(work).result()

    def load(self) -> None:
        """Run ballast until there is other work."""
        if self.ballast is not None and self._load is None:
            self._loaded = True
            self._load = self._thread.submit(self._carry, self.ballast)

    def unload(self) -> None:
        self._loaded = False
        load, self._load = self._load, None
        if load is not None:
            load.result()

    def _carry(self, ballast: Callable[[], object]) -> None:
        while self._loaded:
            ballast()


@contextmanager
def open_crew(workers: Sequence[WorkerSpec]) -> Iterator[dict[str, Hand]]:
    """The threads by worker name. All have ended when the block is left."""
    with ExitStack() as stack:
        hands = {}
        for spec in workers:
            hands[spec.name] = hand = Hand(spec)
            stack.callback(hand.close)
            hand.open()
        yield hands
