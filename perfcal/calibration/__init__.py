"""`calibrate`, `validate` and `fit`: their plans, budgets, checkpoints and results."""
