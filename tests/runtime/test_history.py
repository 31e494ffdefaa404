"""What a run learns about users' codelets: whose history it is, and of which variant."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import perfcal
from perfcal_runtime import Model, R, Runtime, codelet, devices
from perfcal_runtime.codelets import variant
from perfcal_runtime.perfmodel import history
from support.made_up import entry, model_file

FROZEN = Path(__file__).parents[1] / "frozen"
STEP = "def step(x):\n    return [each in {'a', 'b'} for each in 'abc']"


def here():
    return devices.fingerprint(devices.plan_workers({"cpu": 1}))


def stored_path():
    return history.history_path(here())


def stored():
    return json.loads(stored_path().read_text())["entries"]


def run_step(source, file):
    """Run the `step` of a program, and give what was predicted for its first task."""
    program = {"__file__": file} if file else {}
    exec(source, program)
    step = codelet(modes=(R,))(program["step"])
    with Runtime(workers={"cpu": 1}) as rt:
        handle = rt.register(np.zeros(1))
        known = rt.submit(step, handle).predicted
        for _ in range(5):
            rt.submit(step, handle)
    return known


def seconds_of_step(source, file):
    """Run a program's `step`, store 7 s as its time, and give what was predicted at first."""
    before = {each["origin"] for each in stored()} if stored_path().exists() else set()
    predicted = run_step(source, file)
    entries = stored()
    for each in entries:
        if each["origin"] not in before:
            each["shapes"][0]["seconds"] = [7.0] * 3
    stored_path().write_text(json.dumps({"version": 2, "entries": entries}))
    return predicted


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((STEP, "a.py"), (STEP, "b.py")),
        ((STEP, "a.py"), (STEP.replace("abc", "abcd"), "a.py")),
        ((STEP, None), ("def step(x): pass", None)),
    ],
    ids=["another file", "edited", "no file"],
)
def test_one_programs_step_does_not_predict_anothers(first, second):
    assert seconds_of_step(*first) < 1
    assert seconds_of_step(*second) < 1
    assert seconds_of_step(*first) == seconds_of_step(*second) == 7


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_entries_survive_a_save_and_only_new_functions_are_limited(version, monkeypatch):
    monkeypatch.setattr(history, "STORED_FUNCTIONS", 2)
    stored_path().parent.mkdir()
    shutil.copy(FROZEN / version / "history.json", stored_path())
    old = stored()
    run_step(STEP, "a.py")
    assert stored()[:-1] == [{"origin": ""} | each for each in old]
    for name in "bc":
        run_step(STEP, name)
    assert [each["kernel"] for each in stored()] == [old[0]["kernel"], "step", "step"]


def test_the_second_format_predicts_a_built_in_kernel():
    stored_path().parent.mkdir()
    shutil.copy(FROZEN / "v2/history.json", stored_path())
    with Runtime(workers={"cpu": 1}) as rt:
        task = rt.submit("dpotrf", rt.register(np.eye(4, order="F")))
    assert task.predicted == 0.25


@pytest.mark.parametrize(
    ("listed", "value", "text"),
    [
        (("1", "2", "4"), 4, "4"),
        (("1", "2", "4"), np.float32(2), "2"),
        (("1", "2", "4"), 8, "8"),
        (("0.5", "1.0"), 1, "1.0"),
        (("False", "True"), True, "True"),
        (("1", "-1"), -1, "-1"),
        (("1", "0"), -2.5, "1"),
    ],
)
def test_a_flags_value_selects_the_variant_that_lists_it(listed, value, text):
    kernel = codelet(modes=(), flags={"flag": listed})(lambda flag: None)
    assert variant(kernel, {"flag": value}) == {"flag": text}


def test_each_radix_has_its_own_cost():
    fft = codelet(modes=(R,), name="fft", dims=("n",), flags={"radix": ("1", "2", "4")})(
        lambda x, radix: radix
    )
    entries = [entry("fft", variant={"radix": str(r)}, slope=1e-6 * r, fixed=0) for r in (1, 2, 4)]
    model = Model(model_file(entries, fingerprint=here()))
    for radix in (1, 2, 4):
        with Runtime(model, workers={"cpu": 1}) as rt:
            task = rt.submit(fft, rt.register(shape=64), args={"radix": radix})
        assert task.result() == radix
        assert task.estimate.prior() == pytest.approx(64e-6 * radix)


def test_a_negative_flag_is_saved_and_fitted_as_it_is(tmp_path):
    shift = codelet(modes=(R,), name="shift", dims=("n",), flags={"sign": ("1", "-1", "-x")})(
        lambda x, sign: np.sort(x)
    )
    with Runtime(workers={"cpu": 1}) as rt:
        for n in (1000, 2000, 4000, 8000):
            handle = rt.register(np.zeros(n))
            for sign in [1, -1, "-x"] * 4:
                rt.submit(shift, handle, args={"sign": sign})
        rt.wait()
        rt.save_samples(tmp_path / "run.csv")
    perfcal.fit_tables([tmp_path / "run.csv"], kernel=shift, out=tmp_path / "fitted")
    entries = json.loads((tmp_path / "fitted/model.json").read_text())["entries"]
    assert sorted(each["variant"]["sign"] for each in entries) == ["-1", "-x", "1"]
