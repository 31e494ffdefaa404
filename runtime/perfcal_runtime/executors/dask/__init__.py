"""Running on a Dask cluster. Only `connection` can be imported without Dask.

Dask knows who the members are, moves the data and recomputes what is lost. perfcal says where each
task runs.
"""
