"""Host memory whose cold operand pools are small."""

from perfcal.measure.operands import HostMemory


class SmallCache(HostMemory):
    def cache_bytes(self):
        return 2**20
