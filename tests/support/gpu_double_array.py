"""The GPU double's `cupy.ndarray`. Its arithmetic is queued on the current stream."""

import math
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from support.gpu_double_core import Device, Memory


def empty(gpus, shape, dtype=float, order="C"):
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    memory = Memory(gpus, math.prod(shape) * np.dtype(dtype).itemsize)
    return DeviceArray(memory, np.ndarray(shape, dtype, memory.bytes, order=order))


def upload(gpus, values):
    values = np.array(values, order="A")
    array = empty(gpus, values.shape, values.dtype, "F" if np.isfortran(values) else "C")
    array.queue(lambda target: np.copyto(target, values))
    return array


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, memory, view):
        self._memory, self._view = memory, view
        self.shape, self.strides, self.dtype = view.shape, view.strides, view.dtype
        self.ndim, self.size = view.ndim, view.size
        self.itemsize, self.nbytes = view.itemsize, view.nbytes

    @property
    def data(self):
        offset = self._view.ctypes.data - self._memory.bytes.ctypes.data
        address = self._memory.address + offset if self._memory.bytes.size else 0
        return SimpleNamespace(ptr=address, device_id=self._memory.device_id, mem=self._memory)

    @property
    def device(self):
        return Device(self._memory.gpus, self._memory.device_id)

    @property
    def flags(self):
        flags = self._view.flags  # CuPy has no `writeable` or `aligned`
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def T(self):
        return DeviceArray(self._memory, self._view.T)

    def __len__(self):
        return len(self._view)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use .get().")

    def __getitem__(self, key):
        if isinstance(key, DeviceArray):
            taken = empty(self._memory.gpus, key.shape + self.shape[1:], self.dtype)
            taken.queue(lambda target, source, rows: np.copyto(target, source[rows]), self, key)
            return taken
        key = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(each, int | np.integer | slice | type(...) | None) for each in key):
            raise NotImplementedError("the double has basic indexing, and one array of indices")
        return DeviceArray(self._memory, self._view[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        if isinstance(key, DeviceArray):
            self.queue(np.ndarray.__setitem__, key, value)
            return
        target = self[key]
        np.broadcast_to(np.empty(np.shape(value), bool), target.shape)
        target.queue(lambda view, source: np.copyto(view, source, "unsafe"), value)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        if method != "__call__":
            return NotImplemented
        if out is None:
            return self._computed(ufunc, *inputs)
        with np.errstate(all="ignore"):  # as in CuPy, bad shapes and types are refused at once
            ufunc(*map(_stand_in, inputs), out=_stand_in(out[0]))
        out[0].queue(lambda target, *sources: ufunc(*sources, out=target), *inputs)
        return out[0]

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __bool__(self):
        return bool(self.get())

    def fill(self, value):
        self[...] = value

    def copy(self, order="C"):
        made = empty(self._memory.gpus, self.shape, self.dtype, order)
        made[...] = self
        return made

    def reshape(self, *shape, order="C"):
        whole = self if self._view.flags[order] else self.copy(order)
        return DeviceArray(whole._memory, whole._view.reshape(*shape, order=order))

    def view(self, dtype):
        return DeviceArray(self._memory, self._view.view(dtype))

    def diagonal(self):
        return DeviceArray(self._memory, self._view.diagonal())

    def astype(self, dtype):
        return self._computed(lambda view: view.astype(dtype), self)

    def conj(self):
        return self._computed(np.conj, self)

    def sum(self, axis=None):
        return self._computed(lambda view: view.sum(axis), self)

    def get(self):
        """Waits for the current stream only, as CuPy's does."""
        gpus = self._memory.gpus
        with self.device, gpus.lock:
            gpus.require_settled(gpus.current.stream(), [self._view], [])
            gpus.current.stream().synchronize()
            return self._view.copy()

    def queue(self, function, *inputs):
        """Later, call `function` on this array's contents, which it writes, and the inputs'."""
        gpus = self._memory.gpus
        for each in (self, *inputs):
            if isinstance(each, np.ndarray) and each.ndim:
                raise TypeError("Unsupported type <class 'numpy.ndarray'>")
            if isinstance(each, DeviceArray) and each._memory.device_id != gpus.current.device_id:
                gpus.refuse("an array of another GPU was used in a kernel")
        target = self._view
        sources = [each._view if isinstance(each, DeviceArray) else each for each in inputs]
        reads = [each._view for each in inputs if isinstance(each, DeviceArray)]
        gpus.current.stream().enqueue(
            lambda: function(target, *sources), reads, [target], gpus.duration(0, [*reads, target])
        )

    def _computed(self, function, *inputs):
        with np.errstate(all="ignore"):
            like = np.asarray(function(*map(_stand_in, inputs)))
        result = empty(self._memory.gpus, like.shape, like.dtype)
        result.queue(lambda target, *sources: np.copyto(target, function(*sources)), *inputs)
        return result


def _stand_in(value):
    return np.ones(value.shape, value.dtype) if isinstance(value, DeviceArray) else value
