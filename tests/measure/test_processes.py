"""Workers as processes: kernels that crash, exit, hang, start threads, or are programs."""

import ctypes
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from perfcal import calibrate, machine_speed, validate
from perfcal.measure import measurement, quality, worker
from perfcal.measure.timer import Timer
from perfcal_runtime import RW, InputError, ModelWarning, codelet, load_model
from support.tools import require

SMALL = {"budget": 0.3, "max_size": 64, "report": False, "quiet": True, "cache": "warm"}
vector_kernel = codelet(modes=(RW,), dims="n", inputs=lambda rng, n: [rng.random(n)])


@pytest.fixture(autouse=True)
def any_noise_will_do(monkeypatch):
    monkeypatch.setattr(quality, "_USELESS", float("inf"))


def compiled(name, source, *flags):
    require("cc")
    Path(f"{name}.c").write_text(source)
    subprocess.run(["cc", f"{name}.c", "-o", name, *flags], check=True)
    return Path(name).absolute()


@pytest.mark.parametrize(
    ("fail", "code", "words"),
    [
        (lambda: sys.exit(0), "crashed", "ended its process, with status 0"),
        (lambda: os._exit(3), "crashed", "ended its process, with status 3"),
        (lambda: os.kill(os.getpid(), 9), "crashed", "signal 9"),
        (lambda: time.sleep(600), "hung", "had not returned"),
    ],
)
def test_a_kernel_that_dies_costs_only_its_own_entry(monkeypatch, fail, code, words):
    monkeypatch.setattr(measurement, "HANG_SECONDS", 1.5)

    @vector_kernel
    def fragile(x):
        if len(x) == 32:
            fail()

    with pytest.warns(ModelWarning, match=f"no new model of fragile on cpu: at n=32 .*{words}"):
        model = calibrate(kernels=[fragile, "dpotrf"], workers={"cpu": 1}, **SMALL)
    assert [entry.kernel for entry in model.file.entries] == ["dpotrf"]
    assert [(each.kernel, each.code) for each in model.file.failures] == [("fragile", code)]


def test_a_library_whose_gemm_crashes_still_gives_its_other_kernels(cli):
    source = """#include <stdlib.h>
    double ddot_(int *n, double *x, int *i, double *y, int *j) { return *x * *y; }
    void dgemm_(void) { _Exit(7); }
    void dscal_(int *n, double *a, double *x, int *s) { for (int i = *n; i--;) x[i] *= *a; }"""
    library = compiled("broken.so", source, "-shared", "-fPIC")
    options = "--budget", 0.3, "--max-size", 64, "--no-report", "--workers", "cpu-x=1", "--json"
    result = cli("calibrate", "--kernels", "dgemm,dscal", "--blas", f"x={library}", *options)
    assert (result.status, [each["kernel"] for each in result.json]) == (1, ["dscal"])
    assert "dgemm on cpu-x failed" in result.err


def test_workers_are_processes_that_all_measure_and_end():
    libc = ctypes.CDLL(None)  # which cannot be pickled

    @vector_kernel
    def closes_over_a_handle(x):
        Path(f"pid{libc.getpid()}").touch()

    calibrate(kernels=closes_over_a_handle, workers={"cpu": 2}, **SMALL | {"budget": 1.5})
    pids = {int(path.name[3:]) for path in Path().glob("pid*")}
    assert len(pids - {os.getpid()}) == 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in pids)
    assert set(pd.read_csv("calibrations/local/samples.csv").worker) == {"cpu0", "cpu1"}


def test_a_kernel_that_needs_a_thread_of_the_caller_gets_a_new_interpreter(monkeypatch):
    monkeypatch.setattr(measurement, "HANG_SECONDS", 0.5)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("pooled_library.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)\n"
        "def sort(x):\n    pool.submit(x.sort).result()\n"
    )
    import pooled_library

    kernel = vector_kernel(pooled_library.sort)
    kernel([2, 1])
    assert isinstance(pooled_library.pool, ThreadPoolExecutor)
    model = calibrate(kernels=kernel, workers={"cpu": 1}, **SMALL)
    assert [entry.kernel for entry in model.measured] == ["sort"]
    pooled_library.pool.shutdown()


@pytest.mark.parametrize("threads", [1, 2])
def test_openmp_obeys_the_threads_even_after_the_caller_has_used_it(threads):
    source = """#include <omp.h>
    int team(void) { int n = 0;
    #pragma omp parallel
    n = omp_get_num_threads();
    return n; }"""
    library = ctypes.CDLL(compiled("team.so", source, "-shared", "-fPIC", "-fopenmp"))

    @vector_kernel
    def parallel(x):
        Path(f"team{library.team()}").touch()

    with threadpool_limits(3, "openmp"):
        assert library.team() == 3
        calibrate(kernels=parallel, threads=threads, **SMALL)
        assert {e["num_threads"] for e in threadpool_info() if e["user_api"] == "openmp"} == {3}
    assert [path.name for path in Path().glob("team[0-9]")] == [f"team{threads}"]


@pytest.mark.parametrize("compiler", ["cc", "false"])
def test_the_reference_wakes_no_blas_threads_beside_a_users_kernel(monkeypatch, compiler):
    require("cc")
    time_built_in = Timer.time

    def spy(*arguments):
        Path("gemm-between-calls" if Path("called").exists() else "gemm-at-start").touch()
        return time_built_in(*arguments)

    @vector_kernel
    def mine(x):
        Path("called").touch()

    monkeypatch.setattr(Timer, "time", spy)
    if compiler != "cc":
        monkeypatch.setattr(machine_speed, "compiled", lambda source: None)
    (entry,) = calibrate(kernels=mine, threads=2, **SMALL).measured
    assert [path.name for path in Path().glob("gemm-*")] == ["gemm-at-start"]
    assert (entry.speed is None) == (compiler != "cc")


def test_a_kernel_waits_for_the_threads_that_another_has_left_spinning(monkeypatch):
    source = """#include <pthread.h>
    #include <time.h>
    volatile int spinning;
    static void *spin(void *none) { clock_t end = clock() + CLOCKS_PER_SEC / 20;
        while (clock() < end); spinning = 0; return none; }
    void start(void) { pthread_t thread; if (spinning) return;
        spinning = 1; pthread_create(&thread, 0, spin, 0); pthread_detach(thread); }"""
    library = ctypes.CDLL(compiled("spin.so", source, "-shared", "-fPIC", "-pthread"))

    @vector_kernel
    def spins(x):
        library.start()

    @vector_kernel
    def looks(x):
        Path(f"spinning{ctypes.c_int.in_dll(library, 'spinning').value}").touch()

    monkeypatch.setattr(worker, "_LONGEST_SPIN", 10)
    calibrate(kernels=[spins, looks], threads=2, **SMALL)
    assert [path.name for path in Path().glob("spinning?")] == ["spinning0"]


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_closed_or_full_stderr_does_not_end_the_job(redirection):
    options = "--kernels dpotrf --budget 0.1 --max-size 32 --no-report --out box"
    done = subprocess.run(
        f"{sys.executable} -m perfcal calibrate {options} {redirection}", shell=True
    )
    assert done.returncode == 0
    assert load_model("box").predict("dpotrf", n=16) > 0


PROGRAM = r"""#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    double n = atof(words[1]), bs = atof(words[2]);
    if (count > 3) return fprintf(stderr, "no licence for %s\n", words[3]), 4;
    printf("starting\ntime_us=%g\n", n * n / bs + 2 * n * bs);
}"""


def test_a_program_is_a_kernel_whose_printed_time_is_modelled():
    options = {"kernels": "mine", "command": f"{compiled('prog', PROGRAM)} {{n}} {{bs}}"}
    ranges = {"n": "64:4096", "bs": [8, 16, 32, 64]}
    model = calibrate(**options, range=ranges, budget=1, report=False, quiet=True)
    assert model.predict("mine", n=777, bs=16) == pytest.approx(
        (777**2 / 16 + 777 * 32) / 1e6, rel=0.1
    )
    (result,) = validate(model, **options, budget=0.2, quiet=True)
    assert result.median_error < 0.1


def test_a_programs_failure_shows_its_stderr_and_no_shell_sees_its_words(cli):
    command = f"{compiled('prog', PROGRAM)} {{n}} 1 '$(touch ran);'"
    result = cli("calibrate", "--kernels", "mine", "--command", command, "--range", "n=8:64")
    assert result.status == 1
    assert "exited with status 4; its stderr: no licence for $(touch ran);" in result.err
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("kernels", "command", "words"),
    [
        (None, "true {n}", "needs one name"),
        ("dgemm", "true {n}", "is built in"),
        ("mine", "./absent {n}", "no program './absent'"),
        ("mine", "true", "mark where each size goes"),
        ("mine", "true {n} {bs}", "--range bs="),
        ("mine", "true '{n}", "quotation"),
    ],
)
def test_a_bad_command_is_refused(kernels, command, words):
    with pytest.raises(InputError, match=words):
        calibrate(kernels=kernels, command=command, range={"n": "8:64"})


def test_a_worker_starts_no_idle_blas_threads_and_pins_all_that_it_has():
    @vector_kernel
    def mine(x):
        masks = [os.sched_getaffinity(int(each.name)) for each in Path("/proc/self/task").iterdir()]
        Path(f"{len(masks)} threads on {len(set().union(*masks))} CPU").touch()

    with threadpool_limits(8):
        calibrate(kernels=mine, **SMALL | {"workers": {"cpu": 1}})
    assert [path.name for path in Path().glob("* CPU")] == ["2 threads on 1 CPU"]
