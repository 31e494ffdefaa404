"""A library's start-up is kept apart from its first call."""

import subprocess
from pathlib import Path

import pytest

import perfcal
from perfcal.record.calls import read_calls
from perfcal.record.routines import DistinctCall, Tally
from perfcal.record.startup import startup_seconds
from support.tools import require

SLEEP = 0.2
LIBRARY = """
#include <pthread.h>
#include <unistd.h>
static pthread_once_t once = PTHREAD_ONCE_INIT;
static void start(void) { usleep(200000); }
float sdot_(int *n, float *x, int *incx, float *y, int *incy) {
    pthread_once(&once, start);
    return 0;
}
void dpotrf_(char *uplo, int *n, double *a, int *lda, int *info) { pthread_once(&once, start); }
"""
PROGRAM = """
#include <pthread.h>
float sdot_(int *, float *, int *, float *, int *);
void dpotrf_(char *, int *, double *, int *, int *);
static int one = 1, two = 2, order = 3000;
static void *dot(void *unused) { sdot_(&two, 0, &one, 0, &one); return 0; }
int main(int count, char **words) {
    pthread_t thread;
    if (words[1][0] == 'l') dpotrf_("L", &order, 0, &order, &one);
    if (words[1][0] == 't') pthread_create(&thread, 0, dot, 0);
    dot(0);
    if (words[1][0] == 't') pthread_join(thread, 0);
}
"""


@pytest.fixture
def program():
    require("cc")
    Path("slow.c").write_text(LIBRARY)
    Path("main.c").write_text(PROGRAM)
    build = "cc -shared -fPIC -pthread slow.c -o libslow.so && "
    build += 'cc -pthread main.c -o main -L. -lslow -Wl,-rpath,"$PWD"'
    subprocess.run(build, shell=True, check=True)
    return "./main"


@pytest.mark.parametrize(
    ("command", "processes"),
    [("./main small", 1), ("./main threads", 1), ("./main small; ./main small", 2)],
)
def test_a_start_up_is_in_no_call(program, command, processes):
    recording = perfcal.record_calls(["sh", "-c", command])
    assert recording.startup_seconds > 0.99 * processes * SLEEP
    assert recording.kernels[0].seconds < 0.5 * SLEEP
    calls = read_calls("calls.csv")
    assert calls.startup_seconds == pytest.approx(recording.startup_seconds, rel=1e-4)
    assert calls.blas_seconds < 0.5 * SLEEP


def test_the_profile_names_a_start_up_and_a_large_first_call_keeps_its_time(program, cli):
    assert "start-up took another" in cli("record", "--", program, "small").err
    recording = perfcal.record_calls([program, "large"])
    assert recording.startup_seconds == 0
    assert recording.blas_seconds > 0.99 * SLEEP


@pytest.mark.parametrize(
    ("kernel", "sizes", "first", "later", "startup"),
    [
        ("sdot", {"n": 2}, 0.061, [], 0.061),
        ("sdot", {"n": 2}, 0.0005, [], 0),
        ("dgemm", dict.fromkeys("mnk", 200), 0.061, [0.001] * 9, 0.06),
        ("dgemm", dict.fromkeys("mnk", 200), 0.061, [], 0),
        ("dgemm", dict.fromkeys("mnk", 2000), 0.9, [0.4], 0),
        ("dgemm", dict.fromkeys("mnk", 20) | {"batch": 1000}, 0.05, [], 0),
        ("dcopy", {"n": 10**7}, 0.1, [0.005], 0),  # it touches new pages
        ("dpotrf", {"n": 2000}, 0.3, [1e-5], 0),  # the later matrix is not definite
        ("unknown", {}, 0.3, [], 0),
    ],
)
def test_only_what_the_work_cannot_explain_is_a_start_up(kernel, sizes, first, later, startup):
    call = DistinctCall(kernel, (), tuple(sizes.items()), 1)
    tally = Tally(1 + len(later), first + sum(later))
    assert startup_seconds(call, tally, [first]) == [pytest.approx(startup, rel=1e-3)]


def test_joined_runs_add_their_start_ups_and_a_saved_table_keeps_them():
    header = "kernel,n,count,time_s,wall_s,startup_s,run\n"
    rows = "sdot,2,1,1e-6,1,0.06,a\nsdot,3,1,1e-6,1,0.06,a\nsdot,2,1,1e-6,1,0.03,b\n"
    Path("joined.csv").write_text(header + rows)
    Path("saved.csv").write_text(read_calls("joined.csv").to_csv())
    assert read_calls("saved.csv").startup_seconds == pytest.approx(0.09)
    Path("older.csv").write_text("kernel,n,count,time_s,wall_s\nsdot,2,1,1e-6,1\n")
    assert read_calls("older.csv").startup_seconds is None
