import pytest

from support.blas_libraries import FILES, debian_blas
from support.gpu_double import some_gpu
from support.kernel_bench import bench_on


@pytest.fixture(params=["scipy", *FILES, "double", pytest.param("real", marks=pytest.mark.gpu)])
def bench(request):
    """A worker of each sort: SciPy's BLAS, each of Debian's, the GPU double and a real GPU."""
    name = request.param
    if name in ("double", "real"):
        with some_gpu(name), bench_on({"cuda": 1}) as made:
            yield made
    elif name == "scipy":
        with bench_on({"cpu": 1}) as made:
            yield made
    else:
        with bench_on({f"cpu-{name}": 1}, {name: debian_blas(name)}) as made:
            yield made
