"""Workers and the libraries that they call. `base` says what a kind of device offers."""

from perfcal_runtime.devices.base import Array as Array
from perfcal_runtime.devices.base import Backend as Backend
from perfcal_runtime.devices.base import CallTime as CallTime
from perfcal_runtime.devices.base import DeviceMemory as DeviceMemory
from perfcal_runtime.devices.base import Machine as Machine
from perfcal_runtime.devices.base import WorkerSpec as WorkerSpec
from perfcal_runtime.devices.cpu.threads import blas_threads as blas_threads
from perfcal_runtime.devices.fingerprints import fingerprint as fingerprint
from perfcal_runtime.devices.kinds import KINDS as KINDS
from perfcal_runtime.devices.kinds import current_backend as current_backend
from perfcal_runtime.devices.kinds import open_backend as open_backend
from perfcal_runtime.devices.kinds import open_memory as open_memory
from perfcal_runtime.devices.kinds import start_faults as start_faults
from perfcal_runtime.devices.planning import plan_workers as plan_workers
