"""Time dense kernels, fit cost models, and write model files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perfcal.calibration.commands import calibrate, validate
    from perfcal.calibration.devices import list_devices
    from perfcal.calibration.tables import fit_tables
    from perfcal.comparison.comparing import compare
    from perfcal.formats.export import export_model
    from perfcal.formats.importing import import_model
    from perfcal.prediction.calls import predict
    from perfcal.record.recording import record_calls
    from perfcal.report.plotting import plot
    from perfcal.report.writing import write_report
    from perfcal.speedup import speed_up
    from perfcal.workloads.execution import run, simulate
    from perfcal.workloads.tune import tune

__all__ = [
    "calibrate",
    "compare",
    "export_model",
    "fit_tables",
    "import_model",
    "list_devices",
    "plot",
    "predict",
    "record_calls",
    "run",
    "simulate",
    "speed_up",
    "tune",
    "validate",
    "write_report",
]

# Loaded on first use, so that `perfcal --help` does not wait for NumPy and pandas.
_HOMES = {
    "calibrate": "calibration.commands",
    "compare": "comparison.comparing",
    "export_model": "formats.export",
    "fit_tables": "calibration.tables",
    "import_model": "formats.importing",
    "list_devices": "calibration.devices",
    "plot": "report.plotting",
    "predict": "prediction.calls",
    "record_calls": "record.recording",
    "run": "workloads.execution",
    "simulate": "workloads.execution",
    "speed_up": "speedup",
    "tune": "workloads.tune",
    "validate": "calibration.commands",
    "write_report": "report.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'perfcal' has no attribute {name!r}")
    return getattr(import_module(f"perfcal.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
