"""docs/architecture.md is true: its layers, and its recipes for a kernel and a kind of device."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = {"perfcal": "perfcal", "perfcal_runtime": "runtime/perfcal_runtime"}


def documented_layers(folder):
    """The row of the page's table in which each module or subpackage stands."""
    page = (ROOT / "docs/architecture.md").read_text()
    rows = page.partition(f"| `{folder}/` | Job |\n|---|---|\n")[2].partition("\n\n")[0]
    return {
        name: layer
        for layer, row in enumerate(rows.splitlines())
        for name in re.findall(r"`(\w+)", row.split("|")[1])
    }


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


@pytest.mark.parametrize(("package", "folder"), PACKAGES.items())
def test_each_part_imports_only_from_the_rows_above_it(package, folder):
    layers = documented_layers(folder)
    upward = []
    for path in (ROOT / folder).rglob("*.py"):
        part = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
        for node in nodes(path, ast.ImportFrom) if not part.startswith("__") else ():
            for alias in node.names:
                top, used, *_ = f"{node.module}.{alias.name}".split(".")
                if top == package and used != part and layers[used] >= layers[part]:
                    upward.append(f"{path.name} imports {node.module}")
                assert (package, top) != ("perfcal_runtime", "perfcal"), path
    assert not upward


def test_a_class_name_means_one_thing():
    paths = [path for folder in PACKAGES.values() for path in (ROOT / folder).rglob("*.py")]
    counts = Counter(node.name for path in paths for node in nodes(path, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


WITHOUT_EXTRAS = """
import importlib, sys
sys.modules.update(dict.fromkeys("cupy cupyx dask distributed openpyxl pyarrow pymetis".split()))
for name in sys.argv[1:]:
    importlib.import_module(name)
"""


def test_only_the_cluster_modules_need_an_extra_to_be_imported():
    modules = [
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
        for package, folder in PACKAGES.items()
        for path in (ROOT / folder).rglob("*.py")
        if not {"cluster", "dask"} & {*path.relative_to(ROOT).parts} and "__" not in path.name
    ]
    assert "perfcal.measure.processes" in modules
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_EXTRAS, *modules], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


NEW_KERNEL = """
from perfcal_runtime.codelets import RW, OperandSpec
from perfcal_runtime.devices import current_backend
from perfcal_runtime.kernels.define import define
from perfcal_runtime.kernels.checks import relative_error, triangle


def lauum(precision):
    name, dtype = f"{precision.letter}lauum", precision.dtype

    def run(a):
        backend = current_backend()
        backend.routines[name](b"L", len(a), *backend.locate(a, dtype, True), RuntimeError)

    def check(before, after):
        lower = triangle(before[0], "L")
        return relative_error(triangle(after[0], "L"), triangle(lower.conj().T @ lower, "L"))

    return define(
        name,
        run,
        (RW,),
        dims="n",
        operands=lambda n: [OperandSpec((n, n), dtype, "dominant")],
        flops=lambda n: n**3 / 3,
        terms=lambda: ["n*n*n"],
        check=check,
    )
"""

NEW_KIND = """
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from perfcal_runtime.devices.base import WorkerSpec
from perfcal_runtime.devices.cpu.backend import CPU


class ToyMemory:
    def capacity(self):
        return 2**30

    def cache_bytes(self):
        return 2**16

    def allocation_unit(self):
        return 1

    def allocate(self, shape, dtype, order):
        return np.empty(shape, dtype, order)

    def copy(self, target, source):
        target[...] = source

    def pinned(self, array):
        return nullcontext()

    def close(self):
        pass


TOY = replace(
    CPU,
    name="toy",
    families=("gemm", "lauum"),
    describe_libraries=lambda spec: "toy 1.0",
    discover=lambda: [WorkerSpec(name="toy0", device="toy", kind="toy", memory="toy0")],
    open_memory=lambda spec: ToyMemory(),
)
"""

USE_BOTH = """
import json
import numpy as np
import perfcal
from perfcal_runtime import Runtime, simulate

workers = {"cpu": 1, "toy": 1}
model = perfcal.calibrate(out="box", kernels="dlauum", workers=workers, budget=3, max_size=64)
perfcal.export_model(model, format="c", out="code")


def program(rt, a):
    rt.submit("dlauum", rt.register(a), on="toy")
    rt.wait()


a = np.array([[1.0, 0.0], [2.0, 3.0]], order="F")
with Runtime(model, workers=workers) as rt:
    program(rt, a)
simulated = simulate(lambda rt: program(rt, a.copy()), model)
entries = sorted(f"{entry.kernel} {entry.device}" for entry in model.file.entries)
print(json.dumps([entries, a.tolist(), rt.statistics().links, simulated.tasks]))
"""


def edit(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))


def test_a_kernel_and_a_kind_of_device_are_added_as_the_page_says(tmp_path):
    runtime = tmp_path / "source/perfcal_runtime"
    shutil.copytree(ROOT / PACKAGES["perfcal_runtime"], runtime)

    signatures = runtime / "devices/signatures.py"
    edit(signatures, "ARGUMENTS = {", 'ARGUMENTS = {"lauum": "uplo n a lda info",')
    (runtime / "kernels/new.py").write_text(NEW_KERNEL)
    listed = runtime / "kernels/__init__.py"
    edit(listed, "\n_DEFINITIONS:", "\nfrom perfcal_runtime.kernels import new\n_DEFINITIONS:")
    edit(listed, "blas3.gemm,", "blas3.gemm, new.lauum,")

    (runtime / "devices/toy.py").write_text(NEW_KIND)
    kinds = runtime / "devices/kinds.py"
    edit(kinds, "\nKINDS:", "\nfrom perfcal_runtime.devices.toy import TOY\nKINDS:")
    edit(kinds, "(CPU, CUDA)", "(CPU, CUDA, TOY)")

    done = subprocess.run(
        [sys.executable, "-c", USE_BOTH],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(runtime.parent), str(ROOT)])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    entries, product, links, simulated = json.loads(done.stdout)
    assert entries == ["dlauum cpu", "dlauum toy"]
    assert product == [[5.0, 0.0], [6.0, 9.0]]
    assert links == {"host->toy0": 32, "toy0->host": 32}
    assert simulated == {"cpu": 0, "toy": 1}
    assert "perfcal_dlauum_toy(" in Path("code/generated_model.h").read_text()
    assert "dlauum" in Path("box/report/index.html").read_text()
