"""CPU workers: their libraries, thread limits, pinning, timing and fingerprint."""

import itertools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from perfcal_runtime import Runtime, kernels
from perfcal_runtime.codelets import can_run
from perfcal_runtime.devices import (
    Machine,
    blas_threads,
    current_backend,
    fingerprint,
    open_backend,
    plan_workers,
)
from perfcal_runtime.devices.cpu import backend as cpu_backend
from perfcal_runtime.devices.cpu import fortran, topology
from perfcal_runtime.devices.cpu.library import load_library
from perfcal_runtime.devices.cpu.threads import own_threads, thread_variables
from perfcal_runtime.errors import InputError
from support.blas_libraries import debian_blas
from support.tools import require


@pytest.fixture
def worker():
    return plan_workers({"cpu": 1}).workers[0]


def using(name, threads=1):
    (spec,) = plan_workers({f"cpu-{name}": 1}, blas={name: debian_blas(name)}).workers
    return replace(spec, threads=threads)


def run_python(script, *args, **environment):
    command = [sys.executable, "-c", script, *map(str, args)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_worker_is_pinned_and_the_thread_is_restored_after_an_error(worker):
    mask, default = os.sched_getaffinity(0), current_backend()
    with pytest.raises(KeyError), open_backend(worker) as backend:
        assert os.sched_getaffinity(0) == set(worker.cpus)
        assert current_backend() is backend is not default
        raise KeyError
    assert os.sched_getaffinity(0) == mask
    assert current_backend() is default


def test_the_limit_reaches_a_blas_that_was_not_loaded_yet_and_is_undone_after_an_error():
    script = """
import sys, threadpoolctl
from perfcal_runtime.devices import blas_threads, plan_workers
def counts():
    return {each["num_threads"] for each in threadpoolctl.threadpool_info()}
assert "scipy" not in sys.modules
users = counts()
try:
    with blas_threads(plan_workers({"cpu": 1})) as observed:
        import scipy.linalg
        print(observed["cpu"], *counts())
        raise KeyError
except KeyError:
    print(counts() == users)
"""
    assert run_python(script, OPENBLAS_NUM_THREADS="4") == ["1", "1", "True"]


def test_a_limit_applies_from_another_thread_than_the_one_that_set_the_last(worker):
    def limited():
        with blas_threads(Machine(workers=(worker,))):
            return load_library(None).controller.num_threads

    with threadpool_limits(3), ThreadPoolExecutor(1) as other:
        assert other.submit(limited).result() == 1


def test_overlapping_limits_may_end_in_any_order(worker):
    controller = load_library(None).controller
    with threadpool_limits(3), ExitStack() as first, ExitStack() as second:
        first.enter_context(blas_threads(Machine(workers=(worker,))))
        second.enter_context(blas_threads(Machine(workers=(replace(worker, threads=2),))))
        first.close()
        assert controller.num_threads == 2
        second.close()
        assert controller.num_threads == 3


def test_the_count_given_is_the_one_that_each_library_really_has():
    machine = Machine(workers=tuple(using(name, 2) for name in ("openblas", "blis", "ref")))
    with blas_threads(machine) as observed:
        assert observed == {"cpu-openblas": 2, "cpu-blis": 1, "cpu-ref": 1}


THREADS_OF_A_TASK = """
import ctypes, os, sys, numpy
from perfcal_runtime import Runtime
a, c = (numpy.ones((256, 256), order="F") for _ in "ac")
def own_gemm():
    n, one = (ctypes.c_int * 2)(256), (ctypes.c_double * 1)(1)
    pa, pc = a.ctypes, c.ctypes
    ctypes.CDLL(sys.argv[1]).dgemm_(b"N", b"N", n, n, n, one, pa, n, pa, n, one, pc, n)
def new_threads(call):  # OpenMP keeps its threads after a call
    before = os.listdir("/proc/self/task")
    call()
    return len(set(os.listdir("/proc/self/task")).difference(before))
if sys.argv[2] == "started":
    ctypes.CDLL(sys.argv[1]).ddot_(*[(ctypes.c_int * 2)()] * 5)
variables = dict(os.environ)
with Runtime(workers={"cpu-x": 1}, blas={"x": sys.argv[1]}) as rt:
    ha, hc = rt.register(a), rt.register(c)
    flags = {"transa": "N", "transb": "N"}
    print(new_threads(lambda: rt.submit("dgemm", ha, ha, hc, args=flags).result()))
print(new_threads(own_gemm), c[0, 0] == c[-1, -1] == 513, variables == os.environ)
"""


@pytest.mark.parametrize("variable", ["BLIS_JC_NT", "BLIS_IC_NT", "OMP_NUM_THREADS"])
@pytest.mark.parametrize("name", ["blis-openmp", "blis-openmp-blas"])
def test_a_threaded_blis_has_one_thread_in_a_runtime_and_its_own_after(name, variable):
    said = run_python(THREADS_OF_A_TASK, debian_blas(name), "started", **{variable: "2"})
    assert said == ["0", "1", "True", "True"]


def test_a_blis_without_controls_starts_with_one_thread():
    said = run_python(THREADS_OF_A_TASK, debian_blas("blis-openmp-blas"), "new", BLIS_JC_NT="2")
    assert said == ["0", "0", "True", "True"]


def test_mkl_gets_a_count_for_the_thread_even_where_it_reports_the_right_one():
    counts = []
    mkl = SimpleNamespace(internal_api="mkl", num_threads=1, set_num_threads=counts.append)
    with own_threads(SimpleNamespace(controller=mkl), 1):
        assert counts == [1]


def test_variables_that_override_a_count_are_hidden_and_come_back(monkeypatch):
    for name in ("BLIS_JR_NT", "MKL_DOMAIN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "8")
    before = dict(os.environ)
    with thread_variables(2):
        assert not {"BLIS_JR_NT", "MKL_DOMAIN_NUM_THREADS"} & os.environ.keys()
        assert os.environ["OMP_NUM_THREADS"] == os.environ["BLIS_NUM_THREADS"] == "2"
    assert os.environ == before


def test_a_library_without_lapack_lacks_those_kernels():
    spec = using("ref")
    assert can_run(spec, kernels.get("dgemm"))
    assert not can_run(spec, kernels.get("dpotrf"))
    with open_backend(spec), pytest.raises(InputError, match="has no dpotrf"):
        kernels.get("dpotrf")(np.eye(2))


def test_the_integer_width_is_found_by_asking_the_library():
    paths = [None, *map(debian_blas, ("ref", "blis", "openblas", "ilp64"))]
    assert [load_library(path).integer_bytes for path in paths] == [4, 4, 4, 4, 8]


def test_a_library_calls_its_own_symbols_and_gets_string_lengths(tmp_path):
    require("cc")
    (tmp_path / "toy.c").write_text("""
        typedef void *p;
        double ddot_(int *n, double *x, p i, double *y, p j) { return *n == 1 ? *x * *y : 40; }
        void dgemm_(p ta, p tb, int *m, p n, p k, p alpha, double *a, p lda, double *b, p ldb,
                    p beta, double *c, p ldc, unsigned long ta_length, unsigned long tb_length) {
            *c = ddot_(m, a, lda, b, ldb) + ta_length + tb_length;
        }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "toy.c", "-o", "toy.so"], cwd=tmp_path, check=True)
    script = """
import ctypes, sys, numpy
from perfcal_runtime import devices, kernels
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
(spec,) = devices.plan_workers({"cpu-toy": 1}, blas={"toy": sys.argv[2]}).workers
a, c = numpy.zeros((2, 2), order="F"), numpy.zeros((2, 2), order="F")
with devices.open_backend(spec):
    kernels.get("dgemm")(a, a, c)
print(c[0, 0])
"""
    assert run_python(script, debian_blas("ref"), tmp_path / "toy.so") == ["42.0"]


@pytest.mark.parametrize(("null", "kernel"), [(1e-6, 1 - 1e-6), (0.5, 1 - 5e-6)])
def test_timing_separates_the_kernel_from_pythons_cost(worker, monkeypatch, null, kernel):
    # The readings: the call starts; before and after the null call; after the kernel; the end.
    clock = itertools.chain([0, 1 - null, 1, 2, 3], itertools.count()).__next__
    monkeypatch.setattr(cpu_backend, "perf_counter", clock)
    monkeypatch.setattr(fortran, "perf_counter", clock)
    with open_backend(worker) as backend:
        times = backend.time_call(lambda: kernels.get("dpotrf")(np.eye(1)))
        assert times == pytest.approx((kernel, 3 - kernel), abs=1e-9)
        assert backend.time_call(lambda: None) == (1, 0)
        assert backend.launch(lambda: None)() == 1


def test_an_operands_address_is_numpys():
    tile = np.zeros((9, 9), order="F")[2:5, 3:7]
    assert current_backend().locate(tile, tile.dtype) == (tile.ctypes.data, 9)


def test_a_fingerprint_follows_hardware_and_libraries_but_no_name_or_path(worker, monkeypatch):
    here = fingerprint(Machine(workers=(worker, using("ref"), using("blis"))))
    assert here.libraries["cpu-ref"].startswith("libblas.so.3")
    assert here.libraries["cpu-blis"].startswith("blis 0.")
    assert not any("/" in text for text in here.libraries.values())

    one = fingerprint(Machine(workers=(worker,)))
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    monkeypatch.setattr("platform.node", lambda: "another")
    assert fingerprint(Machine(workers=(worker, worker))) == one
    monkeypatch.setattr(topology, "cpu_model", lambda: "another")
    assert fingerprint(Machine(workers=(worker,))).hardware != one.hardware


@pytest.mark.parametrize("fact", ["version", "architecture"])
def test_another_blas_version_or_core_type_changes_only_the_libraries(worker, monkeypatch, fact):
    machine = Machine(workers=(worker,))
    before = fingerprint(machine)
    monkeypatch.setattr(load_library(None).controller, fact, "other")
    after = fingerprint(machine)
    assert after.hardware == before.hardware
    assert "other" in after.libraries["cpu"] != before.libraries["cpu"]


def test_a_64_bit_build_with_suffixed_symbols_works():
    bundled = list(Path(np.__file__).parents[1].glob("numpy.libs/*openblas64_*"))
    if not bundled:
        pytest.skip("needs the OpenBLAS of NumPy's wheel")
    (spec,) = plan_workers({"cpu-np": 1}, blas={"np": str(bundled[0])}).workers
    a, ipiv = np.array([[1.0, 2], [4, 4]], order="F"), np.zeros(2, np.int32)
    with open_backend(spec):
        kernels.get("dgetrf")(a, ipiv)
    assert (a.tolist(), ipiv.tolist()) == ([[4, 4], [0.25, 1]], [2, 2])


def test_a_bare_name_is_the_systems_library_even_after_another_of_that_name():
    script = """
import sys
from perfcal_runtime.devices import fingerprint, plan_workers
blas = dict(each.split("=") for each in sys.argv[1:])
print(fingerprint(plan_workers({"cpu-sys": 1}, blas=blas)).libraries["cpu-sys"])
"""
    both = run_python(script, f"ref={debian_blas('ref')}", "sys=libblas.so.3")
    assert both == run_python(script, "sys=libblas.so.3")


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_complex_result_is_found_in_either_convention(tmp_path, is_hidden):
    require("cc")
    head = "void zdotc_(Z *r, int *n) { *r =" if is_hidden else "Z zdotc_(int *n) { return"
    (tmp_path / "z.c").write_text(
        "typedef double _Complex Z; void dgemm_(void) {} double ddot_(void) { return 1; }\n"
        f"{head} *n > 0 ? *n + 2.0i : 0; }}"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "z.c", "-o", "z.so"], cwd=tmp_path, check=True)
    x, result = np.ones(3, complex), np.zeros(1, complex)
    with Runtime(workers={"cpu-z": 1}, blas={"z": str(tmp_path / "z.so")}) as rt:
        rt.submit("zdotc", *map(rt.register, (x, x.copy(), result)))
    assert result[0] == 3 + 2j
