"""Our files in Debian's StarPU, and its files here."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from perfcal import export_model, import_model
from perfcal_runtime.models import Model
from perfcal_runtime.models.schema import Device
from support.made_up import entry, model_file
from support.tools import require

CHOLESKY = next(Path("/usr/lib").glob("*/starpu/examples/cholesky_implicit"), None)
pytestmark = pytest.mark.skipif(
    not (CHOLESKY and shutil.which("starpu_perfmodel_display")),
    reason="needs Debian's starpu-examples, starpu-tools and libstarpu-dev",
)

KERNELS = ("spotrf", "strsm", "ssyrk", "sgemm")
MODEL = Model(model_file([entry(kernel) for kernel in KERNELS]))
TWO_CLASSES = Model(
    model_file(
        [entry(k, d, slope=s) for k in KERNELS for d, s in (("cpu", 1e-10), ("cpu-e", 3e-10))],
        devices=tuple(Device(name=name, kind="cpu", workers=1) for name in ("cpu", "cpu-e")),
    )
)
TWO_WORKERS = {"STARPU_NCPU": "2", "STARPU_PERF_MODEL_HOMOGENEOUS_CPU": "0"}


@pytest.fixture
def starpu(tmp_path):
    """Run a StarPU program that keeps all of its files under the test's folder."""
    settings = {name: value for name, value in os.environ.items() if "STARPU" not in name}
    settings |= dict.fromkeys(("HOME", "STARPU_HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    settings |= {
        "STARPU_PERF_MODEL_DIR": str(tmp_path / "sampling"),
        "STARPU_HOSTNAME": "box",
        "STARPU_SCHED": "dmda",
        "STARPU_NCPU": "1",
        "STARPU_NOPENCL": "0",
        "STARPU_WORKERS_NOBIND": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }

    def run(*command, **more):
        done = subprocess.run(
            list(map(str, command)),
            env=settings | more,
            text=True,
            capture_output=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


def export(model, tmp_path, **options):
    export_model(model, format="starpu", out=tmp_path / "sampling", host="box", **options)


def histories(tmp_path):
    return {path.name: path.read_text() for path in tmp_path.glob("sampling/codelets/45/*")}


def test_the_display_tool_prints_our_numbers(tmp_path, starpu):
    export(MODEL, tmp_path, tiles=[320])
    shown = starpu("starpu_perfmodel_display", "-s", "chol_model_22")
    (row,) = (line.split() for line in shown.splitlines() if line.startswith("d46431bb"))
    assert int(row[1]) == 3 * 320 * 320 * 4
    assert float(row[3]) == pytest.approx(1e6 * MODEL.predict("sgemm", m=320, n=320, k=320))


@pytest.mark.parametrize(("model", "settings"), [(MODEL, {}), (TWO_CLASSES, TWO_WORKERS)])
def test_cholesky_runs_on_a_tile_never_timed_without_calibrating(tmp_path, starpu, model, settings):
    export(model, tmp_path, tiles=[44])
    before = histories(tmp_path)
    assert "calibrated enough" not in starpu(CHOLESKY, "-size", 176, "-nblocks", 4, **settings)
    assert histories(tmp_path) == before
    # The same check fails for a tile that was not exported.
    assert "calibrated enough" in starpu(CHOLESKY, "-size", 160, "-nblocks", 4, **settings)
    assert histories(tmp_path) != before


def test_the_files_that_starpu_writes_import_with_the_right_shapes(tmp_path, starpu):
    for tile in (24, 40):
        starpu(
            CHOLESKY,
            "-size",
            12 * tile,
            "-nblocks",
            12,
            STARPU_CALIBRATE="1",
            STARPU_HISTORY_MAX_ERROR="100000000",
        )
    imported = import_model(tmp_path / "sampling")
    assert not imported.left_out
    shapes = {e.kernel: [each.shape for each in e.exact] for e in imported.model.file.entries}
    ranks = dict(zip(KERNELS, (1, 2, 2, 3), strict=True))
    assert shapes == {kernel: [(24,) * rank, (40,) * rank] for kernel, rank in ranks.items()}


PROGRAM = r"""
#include <stdio.h>
#include "perfcal_starpu.h"

static void nothing(void *buffers[], void *argument) { (void)buffers; (void)argument; }

static struct starpu_perfmodel model = {
    .type = STARPU_PER_ARCH, .arch_cost_function = perfcal_starpu_sgemm, .symbol = "ours"};
static struct starpu_codelet gemm = {
    .cpu_funcs = {nothing}, .nbuffers = 3, .modes = {STARPU_R, STARPU_R, STARPU_RW},
    .model = &model};

int main(void)
{
    static float a[30 * 70], b[50 * 70], c[30 * 50];
    starpu_data_handle_t handles[3];
    if (starpu_init(NULL)) return 1;
    starpu_matrix_data_register(&handles[0], 0, (uintptr_t)a, 30, 30, 70, sizeof *a);
    starpu_matrix_data_register(&handles[1], 0, (uintptr_t)b, 50, 50, 70, sizeof *b);
    starpu_matrix_data_register(&handles[2], 0, (uintptr_t)c, 30, 30, 50, sizeof *c);
    struct starpu_task *task = starpu_task_create();
    task->cl = &gemm;
    for (int i = 0; i < 3; i++) task->handles[i] = handles[i];
    for (unsigned worker = 0; worker < starpu_worker_get_count(); worker++) {
        struct starpu_perfmodel_arch *arch = starpu_worker_get_perf_archtype(worker, 0);
        printf("expected %.17g\n", starpu_task_expected_length(task, arch, 0));
    }
    if (starpu_task_submit(task) || starpu_task_wait_for_all()) return 1;
    for (int i = 0; i < 3; i++) starpu_data_unregister(handles[i]);
    starpu_shutdown();
    return 0;
}
"""


def test_a_program_schedules_with_the_cost_functions(tmp_path, starpu):
    require("gcc")
    export(TWO_CLASSES, tmp_path)
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "starpu-1.3"], text=True)
    (tmp_path / "main.c").write_text(PROGRAM)
    command = ["gcc", "-Wall", "-Wextra", "-Werror", "-Isampling", "main.c", "-o", "main", "-lm"]
    subprocess.run([*command, *flags.split()], cwd=tmp_path, check=True)
    lines = starpu(tmp_path / "main", **TWO_WORKERS).splitlines()
    found = [float(line.split()[1]) for line in lines if line.startswith("expected")]
    shape = {"m": 30, "n": 50, "k": 70}
    expected = [1e6 * TWO_CLASSES.predict("sgemm", device=d, **shape) for d in ("cpu", "cpu-e")]
    assert found == pytest.approx(expected, rel=1e-9)
