"""Performance models of one run: calibrated, or history-based where there is no calibration."""
