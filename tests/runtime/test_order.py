"""A codelet that states its layout gets that layout, wherever it is called."""

import ctypes

import numpy as np
import pytest

import perfcal
from perfcal_runtime import RW, SCRATCH, InputError, R, Runtime, TaskError, codelet, codelets
from support.gpu_double import fake_gpus
from support.matrices import LAYOUTS, laid_out, random
from support.programs import BOTH


def memory_of(array):
    """The elements as a C function finds them from the array's address."""
    return np.ctypeslib.as_array((ctypes.c_double * array.size).from_address(array.ctypes.data))


@pytest.mark.parametrize("order", "FC")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_function_that_takes_addresses_is_right_on_tiles_of_any_layout(order, layout):
    @codelet(modes=(R, RW), order=order)
    def add_row_sums(a, b):
        sums = memory_of(a).reshape(a.shape, order=order).sum(axis=1, keepdims=True)
        memory_of(b).reshape(b.shape, order=order)[...] += sums

    a, b = laid_out(random(float, 5, 3), layout), laid_out(np.ones((5, 3)), layout)
    with Runtime(workers={"cpu": 1}) as rt:
        tiles = [rt.partition(rt.register(each), 3).flat for each in (a, b)]
        for pair in zip(*tiles, strict=True):
            rt.submit(add_row_sums, *pair)
    np.testing.assert_allclose(b, np.ones((5, 3)) + a.sum(axis=1, keepdims=True))


@pytest.mark.parametrize("device", BOTH)
def test_every_implementation_gets_the_order(device):
    @codelet(modes=(RW, SCRATCH), order="C")
    def double(x, work):
        x *= 2
        return x.flags.c_contiguous and work.flags.c_contiguous

    @double.implement("cuda")
    def double_on_gpu(x, work):
        x += x
        return x.flags.c_contiguous and work.flags.c_contiguous

    x = np.arange(6.0).reshape(2, 3).T
    with fake_gpus(1), Runtime(workers={device: 1}) as rt:
        assert rt.submit(double, rt.register(x), rt.register(shape=(2, 2))).result()
    assert x.T.tolist() == [[0, 2, 4], [6, 8, 10]]


def test_an_operand_is_copied_only_if_it_must_be_and_only_once():
    both = codelet(modes=(RW, RW), name="both", order="F")(lambda x, y: (x, y))
    fits, other = np.ones((2, 3), order="F"), np.ones((2, 3))
    assert both(fits, other)[0] is fits
    first, second = both(other, other)
    assert first is second and first is not other


def test_the_copy_of_an_input_is_read_only():
    cheat = codelet(modes=(R,), name="cheat", order="F")(lambda x: x.fill(0))
    with Runtime(workers={"cpu": 1}) as rt, pytest.raises(TaskError, match="read-only"):
        rt.submit(cheat, rt.register(np.ones((2, 2)))).result()


def test_calibration_converts_the_inputs_before_the_timed_call():
    @codelet(modes=(RW,), dims=("m", "n"), order="F", inputs=lambda rng, m, n: [rng.random((m, n))])
    def scale(x, m):
        assert x.flags.f_contiguous and len(x) == m
        x *= 0.5

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codelets, "_has_order", lambda *_: True)  # it now converts nothing itself
        model = perfcal.calibrate(
            kernels=[scale], max_size=32, budget=1, out="out", report=False, quiet=True
        )
    assert model.predict("scale", m=16, n=16) > 0


def test_an_unknown_order_is_refused():
    with pytest.raises(InputError, match=r"order must be 'F' .* not 'K'"):
        codelet(modes=(R,), order="K")
