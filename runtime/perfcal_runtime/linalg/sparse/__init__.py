"""Supernodal Cholesky and LDL^T factorisations.

`matrices` checks the input, `ordering` orders it, `symbolic` finds the supernodes and `blocks` cuts
them. `task_graph` makes tasks at the times that `costs` predicts, and `factor` runs those.
"""
