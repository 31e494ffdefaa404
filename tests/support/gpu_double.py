"""A strict stand-in for CuPy and the driver, beneath perfcal's adapter.

    with fake_gpus(2, memory_bytes=1 << 20) as gpus:
        machine = plan_workers({"cuda": 2})
        ...
        assert gpus.allocated() == 0 and gpus.pinned() == 0

Inside the block, `import cupy` gives the double too. Leaving it fails if a rule of CUDA was broken.
With `timing=Timing(...)`, events and the backend read a virtual clock, so timings are exact.

Like CUDA, the double does not work in a forked process. The new interpreters of a calibration get
a double of their own with the same settings. With `gpus.exclusive = True`, only one of all these
processes can have a context on a GPU at a time.
"""

import ctypes
import pickle
import sys
import tempfile
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from perfcal.measure import processes
from perfcal_runtime.devices.cuda import backend, cupy_adapter
from perfcal_runtime.devices.kinds import KINDS
from support import gpu_double_array as arrays
from support.gpu_double_core import (
    DEVICE,
    CUDARuntimeError,
    Device,
    Event,
    Gpus,
    OutOfMemoryError,
    Stream,
)
from support.gpu_double_libraries import Libraries

#: Bus width and multiprocessors, by a word of the GPU's name.
MODELS = {"T4": (256, 40), "V100": (4096, 80), "A100": (5120, 108), "H100": (5120, 132)}


class Runtime:
    """`cupy.cuda.runtime`"""

    CUDARuntimeError = CUDARuntimeError
    memcpyDefault = 4

    def __init__(self, gpus):
        self._gpus = gpus
        self._streams = weakref.WeakValueDictionary({s.ptr: s for s in gpus.null_streams})

    def _new_stream(self, non_blocking=False):
        stream = Stream(self._gpus, self._gpus.open_context())
        self._streams[stream.ptr] = stream
        return stream

    def getDeviceCount(self):
        self._gpus.require_unforked()
        if not self._gpus.names:
            raise CUDARuntimeError(100)
        return len(self._gpus.names)

    def getDeviceProperties(self, device):
        name = self._gpus.names[device]
        bus, count = next((facts for word, facts in MODELS.items() if word in name), (384, 60))
        return {
            "name": name.encode(),
            "memoryBusWidth": bus,
            "multiProcessorCount": count,
            "l2CacheSize": self._gpus.cache_bytes,
            "pciDomainID": 0,
            "pciBusID": 0x3B + device,
            "pciDeviceID": 0,
        }

    def memGetInfo(self):
        gpus = self._gpus
        return gpus.free_bytes(gpus.open_context()), gpus.memory_bytes

    def driverGetVersion(self):
        return 13000

    def getDevice(self):
        return self._gpus.current.device_id

    def setDevice(self, device):
        self._gpus.select(device)

    def pointerGetAttributes(self, ptr):
        self._gpus.open_context()
        ranges = self._gpus.pins | self._gpus.pinned_buffers
        return SimpleNamespace(type=int(any(low <= ptr < low + n for low, n in ranges.items())))

    def deviceCanAccessPeer(self, device, peerDevice):
        return int(device != peerDevice)

    def deviceEnablePeerAccess(self, peerDevice):
        pair = self._gpus.current.device_id, peerDevice
        if pair in self._gpus.peers:
            raise CUDARuntimeError(704)
        self._gpus.peers.add(pair)

    def hostRegister(self, ptr, size, flags):
        self._gpus.open_context()
        if not self._gpus.can_pin:
            raise CUDARuntimeError(2)
        self._gpus.calls["hostRegister"] += 1
        with self._gpus.lock:
            if any(low < ptr + size and ptr < low + n for low, n in self._gpus.pins.items()):
                raise CUDARuntimeError(712)
            self._gpus.pins[ptr] = size

    def hostUnregister(self, ptr):
        with self._gpus.lock:
            if self._gpus.pins.pop(ptr, None) is None:
                raise CUDARuntimeError(713)

    def memsetAsync(self, ptr, value, size, stream):
        target = self._gpus.view(ptr, (size,), (1,), np.uint8)
        self._streams[stream].enqueue(lambda: target.fill(value), [], [target])

    def memcpyAsync(self, dst, src, size, kind, stream):
        self.memcpy2DAsync(dst, size, src, size, size, 1, kind, stream)

    def memcpy2DAsync(self, dst, dpitch, src, spitch, width, height, kind, stream):
        if width > min(dpitch, spitch):
            raise CUDARuntimeError(12)
        target = self._bytes(dst, dpitch, width, height)
        source = self._bytes(src, spitch, width, height)
        self._gpus.calls["memcpy"] += 1
        seconds = self._gpus.timing and self._gpus.timing.seconds(0, width * height)
        self._streams[stream].enqueue(
            lambda: np.copyto(target, source), [source], [target], seconds
        )

    def _bytes(self, address, pitch, width, height):
        if address >= DEVICE:
            return self._gpus.view(address, (height, width), (pitch, 1), np.uint8)
        size = pitch * (height - 1) + width
        if not self.pointerGetAttributes(address).type:
            self._gpus.calls["pageable memcpy"] += 1
        if any(
            low <= address < low + n < address + size for low, n in self._gpus.pins.copy().items()
        ):
            raise CUDARuntimeError(1)  # it starts in pinned memory and runs past its end
        host = (ctypes.c_char * size).from_address(address)
        return np.ndarray((height, width), np.uint8, host, 0, (pitch, 1))


class Driver:
    """libcuda, as ctypes calls it. Each function returns its status."""

    def __init__(self, gpus):
        self._gpus, self._pushed, self._retained = gpus, [], set()

    def cuGetErrorString(self, status, text):
        texts = {2: b"out of memory", 46: b"CUDA-capable device(s) is/are busy or unavailable"}
        text[0] = texts.get(status.value)

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDevicePrimaryCtxGetState(self, device, flags, active):
        active[0] = device.value in self._gpus.contexts

    def cuDeviceGetAttribute(self, value, attribute, device):
        assert attribute.value == 20  # the compute mode
        value[0] = 3 if self._gpus.exclusive else 0

    def cuDevicePrimaryCtxRetain(self, context, device):
        is_new = device.value not in self._gpus.contexts
        try:
            self._gpus.open_context(device.value)
        except CUDARuntimeError as error:
            return error.status
        if is_new:
            self._retained.add(device.value)
        context[0] = device.value + 1
        return 0

    def cuDevicePrimaryCtxRelease_v2(self, device):
        if device.value in self._retained:
            self._retained.remove(device.value)
            self._gpus.close_context(device.value)

    def cuCtxPushCurrent_v2(self, context):
        self._pushed.append(context.value - 1)

    def cuCtxPopCurrent_v2(self, context):
        context[0] = self._pushed.pop() + 1

    def cuMemGetInfo_v2(self, free, total):
        free[0], total[0] = self._gpus.free_bytes(self._pushed[-1]), self._gpus.memory_bytes


def _empty_pinned(gpus, shape, dtype):
    gpus.open_context()
    array = np.empty(shape, dtype)
    if not gpus.can_pin and array.nbytes > 512:  # the pool still has small blocks
        raise CUDARuntimeError(2)
    array.reshape(-1).view(np.uint8)[:512] = 0xFF
    gpus.pinned_buffers[array.ctypes.data] = array.nbytes
    weakref.finalize(array, gpus.pinned_buffers.pop, array.ctypes.data)
    return array


class CompileException(Exception):
    """NVRTC's log."""


class RawKernel:
    """The double knows one kernel in CUDA C: the one that blocks a stream."""

    def __init__(self, gpus, code, name):
        assert name == "block_stream" and f"void {name}(" in code
        self._gpus = gpus

    def compile(self):
        if self._gpus.compile_error:
            raise self._gpus.compile_error
        self._gpus.synchronize()

    def __call__(self, grid, block, args):
        if not all(isinstance(each, np.uint64) for each in args):
            self._gpus.refuse(f"block_stream takes two 64-bit values, not {args}")
        self._gpus.current.stream().block(*args)


def _elapsed_ms(gpus, start, end):
    if start.time is None or end.time is None:
        gpus.refuse("an event's time was read before synchronisation")
    return (end.time - start.time) * 1e3


def build_modules(gpus):
    """The modules that stand in for CuPy's, and the symbols that ctypes finds in cuBLAS."""
    runtime, libraries = Runtime(gpus), Libraries(gpus)
    pool = SimpleNamespace(
        free_bytes=lambda: 0,
        used_bytes=lambda: gpus.allocated(gpus.current.device_id),
        get_limit=lambda: 0,
        free_all_blocks=lambda: None,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        Device=partial(Device, gpus),
        Stream=runtime._new_stream,
        Event=Event,
        get_current_stream=lambda: gpus.current.stream(),
        get_elapsed_time=partial(_elapsed_ms, gpus),
        compiler=SimpleNamespace(CompileException=CompileException),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        device=SimpleNamespace(
            get_cublas_handle=partial(libraries.handle, "cublas"),
            get_cusolver_handle=partial(libraries.handle, "cusolver"),
        ),
    )
    cupy = SimpleNamespace(
        cuda=cuda,
        RawKernel=partial(RawKernel, gpus),
        ndarray=arrays.DeviceArray,
        empty=partial(arrays.empty, gpus),
        asarray=partial(arrays.upload, gpus),
        asnumpy=arrays.DeviceArray.get,
        get_default_memory_pool=lambda: pool,
    )
    libs = SimpleNamespace(
        cublas=libraries.cublas(runtime._streams.__getitem__),
        cusolver=libraries.cusolver(),
        nvrtc=SimpleNamespace(getVersion=lambda: (12, 9)),
    )
    cupyx = SimpleNamespace(empty_pinned=partial(_empty_pinned, gpus))
    return {"cupy": cupy, "cupyx": cupyx, "cupy_backends.cuda.libs": libs}, libraries.symbols()


def _install(patch, gpus, reference_size):
    modules, symbols = build_modules(gpus)
    for name, module in modules.items():
        patch.setitem(sys.modules, name, module)
    libraries = {"libcuda.so.1": Driver(gpus), "libcublas.so.12": symbols}
    patch.setattr(cupy_adapter, "CDLL", libraries.get)
    patch.setattr(backend, "perf_counter", gpus.now)
    patch.setitem(KINDS, "cuda", replace(KINDS["cuda"], reference_size=reference_size))


def _pass_to_new_interpreters(patch, gpus, reference_size):
    """Have each one call `install_from` before its own program."""
    spawn, program = processes._spawn, processes._PROGRAM

    def spawn_with_double(*arguments):
        hardware = gpus.names, gpus.memory_bytes, gpus.cache_bytes, gpus.timing, gpus.folder
        settings = {name: getattr(gpus, name) for name in Gpus.SETTINGS}
        gpus.calls["new interpreter"] += 1
        path = gpus.folder / f"settings{gpus.calls['new interpreter']}"
        path.write_bytes(pickle.dumps((hardware, settings, reference_size)))
        first = f"from support.gpu_double import install_from; install_from({str(path)!r})"
        patch.setattr(processes, "_PROGRAM", f"{first}; {program}")
        return spawn(*arguments)

    patch.setattr(processes, "_spawn", spawn_with_double)


def install_from(path):
    hardware, settings, reference_size = pickle.loads(Path(path).read_bytes())
    gpus = Gpus(*hardware)
    vars(gpus).update(settings)
    _install(pytest.MonkeyPatch(), gpus, reference_size)


@contextmanager
def fake_gpus(
    count=1,
    memory_bytes=1 << 30,
    names=None,
    *,
    cache_bytes=1 << 18,
    timing=None,
    reference_size=384,
):
    """Give this process `count` GPUs, or one for each of `names`. Yields their `Gpus`.

    The reference gemm is made smaller, since its arithmetic is really done.
    """
    names = list(names or ["Double GPU"] * count)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        gpus = Gpus(names, memory_bytes, cache_bytes, timing, Path(folder))
        _install(patch, gpus, reference_size)
        _pass_to_new_interpreters(patch, gpus, reference_size)
        yield gpus
        assert not gpus.faults, gpus.faults


@contextmanager
def some_gpu(which):
    """The `double`, which gives its `Gpus`, or the `real` hardware, which gives None or skips."""
    if which == "double":
        with fake_gpus() as gpus:
            yield gpus
        return
    try:
        cupy_adapter.Cuda()
    except cupy_adapter.NoGpuError as reason:
        pytest.skip(f"needs a GPU: {reason}")
    yield None


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs a test twice, so that `plan_workers({"cuda": 1})` finds the double, then a real GPU."""
    with some_gpu(request.param) as gpus:
        yield gpus
