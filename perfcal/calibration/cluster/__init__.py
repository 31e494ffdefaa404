"""Calibrating every node of a Dask cluster at once."""
