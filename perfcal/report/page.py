"""`write_report`, for calibrations and for runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from perfcal.formats.folder import require_writable
from perfcal.report.effort import estimated_seconds
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model

__all__ = ["estimated_seconds", "write_report"]


def write_report(
    source: str | os.PathLike[str] | Model,
    /,
    *,
    out: str | os.PathLike[str],
    figures: Sequence[str] = (),
    simulated: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Path:
    """Write `out/index.html`, one page that opens offline, and return its path.

    source: a calibration (its folder, a model file or a loaded model), or the trace of a run.
    figures: also write each figure to `out/figures` in these formats (png, svg, pdf).
    simulated: the trace of the run's simulation, to show beside it.
    progress: for a calibration, is called after each figure with the number drawn and in all.
    """
    # Imported here, so that planning a calibration's budget does not load matplotlib.
    from perfcal.report.calibration_page import write_calibration_page
    from perfcal.report.rendering import check_formats
    from perfcal.report.run_page import write_run_page
    from perfcal.report.trace import is_trace, read_trace

    formats = check_formats(figures)
    require_writable(out)
    if not isinstance(source, Model) and is_trace(Path(source)):
        paths = [source] if simulated is None else [source, simulated]
        traces = [read_trace(Path(path)) for path in paths]
        if simulated is not None and not traces[1].simulated:
            raise InputError(
                f"{simulated} is the trace of a real run; give --simulated one from "
                "`perfcal simulate --trace FILE`"
            )
        return write_run_page(traces, Path(out), formats)
    model = load_model(source)
    if simulated is not None:
        raise InputError("--simulated goes beside a run's trace, not a calibration; leave it out")
    return write_calibration_page(model, Path(out), formats, progress)
