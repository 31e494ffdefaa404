"""What measuring raises besides `InputError`. The command line imports this, so it stays light."""


class MeasurementError(RuntimeError):
    """Nothing that was measured can be used. The message says why."""
