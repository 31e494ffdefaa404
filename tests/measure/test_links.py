"""Links, on GPUs whose copies take made-up times."""

from contextlib import contextmanager

import numpy as np
import pytest

from perfcal.measure.links import measure_links
from perfcal.measure.operands import HostMemory


class OnGpu(np.ndarray):
    pass


class TimedGpu(HostMemory):
    """Copies take 10 us, and run at 20 GB/s from pinned memory, 5 from pageable, 100 on GPUs."""

    now, is_pinned = 0.0, False

    def allocate(self, shape, dtype, order):
        return np.empty(shape, dtype).view(OnGpu)

    def copy(self, target, source):
        on_gpus = type(target) is type(source)
        rate = 100e9 if on_gpus else 20e9 if self.is_pinned else 5e9
        TimedGpu.now += 10e-6 + source.nbytes / rate

    @contextmanager
    def pinned(self, array):
        self.is_pinned = True
        yield
        self.is_pinned = False


def test_links_are_measured_for_each_ordered_pair():
    gpus = {"cuda0": TimedGpu(), "cuda1": TimedGpu()}
    links = measure_links(gpus, seconds=1, clock=lambda: TimedGpu.now)
    rates = {(each.source, each.target, each.pinned): round(each.bandwidth / 1e9) for each in links}
    assert rates == {
        **{
            (*pair, pinned): 20 if pinned else 5
            for one_gpu in gpus
            for pair in (("host", one_gpu), (one_gpu, "host"))
            for pinned in (True, False)
        },
        ("cuda0", "cuda1", True): 100,
        ("cuda1", "cuda0", True): 100,
    }
    assert [each.latency for each in links] == pytest.approx([10e-6] * 10)
    assert all(len(each.points) >= 4 for each in links)


def test_the_links_of_eight_gpus_keep_to_a_short_time():
    start, gpus = TimedGpu.now, {f"cuda{i}": TimedGpu() for i in range(8)}
    assert len(measure_links(gpus, seconds=0.4, clock=lambda: TimedGpu.now)) == 88
    assert TimedGpu.now - start < 0.46
