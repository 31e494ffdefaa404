"""What a release offered is still there. Additions pass. Never change a file under `frozen/`.

To record a new release: `python tests/test_released_interface.py tests/frozen/vN/interface.json`.
"""

import inspect
import json
import runpy
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import typer

import perfcal
import perfcal_runtime
from perfcal_runtime import RW, Policy, Runtime, codelet, linalg

FROZEN = Path(__file__).resolve().parent / "frozen"
RELEASES = sorted(FROZEN.glob("*/interface.json"))
EXAMPLE = FROZEN.parents[1] / "calibrations" / "example"
MODULES = ("perfcal", "perfcal_runtime", "perfcal_runtime.linalg")
CONSTRUCTED = ("Runtime", "Policy", "Codelet")
REQUIRED, OPAQUE = "<required>", "<an object>"

RUN = "workload shape precision tile policy workers gflops"
STATISTICS = "seconds tasks kernels bytes_moved links idle_seconds"
SIMULATION = f"{STATISTICS} low high lower_bound_seconds limited_by"
KEY = "kernel variant device"
ERRORS = "median_error p95_error noise p95_noise samples shapes"
# By the way in which a user gets each object, since the names of most classes are not public.
DOCUMENTED = {
    "Runtime": "register unregister partition join acquire release submit wait mark statistics"
    " save_samples close __enter__ __exit__",
    "Runtime.statistics()": STATISTICS,
    "Codelet": "name modes dims flags sizes inputs valid flops terms check cost implement __call__",
    "Handle": "shape dtype",
    "Task": "done result name priority runs_on seconds transfer_seconds prefetch",
    "Policy": "start push pop finished flush review review_seconds",
    "a policy's worker": "name device",
    "Model": "predict estimate file",
    "Model.estimate()": "seconds low high extrapolated",
    "Model.file": "version created fingerprint devices links entries notes",
    "Model.file.fingerprint": "hardware libraries",
    "Model.file.devices[]": "name kind workers hardware memories memory_bytes dispatch_seconds"
    " launch_seconds task_seconds submit_seconds copy_bandwidth mean_over_median",
    "Model.file.links[]": "source target latency bandwidth pinned",
    "Model.file.entries[]": f"{KEY} dims terms corrections floor exact range interval error noise"
    " samples shapes peak_flops conditions seed source warnings",
    "TiledMatrix": "from_array from_function to_array tiles free shape dtype tile",
    "QR": "r shape dtype tile free",
    "SparseFactor": "solve shape dtype nnz replaced_pivots",
    "perfcal_runtime.simulate()": SIMULATION,
    "calibrate()": "predict estimate file measured report nodes",
    "validate()[]": f"{KEY} {ERRORS} ratio shape_error p95_shape_error coverage verdict",
    "compare()": "changes sides differences left_out warnings regressions",
    "compare().changes[]": f"{KEY} old new old_device ratio low high significant range shapes"
    " drift_known regions",
    "export_model()": "files notes",
    "fit_tables()": "model summaries left_out",
    "fit_tables().summaries[]": f"{KEY} {ERRORS} gflops formula warnings",
    "import_model()": "model format read left_out suspect",
    "list_devices()[]": "device workers hardware threads memories memory_bytes kernels",
    "predict()[]": "kernel device seconds low high extrapolated",
    "run()": f"{RUN} seconds predicted_seconds residual tolerance passed tasks kernels bytes_moved",
    "simulate()": f"{RUN} {SIMULATION}",
    "tune()": "tile policy seconds",
}


class Watching(Policy):
    """Written to the documented contract alone."""

    def start(self, workers, now):
        self.ready, self.worker = [], workers[0]

    def push(self, task):
        self.ready.append(task)

    def pop(self, worker):
        return self.ready.pop() if self.ready else None


def specimens(folder):
    """One of each object in `DOCUMENTED`."""

    @codelet(modes=(RW,))
    def clear(x):
        x[...] = 0

    def program(rt):
        rt.submit("dtrsm", rt.register(shape=(8, 8)), rt.register(shape=(8, 8)))

    one, policy = {"cpu": 1}, Watching()
    with Runtime(EXAMPLE, workers=one, policy=policy) as rt:
        handle = rt.register(np.ones(4))
        found = {
            "Handle": handle,
            "Task": rt.submit(clear, handle),
            "TiledMatrix": linalg.TiledMatrix.from_array(rt, np.eye(4), tile=4),
            "QR": linalg.qr(rt, np.eye(4), tile=4),
            "SparseFactor": linalg.sparse_factor(rt, scipy.sparse.csr_array(np.eye(4))),
            "Runtime.statistics()": rt.statistics(),
        }
    model = perfcal_runtime.load_model(FROZEN / "v1")
    measuring = {"kernels": "dgemm", "budget": 1, "workers": one, "quiet": True}
    calibration = perfcal.calibrate(out=folder / "new", max_size=64, report=False, **measuring)
    comparison = perfcal.compare(calibration.folder, calibration.folder)
    exported = perfcal.export_model(EXAMPLE, format="pastix", out=folder / "pastix")
    fitted = perfcal.fit_tables(FROZEN / "v1" / "samples.csv")
    problem = {"size": 128, "model": EXAMPLE, "workers": one}
    sizes = {"m": 8, "n": 8, "k": 8}
    return found | {
        "Runtime": rt,
        "Codelet": clear,
        "Policy": Policy,
        "a policy's worker": policy.worker,
        "Model": model,
        "Model.estimate()": calibration.estimate("dgemm", **sizes),
        "Model.file": model.file,
        "Model.file.fingerprint": model.file.fingerprint,
        "Model.file.devices[]": model.file.devices[0],
        "Model.file.links[]": model.file.links[0],
        "Model.file.entries[]": model.file.entries[0],
        "perfcal_runtime.simulate()": perfcal_runtime.simulate(program, EXAMPLE),
        "calibrate()": calibration,
        "validate()[]": perfcal.validate(calibration, **measuring)[0],
        "compare()": comparison,
        "compare().changes[]": comparison.changes[0],
        "export_model()": exported,
        "fit_tables()": fitted,
        "fit_tables().summaries[]": fitted.summaries[0],
        "import_model()": perfcal.import_model(folder / "pastix" / "perf.h"),
        "list_devices()[]": perfcal.list_devices()[0],
        "predict()[]": perfcal.predict(EXAMPLE, "dgemm", sizes)[0],
        "run()": perfcal.run("cholesky", tile=64, **problem),
        "simulate()": perfcal.simulate("cholesky", tile=64, **problem),
        "tune()": perfcal.tune("cholesky", tiles=[64], **problem),
    }


def simple(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(value, Path):
        return value.as_posix()
    if isinstance(value, tuple | list):
        return [simple(each) for each in value]
    return value if isinstance(value, str | int | float | None) else OPAQUE


def parameters(function):
    described = {}
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(listed):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            name = "*" if each.kind is each.VAR_POSITIONAL else "**"
            described[name] = {"kind": each.kind.name}
        else:
            described[each.name] = {"kind": each.kind.name, "default": simple(each.default)}
        if each.kind <= each.VAR_POSITIONAL:
            described["*" if each.kind is each.VAR_POSITIONAL else each.name]["position"] = position
    return described


def describe(value, constructed=False):
    if inspect.isroutine(value) or constructed:
        return {"parameters": parameters(value)}
    if inspect.isclass(value):
        return {"bases": [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]}
    return {}


def command_line():
    """The commands as `python -m perfcal` builds them."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as called:
        runpy.run_module("perfcal", run_name="__main__")
    root = typer.main.get_command(called.call_args.args[0])
    commands = {"perfcal": root} | {f"perfcal {name}": each for name, each in root.commands.items()}
    return {f"$ {name}": {"parameters": options(each)} for name, each in commands.items()}


def options(command):
    described, position = {}, 0
    for each in command.params:
        facts = {"default": REQUIRED if each.required else simple(each.default)}
        if each.multiple or each.nargs == -1:
            facts["repeats"] = True
        if each.param_type_name == "argument":
            position += 1
            described[f"argument {position}"] = facts | {"name": each.name}
        else:
            facts["kind"] = "flag" if each.is_flag else "option"
            described |= dict.fromkeys([*each.opts, *each.secondary_opts], facts)
    return described


def interface(folder):
    described = command_line()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            described[f"{module.__name__}.{name}"] = describe(value, name in CONSTRUCTED)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", perfcal_runtime.ModelWarning)
        objects = specimens(folder)
    for label, names in DOCUMENTED.items():
        for name in names.split():
            if hasattr(objects[label], name):
                described[f"{label}: {name}"] = describe(getattr(objects[label], name))
    return described


def breaks(released, current):
    """A line for each change that could stop a user's program from working as it did."""
    for name, was in released.items():
        if name not in current:
            yield f"{name} was removed or renamed"
            continue
        now = current[name]
        for base in set(was.get("bases", ())) - set(now.get("bases", ())):
            yield f"{name} is no longer a subclass of {base}"
        if "parameters" in was and "parameters" not in now:
            yield f"{name} is no longer a function"
        elif "parameters" in was:
            for change in parameter_breaks(was["parameters"], now["parameters"]):
                yield f"{name}: {change}"
        elif "parameters" in now and "bases" not in was:
            yield f"{name} became a function"


def parameter_breaks(released, current):
    for name, was in released.items():
        if name not in current:
            yield f"{name} was removed or renamed"
            continue
        for fact, old in was.items():
            new = current[name].get(fact)
            looser = old == REQUIRED or (fact, new) == ("kind", "POSITIONAL_OR_KEYWORD")
            if new != old and not looser:
                yield f"the {fact} of {name} was {old!r} and is {new!r}"
    for name, now in current.items():
        if name not in released and now.get("default") == REQUIRED:
            yield f"{name} is new and required"


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_everything_released_is_still_offered(release, tmp_path):
    found = list(breaks(json.loads(release.read_text()), interface(tmp_path)))
    assert not found, "the released interface is broken:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("later", "complaint"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, new=0, *, newer=0, c=2: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda a, b=1: 0, "c was removed or renamed"),
        (lambda x, b=1, *, c=2: 0, "a was removed or renamed"),
        (lambda a, new=0, b=1, *, c=2: 0, "the position of b was 1 and is 2"),
        (lambda a, *, b=1, c=2: 0, "the kind of b"),
        (lambda a, b, *, c=2: 0, "the default of b was 1 and is '<required>'"),
        (lambda a, b=1, *, c=3: 0, "the default of c was 2 and is 3"),
        (lambda a, b=1, *, c=2, new: 0, "new is new and required"),
        (7, "no longer a function"),
    ],
)
def test_additions_pass_and_other_changes_are_named(later, complaint):
    released = {"f": describe(lambda a, b=1, *, c=2: 0)}
    found = "\n".join(breaks(released, {"f": describe(later), "g": {}}))
    assert complaint in found if complaint else not found


def test_a_lost_command_or_flag_is_named():
    released, current = command_line(), command_line()
    del current["$ perfcal tune"], current["$ perfcal calibrate"]["parameters"]["--resume"]
    assert set(breaks(released, current)) == {
        "$ perfcal tune was removed or renamed",
        "$ perfcal calibrate: --resume was removed or renamed",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        items = interface(Path(scratch)).items()
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(facts)}" for name, facts in items)
    Path(sys.argv[1]).write_text(f"{{\n{lines}\n}}\n")
