"""`calibrate` and `validate`: the budget, the checkpoint and the calibration folder."""
