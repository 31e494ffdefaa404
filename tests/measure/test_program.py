"""`calibrate -- PROGRAM` times the program's own library, and every export then describes that."""

import runpy
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from perfcal import calibrate, export_model, import_model, record_calls
from perfcal.machine_speed import SpeedMonitor
from perfcal.record.store import Store
from perfcal_runtime.devices.cpu.library import SharedLibrary
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import load_model
from support.blas_libraries import debian_blas
from support.c_programs import evaluate
from support.fake_workers import FakeWorkers
from support.tools import require

OUT = Path("calibrations/local")
QUICK = {"budget": 3, "report": False, "quiet": True}


def build(program, *libraries):
    folders = dict.fromkeys(Path(each).parent for each in libraries)
    search = ["-Wl,--disable-new-dtags", *(f"-Wl,-rpath,{each}" for each in folders)]
    source = Path(__file__).with_name("solver.c")
    subprocess.run(["cc", source, "-o", program, *libraries, *search], check=True)
    return program


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def _one_recorder(private_home, cache, monkeypatch):
    require("cc")
    monkeypatch.setenv("PERFCAL_HOME", str(cache))


@pytest.fixture
def private_solver(tmp_path):
    """Linked to copies of the reference BLAS and LAPACK, in a folder that no search knows."""
    (folder := tmp_path / "alice").mkdir()
    copies = [shutil.copy(debian_blas(name), folder) for name in ("lapack", "ref")]
    return build(tmp_path / "solver", *copies)


@pytest.fixture
def solver(tmp_path):
    return build(tmp_path / "solver", debian_blas("openblas"))


@pytest.fixture
def fake(monkeypatch):
    """SciPy's library takes 0.1 ns for each flop, and any other 1 ns."""
    # The monitor of a recording needs the real clock.
    monkeypatch.setattr(SpeedMonitor, "_read_until_ended", lambda monitor: None)
    fake = FakeWorkers(noise=0.002).install(monkeypatch)
    fake.seconds = fake.warm = lambda target, shape: (
        target.work(shape) * (1e-10 if target.key.device == "cpu" else 1e-9)
    )
    return fake


def perfcal(*words):
    """In a process of its own, since the loader takes the first `libblas.so.3` for every LAPACK."""
    command = [sys.executable, "-m", "perfcal", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_private_blas_and_lapack_are_timed_alone_and_their_folder_is_not_stored(private_solver):
    done = perfcal("calibrate", "--budget", 4, "--workers", "cpu=1", "--", private_solver)
    folder, file = private_solver.with_name("alice"), load_model(OUT).file
    assert f"--blas blas={folder}/libblas.so.3:{folder}/liblapack.so.3" in done.stderr
    measured = {(each.kernel, each.device) for each in (*file.entries, *file.failures)}
    assert measured == {(kernel, "cpu-blas") for kernel in ("dgemm", "dtrsm", "dpotrf")}
    size = (folder / "libblas.so.3").stat().st_size
    assert file.fingerprint.libraries["cpu-blas"] == f"libblas.so.3 ({size} bytes)"
    assert "BLAS and LAPACK take " in Path("reports/local/index.html").read_text()
    stored = [path for path in Path().rglob("*") if path.is_file()]
    assert [path for path in stored if b"alice" in path.read_bytes()] == []


def test_a_program_that_calls_lapack_alone_gets_the_blas_behind_it(private_solver, tmp_path):
    installed = build(tmp_path / "other", debian_blas("lapack"), debian_blas("ref"))
    record_calls([installed, "0"])
    options = "--budget", 1, "--no-report"
    perfcal("calibrate", *options, "--out", "a", "--", private_solver, 0)
    perfcal("calibrate", *options, "--out", "b", "--shapes", "calls.csv")
    for folder in "ab":
        file = load_model(folder).file
        assert file.fingerprint.libraries["cpu-blas"].startswith("libblas.so.3")
        assert "cpu-blas" in {each.device for each in (*file.entries, *file.failures)}


@pytest.mark.parametrize("way", ["program", "shapes"])
def test_every_export_describes_the_recorded_library_and_precision(fake, solver, way):
    calibrate(kernels="sgemm,strsm,dgemm", max_size=64, **QUICK)
    if way == "program":
        model = calibrate(program=[solver], **QUICK)
        assert {each.device for each in model.measured} == {"cpu-openblas-pthread"}
    else:
        calibrate(shapes=record_calls([solver]).out, **QUICK)
    gemm, trsm = 1e-9 * 2 * 64 * 40 * 40, 1e-9 * 64 * 40 * 40
    for format in "fortran", "python", "pastix", "starpu":
        export_model(OUT, format=format, out=format)
    times = ["perfcal_dgemm_nt_cpu", "perfcal_dgemm_nt_cpu_openblas_pthread"]
    times = [f"{name}(64, 40, 40)" for name in (*times, "10 * perfcal_dgemm_nt_cpu_scipy")]
    times += ["1e-6 * GEMM_CPU_A * 64 * 40 * 40", "1e-6 * TRSM_CPU_A * 64 * 40 * 40"]
    found = evaluate(OUT, '#include "generated_model.h"', times)
    assert found == pytest.approx([gemm] * 4 + [trsm], rel=0.05)
    found = evaluate(Path("pastix"), '#include "perf.h"', ["PERF_GEMM(64, 40, 40)"])
    found.append(runpy.run_path("python/generated_model.py")["predict"]("dgemm", m=64, n=40, k=40))
    assert found == pytest.approx([gemm] * 2, rel=0.05)
    starpu = import_model("starpu", symbols={"chol_model_22": "dgemm"}).model.file.entries
    recorded = {e.shape: e.seconds for each in starpu if each.kernel == "dgemm" for e in each.exact}
    assert recorded[64, 64, 64] == pytest.approx(1e-9 * 2 * 64**3, rel=0.05)


def test_the_terminal_gives_both_groups_of_macros_with_their_library(fake, solver, cli):
    done = cli("calibrate", "--budget", 3, "--no-report", "--", solver)
    model = load_model(OUT)
    library = model.file.fingerprint.libraries["cpu-openblas-pthread"]
    for macros, kernel in ("GEMM_CPU_A..F", "dgemm"), ("TRSM_CPU_A..C", "dtrsm"):
        (line,) = [line for line in done.out.splitlines() if macros in line]
        assert f"{kernel} of {library}, bias" in line and line.endswith("against the model")
    assert model.predict("dtrsm", m=64, n=40) == pytest.approx(1e-9 * 64 * 1600, rel=0.05)


def test_a_program_that_calls_scipy_gets_the_plain_class(fake):
    script = "import numpy, scipy.linalg; scipy.linalg.cholesky(numpy.eye(2000))"
    model = calibrate(program=[sys.executable, "-c", script], kernels="dpotrf", **QUICK)
    assert [each.device for each in model.measured] == ["cpu"]


def test_naming_the_class_or_plain_cpu_gives_the_programs_library(fake, solver, cli):
    calibrate(program=[solver], **QUICK)
    (found,) = cli("predict", OUT, "dpotrf", "n=40", "--device", "cpu", "--json").json
    assert found["device"] == "cpu-openblas-pthread"
    for device in "cpu", "cpu-openblas-pthread":
        export_model(OUT, format="c", out=device, device=device)
        assert "perfcal_dgemm_nt_cpu(" in Path(device, "generated_model.h").read_text()


def test_what_the_programs_library_has_no_model_of_is_not_left_out_in_silence(fake, solver):
    calibrate(kernels="sgemm", max_size=64, **QUICK)
    with pytest.warns(ModelWarning, match="no model of gemm, .* --device cpu$"):
        calibrate(program=[solver, "0"], **QUICK)
    with pytest.raises(InputError, match="neither sgemm nor strsm; choose another --device"):
        export_model(OUT, format="c", out="out", precision="s")


def test_another_library_of_the_same_name_gets_a_class_of_its_own(private_solver):
    for _ in range(2):
        perfcal(
            "calibrate", "--budget", 1, "--no-report", "--kernels", "dgemm", "--", private_solver
        )
        with (private_solver.with_name("alice") / "libblas.so.3").open("ab") as library:
            library.write(b"another build")
    assert {*load_model(OUT).file.fingerprint.libraries} == {"cpu", "cpu-blas", "cpu-blas-2"}


@pytest.mark.parametrize(("loaded", "is_refused"), [("Zen", False), ("Nehalem", True)])
def test_a_core_type_that_only_the_program_had_is_refused(
    fake, solver, monkeypatch, loaded, is_refused
):
    monkeypatch.setattr(Store, "_library", lambda *_: (debian_blas("openblas"), "openblas 9 (Zen)"))
    monkeypatch.setattr(SharedLibrary, "describe", lambda _: f"openblas 9 ({loaded})")
    with pytest.raises(InputError, match="CORETYPE") if is_refused else nullcontext():
        assert calibrate(program=[solver], **QUICK).measured


def test_an_export_says_when_no_class_has_the_recorded_library(fake, solver):
    with pytest.warns(ModelWarning, match="describes another library"):
        calibrate(shapes=record_calls([solver]).out, workers={"cpu": 1}, **QUICK)
    with pytest.warns(ModelWarning, match=r"the program ran on openblas 0\..*-- PROGRAM"):
        export_model(OUT, format="pastix", out="out")


def test_a_table_finds_a_library_in_a_home_by_its_name(private_solver, monkeypatch):
    record_calls([private_solver])
    assert "alice" not in Path("calls.csv").read_text()
    debian_blas("blis")  # whose folder has a libblas.so.3 too
    unknown = perfcal(
        "calibrate", "--budget", 1, "--no-report", "--shapes", "calls.csv", "--out", "a"
    )
    assert "add --blas recorded=PATH" in unknown.stderr
    assert [each.name for each in load_model("a").file.devices] == ["cpu"]
    monkeypatch.setenv("LD_LIBRARY_PATH", str(private_solver.with_name("alice")))
    perfcal("calibrate", "--budget", 1, "--no-report", "--shapes", "calls.csv")
    assert any(
        each.startswith("libblas.so.3 (")
        for each in load_model(OUT).file.fingerprint.libraries.values()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- {solver} 7", "ended with status 7"),
        ("-- true", "no BLAS or LAPACK call was seen"),
        ("--shapes calls.csv -- touch ran", "--shapes does not go with a program"),
        ("--budget -1 -- touch ran", "budget must be"),
        ("--out /dev/null/out -- touch ran", "cannot write to"),
    ],
)
def test_a_failed_run_or_a_bad_option_writes_nothing(cli, solver, words, message):
    done = cli("calibrate", *words.format(solver=solver).split())
    assert (done.status, list(Path().iterdir())) == (2, [])
    assert message in done.err
