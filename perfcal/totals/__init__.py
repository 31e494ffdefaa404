"""The time of a whole table of calls, which `predict --total` and `compare --shapes` share."""
