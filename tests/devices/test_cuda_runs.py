"""Whole runs on GPUs that are busy, short of memory, or unable to pin."""

import os
import subprocess
import sys

import numpy as np
import pytest

from perfcal.measure.links import measure_links
from perfcal_runtime import RW, InputError, Runtime, codelet, linalg
from perfcal_runtime.core.handles import FIRST_RETRY
from perfcal_runtime.devices import fingerprint, open_memory, plan_workers
from perfcal_runtime.devices.fingerprints import Fingerprint, library_changes
from support.gpu_double import CompileException, fake_gpus

BUSY, OUT_OF_MEMORY = 46, 2
ONE_GPU = {"cuda": 1}


@codelet(modes=(RW,), devices="cuda")
def double(x):
    x *= 2


def definite(n, order="F"):
    root = np.random.default_rng(0).random((n, n))
    return np.array(root @ root.T + n * np.eye(n), order=order)


def test_busy_and_full_gpus_are_left_out_with_their_reasons():
    with fake_gpus(4) as gpus:
        gpus.unavailable = {0: BUSY, 1: OUT_OF_MEMORY}
        gpus.taken[2] = gpus.memory_bytes - (5 << 20)
        with pytest.warns(RuntimeWarning, match="left out") as caught, Runtime() as rt:
            x = np.ones(3)
            rt.submit(double, rt.register(x))
        assert list(x) == [2, 2, 2] and gpus.contexts == {3}
    said = "\n".join(str(each.message) for each in caught)
    assert "GPU 0 (Double GPU) cannot be used: CUDA-capable device(s) is/are busy" in said
    assert "GPU 1 (Double GPU) cannot be used: out of memory" in said
    assert "GPU 2 (Double GPU) is full: 5 MiB of 1,024 are free" in said


def test_with_every_gpu_busy_the_cpu_is_used_and_asking_for_one_is_an_error(cli):
    with fake_gpus() as gpus:
        gpus.unavailable[0] = BUSY
        listed = cli("devices")
        assert listed.status == 0 and "busy" in listed.out + listed.err
        with pytest.raises(InputError, match=r"GPU 0 .* busy"):
            Runtime(workers=ONE_GPU)


def test_a_gpu_without_a_cublas_handle_is_left_out_of_a_run_or_refused():
    with fake_gpus(2) as gpus:
        gpus.no_handle[0] = "CUBLAS_STATUS_ALLOC_FAILED"
        words = r"GPU 0 .*ALLOC_FAILED\); free some"
        with pytest.warns(RuntimeWarning, match=f"{words}.* left out"), Runtime() as rt:
            rt.submit(double, rt.register(np.ones(3))).result()
            assert list(rt.statistics().links) == ["host->cuda1"]
        with pytest.raises(InputError, match=words):
            Runtime(workers={"cuda": 2})


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (CompileException("invalid value for --gpu-architecture"), "extra cuda12"),
        (PermissionError(13, "Permission denied", "/home/.cupy/tmp"), "set CUPY_CACHE_DIR"),
    ],
)
def test_a_run_goes_on_without_a_gpu_that_cannot_compile(error, remedy):
    a = definite(8)
    with fake_gpus() as gpus:
        gpus.compile_error = error
        with pytest.warns(RuntimeWarning, match=remedy), Runtime() as rt:
            np.testing.assert_allclose(linalg.cholesky(rt, a, tile=4), np.linalg.cholesky(a))
            assert not rt.statistics().links


def test_the_real_cupy_without_a_writable_cache_leaves_the_cpu(tmp_path):
    (tmp_path / "home").touch()  # nobody can make a folder in a file
    script = (
        "from perfcal_runtime.devices import plan_workers\n"
        "from perfcal_runtime.devices.cuda import cupy_adapter\n"
        "cupy_adapter.CDLL = str\n"
        "print(plan_workers().no_gpu_reason)"
    )
    environment = os.environ | {"CUPY_CACHE_DIR": str(tmp_path / "home/cache")}
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert said.endswith("set CUPY_CACHE_DIR to a writable folder\n") and said.count("\n") == 1


def test_a_class_keeps_its_name_while_a_faster_gpu_is_busy():
    with fake_gpus(names=["NVIDIA H100", "Tesla T4"]) as gpus:
        gpus.unavailable[0] = BUSY
        with pytest.warns(RuntimeWarning, match="H100"):
            assert plan_workers().workers[-1].device == "cuda-t4"


def test_only_the_gpus_that_work_get_a_context():
    a = definite(12)
    with fake_gpus(names=["Tesla T4", "NVIDIA H100"]) as gpus:
        fingerprint(plan_workers())
        assert gpus.contexts == set()
        with Runtime(workers={"cpu": 1, "cuda": 1}) as rt:
            linalg.cholesky(rt, a, tile=4)
            rt.submit(double, rt.register(a))
        assert gpus.contexts == {1}


def test_the_programs_thread_goes_back_to_the_gpu_that_it_was_using():
    with fake_gpus(2) as gpus:
        gpus.select(0)
        open_memory(plan_workers({"cuda": 2}).workers[1])
        assert gpus.current.device_id == 0


def test_the_capacity_grows_back_after_a_shortage():
    tiles = np.ones((8, 100))
    with fake_gpus(memory_bytes=8000) as gpus, Runtime(workers=ONE_GPU) as rt:
        handles = [rt.register(tile) for tile in tiles]

        def bytes_fetched_by_rounds(count):
            before = rt.statistics().links.get("host->cuda0", 0)
            for handle in handles * count:
                rt.submit(double, handle).result()
            return rt.statistics().links["host->cuda0"] - before

        gpus.taken[0] = 5000
        assert bytes_fetched_by_rounds(2) == 2 * tiles.nbytes
        assert 1 <= gpus.failed_allocations <= 2
        gpus.taken[0] = 0
        bytes_fetched_by_rounds(FIRST_RETRY // len(handles))
        assert bytes_fetched_by_rounds(2) == 0
    assert (tiles == 2 ** (4 + FIRST_RETRY // len(handles))).all()


def test_the_allocators_rounding_counts_against_the_capacity():
    tiles = np.ones((100, 1))
    with fake_gpus(memory_bytes=40 * 512) as gpus:
        gpus.allocation_unit = 512
        with Runtime(workers=ONE_GPU) as rt:
            for handle in [rt.register(tile) for tile in tiles]:
                rt.submit(double, handle)
        assert gpus.failed_allocations == 0 and (tiles == 2).all()


def test_a_factorisation_has_its_workspace_when_operands_fill_the_gpu():
    a = definite(8)
    with fake_gpus(memory_bytes=1 << 20) as gpus, Runtime(workers=ONE_GPU) as rt:
        gpus.workspace = 100
        gpus.taken[0] = gpus.free_bytes(0) - a.nbytes
        factor = a.copy("F")
        rt.submit("dpotrf", rt.register(factor))
    np.testing.assert_allclose(np.tril(factor), np.linalg.cholesky(a))


def test_the_workspace_grows_for_a_call_that_needs_more():
    a = definite(8)
    with fake_gpus(memory_bytes=1 << 20) as gpus, Runtime(workers=ONE_GPU) as rt:
        gpus.workspace = 10_000
        np.testing.assert_allclose(linalg.cholesky(rt, a, tile=4), np.linalg.cholesky(a))


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_linalg_takes_row_major_and_column_major_arrays(gpu, orders):
    a = definite(40, orders[0])
    b = np.array(np.random.default_rng(1).random((40, 24)), order=orders[1])
    with Runtime(workers=ONE_GPU) as rt:
        factor = linalg.cholesky(rt, a, tile=16)
        np.testing.assert_allclose(factor, np.linalg.cholesky(a), atol=1e-12)
        np.testing.assert_allclose(linalg.matmul(rt, a, b, tile=16), a @ b)
        lower = np.array(factor, order=orders[0])
        solved = linalg.solve_triangular(rt, lower, b, tile=16)
        np.testing.assert_allclose(factor @ solved, b, atol=1e-12)


@pytest.mark.parametrize("can_pin", [True, False])
def test_a_run_pins_no_array_of_the_users(can_pin):
    a = definite(128)
    with fake_gpus() as gpus, Runtime(workers=ONE_GPU) as rt:
        gpus.can_pin = can_pin
        np.testing.assert_allclose(linalg.cholesky(rt, a, tile=32), np.linalg.cholesky(a))
        assert gpus.calls["hostRegister"] == 0
        assert (gpus.calls["pageable memcpy"] == 0) == can_pin


@pytest.mark.parametrize(("can_pin", "labels"), [(True, {True, False}), (False, {False})])
def test_a_link_is_called_pinned_only_where_pinning_worked(can_pin, labels):
    with fake_gpus() as gpus:
        gpus.can_pin = can_pin
        memories = {"cuda0": open_memory(plan_workers(ONE_GPU).workers[0])}
        links = measure_links(memories, seconds=0.0, clock=gpus.now)
        assert len(links) == 2 * len(labels) and {link.pinned for link in links} == labels
        assert gpus.pinned() == 0


def test_a_fingerprint_without_driver_and_solver_still_matches():
    with fake_gpus():
        here = fingerprint(plan_workers(ONE_GPU))
    older = Fingerprint(libraries={"cuda": "CUDA 12.9, cuBLAS 120900, math mode 0"})
    assert library_changes(older, here) == []
    other = Fingerprint(libraries=here.libraries | {"CUDA driver": "12.4", "cuSOLVER": "11.6.1"})
    assert library_changes(other, here) == [
        "the CUDA driver library was '12.4' and is '13.0'",
        "the cuSOLVER library was '11.6.1' and is '11.7.5'",
    ]
