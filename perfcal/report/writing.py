"""`write_report`, which chooses the page for a calibration or a run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from perfcal.report.page import require_page
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model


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

    source: a calibration (its folder, a model file or a loaded model), the trace of a run, or
        StarPU's or StarVZ's file of tasks.
    figures: also write each figure to `out/figures` in these formats (png, svg, pdf).
    simulated: the trace of the run's simulation, to show beside it.
    progress: for a calibration, is called after each figure with the number drawn and in all.
    """
    # Imported here, so that a calibration without a report does not load matplotlib.
    from perfcal.graphs.reading import is_starpu_run
    from perfcal.report.calibration_page import write_calibration_page
    from perfcal.report.rendering import check_formats
    from perfcal.report.run_page import write_run_page
    from perfcal.report.trace import is_trace, read_runs, read_starpu_run, read_trace

    formats = check_formats(figures)
    require_page(out)
    if not isinstance(source, Model) and (is_trace(path := Path(source)) or is_starpu_run(path)):
        traces = read_runs(path) if is_trace(path) else [read_starpu_run(path)]
        if simulated is not None:
            traces = [traces[-1], read_trace(Path(simulated))]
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
