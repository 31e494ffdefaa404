"""The pretend hardware beneath the GPU double: memories, streams and events.

Work that is queued on a stream does not run until something waits for it, so code that forgets to
wait sees stale data every time. Beyond that, `Misuse` is raised for what real CUDA would answer
with a crash or a race.

A device address is `DEVICE + block number * BLOCK_SPAN + offset`, which is no host address.
"""

import ctypes
import fcntl
import itertools
import os
import threading
import time
from collections import Counter, deque
from contextlib import suppress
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


@dataclass
class Timing:
    """A virtual clock for host and GPU. Tests may change these figures at any time."""

    api_seconds: float = 5e-6  # the host's time in each call that queues work
    launch_floor: float = 3e-6  # no kernel is quicker
    flop_rate: float = 5e13
    byte_rate: float = 2e12  # of copies, and of kernels that count no flops
    load_seconds: float = 0.0  # if not 0, a routine's first call waits for the GPU and then loads
    queue_depth: int = 1024  # a launch waits while its stream holds this many
    now: float = 1.0  # on the host

    def seconds(self, flops, nbytes):
        return max(self.launch_floor, flops / self.flop_rate if flops else nbytes / self.byte_rate)


class Memory:
    """Owns a block. Queued work does not hold it, so dropping it too early is noticed."""

    def __init__(self, gpus, size):
        self.gpus, self.number = gpus, None
        self.device_id, self.stream = gpus.open_context(), gpus.current.stream()
        self.size = size = -(-size // gpus.allocation_unit) * gpus.allocation_unit
        with gpus.lock:
            if size > gpus.free_bytes(self.device_id):
                gpus.failed_allocations += 1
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
                self.gpus.note("a buffer was dropped while a stream still had to use it")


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

    #: What a new interpreter takes over. The rest belongs to one process.
    SETTINGS = (
        *("can_pin", "allocation_unit", "workspace", "taken", "unavailable", "exclusive"),
        *("kernel_seconds", "synchronising", "no_handle", "compile_error"),
    )

    def __init__(self, names, memory_bytes, cache_bytes, timing, folder):
        self.folder = folder  # shared by all processes, for their faults and their locks on GPUs
        self.pid = os.getpid()
        self.exclusive = False  # the exclusive-process compute mode, of all GPUs
        self._locks = {}  # an open, locked file for each context in that mode
        self.names, self.memory_bytes, self.cache_bytes = names, memory_bytes, cache_bytes
        self.timing = timing  # None is the real clock
        self.lock = threading.RLock()
        self.numbers = itertools.count(1)
        self.blocks = {}
        self.pins = {}  # the sizes of host ranges that are pinned in place, by address
        self.pinned_buffers = {}  # likewise, of those that were allocated pinned
        self.can_pin = True
        self.allocation_unit = 1  # CuPy's pool has 512, too coarse for most tests' tiny memories
        self.failed_allocations = 0
        self.workspace = 2  # elements that cuSOLVER asks for
        self.taken = Counter()  # bytes that other processes hold, by GPU
        self.unavailable = {}  # the status with which opening a context fails, by GPU
        self.no_handle = {}  # the status with which making a cuBLAS handle fails, by GPU
        self.compile_error = None  # what compiling a kernel raises
        self.contexts = set()  # the GPUs on which this process has one
        self.peers = set()
        self.busy = set()
        self.calls = Counter()  # by the name of the cuBLAS, cuSOLVER or copy function
        self.peak_bytes = 0
        self.kernel_seconds = (
            None  # what events report for each kernel; None leaves it to the clock
        )
        self.synchronising = set()  # the routines that wait for the GPU, such as `dpotrf`
        self.timeouts = 0  # of the blocking kernel
        self.null_streams = [Stream(self, device_id) for device_id in range(len(names))]
        self.current = Current(self)

    @property
    def faults(self):
        """The rules of CUDA that any process has broken."""
        return [
            line for path in self.folder.glob("faults") for line in path.read_text().splitlines()
        ]

    def note(self, fault):
        with suppress(FileNotFoundError), (self.folder / "faults").open("a") as file:
            print(fault, file=file)

    def require_unforked(self):
        if os.getpid() != self.pid:
            self.refuse("CUDA was used in a forked process")

    def open_context(self, device_id=None):
        """What every call that needs a context does first, by default on the current GPU."""
        device_id = self.current.device_id if device_id is None else device_id
        self.require_unforked()
        with self.lock:
            if device_id in self.unavailable:
                raise CUDARuntimeError(self.unavailable[device_id])
            if self.exclusive and device_id not in self.contexts:
                file = os.open(self.folder / f"gpu{device_id}", os.O_CREAT | os.O_RDWR)
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(file)
                    self.note(f"two processes wanted a context on the exclusive GPU {device_id}")
                    raise CUDARuntimeError(46) from None
                self._locks[device_id] = file
            self.contexts.add(device_id)
        return device_id

    def close_context(self, device_id):
        self.contexts.remove(device_id)
        if device_id in self._locks:
            os.close(self._locks.pop(device_id))

    def now(self):
        return self.timing.now if self.timing else time.perf_counter()

    def duration(self, flops, arrays):
        """Seconds of a kernel. None is the time that its arithmetic takes here."""
        if self.kernel_seconds is None and self.timing:
            return self.timing.seconds(flops, sum(array.nbytes for array in arrays))
        return self.kernel_seconds

    def synchronize(self):
        """Wait for every stream of the current GPU."""
        for stream in list(self.busy):
            if stream.device_id == self.current.device_id:
                stream.synchronize()

    def allocated(self, device_id=None):
        """Bytes in use on one GPU or on all."""
        blocks = self.blocks.copy().values()
        return sum(block.nbytes for where, block in blocks if device_id in (None, where))

    def free_bytes(self, device_id):
        return self.memory_bytes - self.taken[device_id] - self.allocated(device_id)

    def select(self, device_id):
        """cudaSetDevice, which since CUDA 12 opens a context."""
        if not 0 <= device_id < len(self.names):
            raise CUDARuntimeError(101)
        self.current.device_id = self.open_context(device_id)

    def pinned(self):
        """Bytes of host memory that are pinned in place."""
        return sum(self.pins.values())

    def refuse(self, message):
        """Raise, and remember it in case the code under test swallows the error."""
        self.note(message)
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
        self.gpus.open_context()
        with self.gpus.lock:
            if timing := self.gpus.timing:
                timing.now += timing.api_seconds
                if len(self.queue) >= timing.queue_depth:
                    self.synchronize(until=lambda: len(self.queue) < timing.queue_depth)
            self.gpus.require_settled(self, list(reads), list(writes))
            self.queue.append(Work(run, list(reads), list(writes), self.gpus.now(), seconds))
            self.gpus.busy.add(self)

    def record(self, event):
        event.stream, event.time = self, None
        self.enqueue(lambda: setattr(event, "time", self.clock), seconds=0.0)
        return event

    def block(self, flags_address, timeout_nanoseconds):
        """The blocking kernel. A host that waits for the stream cannot release it any more."""
        flags = (ctypes.c_int32 * 2).from_address(int(flags_address))

        def spin():
            deadline = self.clock + int(timeout_nanoseconds) / 1e9
            if flags[0] and self.gpus.now() <= deadline:
                self.clock = max(self.clock, self.gpus.now())
            else:
                self.clock, flags[1] = deadline, 1
                self.gpus.timeouts += 1

        self.enqueue(spin, seconds=0.0)

    def synchronize(self, until=lambda: False):
        time.sleep(0)  # real waits let other threads run
        with self.gpus.lock, np.errstate(all="ignore"):
            while self.queue and not until():
                work = self.queue.popleft()
                self.clock = max(self.clock, work.queued_at)
                start = time.perf_counter()
                work.run()
                self.clock += time.perf_counter() - start if work.seconds is None else work.seconds
            if timing := self.gpus.timing:
                timing.now = max(timing.now, self.clock)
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
        self.before = self.gpus.current.device_id
        self.gpus.select(self.id)
        return self

    def __exit__(self, *_):
        self.gpus.select(self.before)
