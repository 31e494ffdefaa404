"""The `DeviceKind` of CPU cores."""

from perfcal_runtime.devices.base import DeviceKind
from perfcal_runtime.devices.cpu.backend import open_cpu
from perfcal_runtime.devices.cpu.library import load_library

CPU = DeviceKind(
    name="cpu",
    open_backend=open_cpu,
    describe_libraries=lambda spec: load_library(spec.blas).describe(),
    survives_fork=True,
    seconds_per_flop=3e-11,
    seconds_per_byte=3e-10,
    copy_bandwidth=3e9,
    dispatch_seconds=4e-6,
    queue_seconds=0.15,  # only a core of a cluster's node has a link, whose latency is Dask's
    sparse_tile=256,
    max_size=1024,
    max_operand_bytes=2**25,
    reference_size=96,
    warm_up_seconds=0.05,
)
