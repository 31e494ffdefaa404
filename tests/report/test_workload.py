import pytest

from perfcal.report.workload import read_workload
from perfcal_runtime.errors import ModelWarning
from perfcal_runtime.models import Model
from support.made_up import entry, model_file

CALLS = "kernel,m,n,k,count,time_s\ndgemm,1000,1000,1000,1,0.1\ndpotrf,,1000,,3,0.3\n"


def workload(folder, entries, calls=CALLS):
    (folder / "calls.csv").write_text(calls)
    return read_workload(Model(model_file(entries), folder))


def both(device, slope):
    return [entry(kernel, device, slope=slope) for kernel in ("dgemm", "dpotrf")]


@pytest.mark.parametrize(
    ("entries", "headline"),
    [
        (both("a", 1e-10), "On a, these calls take 400 ms."),
        ([entry()], "On cpu, the calls with a model (10%) take 100 ms."),
        (
            both("a", 2e-10) + both("b", 1e-10),
            "b is the fastest for these calls: 400 ms, against 800 ms on a.",
        ),
        (
            both("a", 1.05e-10) + both("b", 1e-10),
            "b leads for these calls, but within the models' error: 400 ms, against 420 ms on a.",
        ),
        (
            [*both("a", 1e-10), entry("dgemm", "b", slope=2e-10)],
            "a is the fastest for the calls that every class has a model of: 100 ms, against 200",
        ),
        ([entry("dgemm", "a"), entry("dpotrf", "b")], "The classes have models of different calls"),
        (
            [entry(sizes=(8, 512))],
            "On cpu, the calls with a model (10%) take 100 ms. 10% of the workload is outside",
        ),
        (  # four copies of 8 MB add 3.2 ms
            [entry(), entry(device="cuda", slope=1e-11)],
            "cuda (without transfers) is the fastest for the calls that every class has a model "
            "of: 10 ms, against 100 ms on cpu. With transfers, the best class for each call gives "
            "13.2 ms.",
        ),
    ],
)
def test_the_headline_says_which_class_wins(tmp_path, entries, headline):
    assert workload(tmp_path, entries).headline.startswith(headline)


def test_shares_are_of_the_recorded_time_or_else_of_the_predicted(tmp_path):
    shares = workload(tmp_path, both("a", 1e-10)).shares
    assert shares == pytest.approx({"dgemm NT": 0.1, "dpotrf L": 0.9})
    untimed = "kernel,m,n,k,count\ndgemm,1000,1000,1000,1\ndpotrf,,500,,8\n"
    shares = workload(tmp_path, both("a", 1e-10), untimed).shares
    assert shares == pytest.approx({"dgemm NT": 0.5, "dpotrf L": 0.5}, rel=1e-3)


def test_a_table_that_is_damaged_or_of_other_kernels_is_left_out(tmp_path):
    assert workload(tmp_path, [entry("dsyrk")]) is None
    with pytest.warns(ModelWarning, match="the report leaves out calls.csv"):
        assert workload(tmp_path, [entry()], "kernel,m,n,k\ndgemm,1,1,x\n") is None


@pytest.mark.parametrize(
    ("wall", "opening"),
    [
        (4, "BLAS and LAPACK take 25% of the run, so faster ones can make it at most 1.33 times"),
        (1, "BLAS and LAPACK take 100% of the run, so it gains nearly as much as they do."),
    ],
)
def test_the_headline_opens_with_the_share_of_the_run_and_names_libraries(tmp_path, wall, opening):
    (tmp_path / "calls.csv").write_text(
        f"kernel,n,count,time_s,wall_s\ndpotrf,1000,4,0.25,{wall}\n"
    )
    file = model_file([entry("dpotrf", "cpu-b")], libraries={"cpu": "a 1", "cpu-b": "blis 2"})
    headline = read_workload(Model(file, tmp_path)).headline
    assert headline.startswith(opening)
    assert "On cpu-b (blis 2), these calls take 400 ms." in headline


def test_the_headline_mixes_no_cpu_libraries(tmp_path):
    gpu = entry("dsyrk", "cuda", slope=1e-3)
    libraries = [entry(), entry("dpotrf", slope=2e-10), entry(device="cpu-b", slope=3e-10)]
    calls = CALLS + "dsyrk,,1,1,1,0\n"
    found = workload(tmp_path, [*libraries, entry("dpotrf", "cpu-b"), gpu], calls)
    assert found.totals[-1].seconds == pytest.approx(0.4, abs=0.01)
    assert "the best class for each call gives 601 ms" in found.headline
