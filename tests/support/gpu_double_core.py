"""The pretend hardware beneath the GPU double: memories, streams and events.

Work that is queued on a stream does not run until something waits for it, so code that forgets to
wait sees stale data every time. Beyond that, `Misuse` is raised for what real CUDA would answer
with a crash or a race.

A device address is `DEVICE + block number * BLOCK_SPAN + offset`, which is no host address.
"""

import ctypes
import itertools
import threading
import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np

DEVICE = 1 << 62
BLOCK_SPAN = 1 << 36


class Misuse(AssertionError):
    """The code under test broke a rule of CUDA."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """Owns a block. Queued work does not hold it, so dropping it too early is noticed."""

    def __init__(self, gpus, size):
        self.gpus, self.number = gpus, None
        self.device_id, self.stream = gpus.current.device_id, gpus.current.stream()
        with gpus.lock:
            if gpus.allocated(self.device_id) + size > gpus.memory_bytes:
                raise OutOfMemoryError(f"out of memory allocating {size} bytes")
            self.number = next(gpus.numbers)
            self.bytes = np.full(size, 0xFF, np.uint8)  # NaN in every floating-point type
            gpus.blocks[self.number] = (self.device_id, self.bytes)
            gpus.peak_bytes = max(gpus.peak_bytes, gpus.allocated(self.device_id))
        self.address = DEVICE + self.number * BLOCK_SPAN

    def __del__(self):
        if self.number is None:
            return
        del self.gpus.blocks[self.number]
        for stream in list(self.gpus.busy):
            queued = [] if stream is self.stream else list(stream.queue)
            if any(np.may_share_memory(self.bytes, v) for w in queued for v in w.reads + w.writes):
                self.gpus.faults.append("a buffer was dropped while a stream still had to use it")


@dataclass
class Work:
    run: object
    reads: list
    writes: list
    queued_at: float
    seconds: float | None = None


class Current(threading.local):
    """A thread's current GPU, and its current stream on each."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.device_id = 0
        self.streams = [[stream] for stream in gpus.null_streams]

    def stream(self):
        return self.streams[self.device_id][-1]


class Gpus:
    """The state of all pretend GPUs. Tests read `allocated()`, `pinned()`, `calls`, `faults`."""

    def __init__(self, names, memory_bytes):
        self.names, self.memory_bytes = names, memory_bytes
        self.lock = threading.RLock()
        self.numbers = itertools.count(1)
        self.blocks = {}
        self.pins = {}
        self.peers = set()
        self.busy = set()
        self.faults = []
        self.calls = Counter()  # by the name of the cuBLAS, cuSOLVER or copy function
        self.peak_bytes = 0
        self.kernel_seconds = None  # what events report for each kernel; None is the time it took
        self.null_streams = [Stream(self, device_id) for device_id in range(len(names))]
        self.current = Current(self)

    def allocated(self, device_id=None):
        """Bytes in use on one GPU or on all."""
        blocks = self.blocks.copy().values()
        return sum(block.nbytes for where, block in blocks if device_id in (None, where))

    def pinned(self):
        """Bytes of host memory that are pinned in place."""
        return sum(self.pins.values())

    def refuse(self, message):
        """Raise, and remember it in case the code under test swallows the error."""
        self.faults.append(message)
        raise Misuse(message)

    def matrix(self, address, rows, columns, ld, dtype):
        """The column-major matrix that a library would find on the current GPU."""
        if ld < max(rows, 1) or min(rows, columns) < 0:
            self.refuse(f"illegal sizes: {rows} x {columns} with ld {ld}")
        if not rows * columns:
            return np.empty((rows, columns), dtype)
        size = np.dtype(dtype).itemsize
        return self.view(address, (rows, columns), (size, ld * size), dtype, self.current.device_id)

    def view(self, address, shape, strides, dtype, device_id=None):
        if type(address) is not int or address < DEVICE:
            self.refuse(f"a host pointer was given where a device pointer is needed: {address!r}")
        number, offset = divmod(address - DEVICE, BLOCK_SPAN)
        if number not in self.blocks:
            self.refuse("a freed buffer was used")
        where, block = self.blocks[number]
        if device_id not in (None, where):
            self.refuse(f"memory of GPU {where} was used on GPU {device_id}")
        try:
            return np.ndarray(shape, dtype, block, offset, strides)
        except (ValueError, TypeError):
            self.refuse("an access goes past the end of its buffer")

    def scalar(self, address, dtype):
        if type(address) is not int or not 1 << 16 <= address < DEVICE:
            self.refuse(f"alpha and beta must be host addresses, not {address!r}")
        return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0]

    def require_settled(self, stream, reads, writes):
        for other in self.busy - {stream}:
            for work in other.queue:
                if _overlap(work.writes, reads + writes) or _overlap(work.reads, writes):
                    self.refuse("memory was used before synchronisation with another stream")


def _overlap(some, others):
    return any(np.shares_memory(one, other) for one in some for other in others)


class Stream:
    def __init__(self, gpus, device_id):
        self.gpus, self.device_id = gpus, device_id
        self.ptr = id(self)
        self.queue = deque()
        self.clock = 0.0

    def __enter__(self):
        self._require_current()
        self.gpus.current.streams[self.device_id].append(self)
        return self

    def __exit__(self, *_):
        self.gpus.current.streams[self.device_id].pop()

    def enqueue(self, run, reads=(), writes=(), seconds=None):
        self._require_current()
        with self.gpus.lock:
            self.gpus.require_settled(self, list(reads), list(writes))
            self.queue.append(Work(run, list(reads), list(writes), time.perf_counter(), seconds))
            self.gpus.busy.add(self)

    def record(self, event):
        event.stream, event.time = self, None
        self.enqueue(lambda: setattr(event, "time", self.clock), seconds=0.0)
        return event

    def synchronize(self, until=lambda: False):
        time.sleep(0)  # real waits let other threads run
        with self.gpus.lock, np.errstate(all="ignore"):
            while self.queue and not until():
                work = self.queue.popleft()
                self.clock = max(self.clock, work.queued_at)
                start = time.perf_counter()
                work.run()
                self.clock += time.perf_counter() - start if work.seconds is None else work.seconds
            if not self.queue:
                self.gpus.busy.discard(self)

    def _require_current(self):
        if self.gpus.current.device_id != self.device_id:
            self.gpus.refuse(f"a stream of GPU {self.device_id} was used with another GPU current")


class Event:
    def __init__(self, block=False):
        self.stream = self.time = None

    def synchronize(self):
        self.stream.synchronize(until=lambda: self.time is not None)


class Device:
    def __init__(self, gpus, device_id):
        self.gpus, self.id = gpus, device_id

    def __enter__(self):
        if not 0 <= self.id < len(self.gpus.names):
            raise CUDARuntimeError(101)
        self.before, self.gpus.current.device_id = self.gpus.current.device_id, self.id
        return self

    def __exit__(self, *_):
        self.gpus.current.device_id = self.before
