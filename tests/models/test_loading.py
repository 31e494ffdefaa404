import copy
import json
import math

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfcal_runtime.errors import InputError
from perfcal_runtime.models import load_model
from perfcal_runtime.models.loading import MAX_BYTES
from support.timings import model_of

SQUARE = {"coefficient": 1e-9, "factors": [{"dims": ["n"], "power": 2}]}
ENTRY = {
    "kernel": "own",
    "variant": {},
    "device": "cpu",
    "dims": ["n"],
    "terms": [SQUARE],
    "floor": 1e-8,
    "range": {"n": [8, 64]},
    "interval": [0.9, 1.1],
    "region": {"work": {"factors": [{"dims": ["n"], "power": 2}], "low": 64, "high": 4096}},
    "exact": [{"shape": [8], "seconds": 1.0}],
    "corrections": [
        {"features": [SQUARE], "centres": [[0.0]], "weights": [0.0], "range": {"n": [8, 64]}}
    ],
}
DOCUMENT = json.loads(json.dumps(msgspec.to_builtins(model_of().file) | {"entries": [ENTRY]}))
ABSENT = object()


def saved(folder, place=(), value=ABSENT):
    document = parent = copy.deepcopy(DOCUMENT)
    if place:
        for key in place[:-1]:
            parent = parent[key]
        if value is ABSENT:
            del parent[place[-1]]
        else:
            parent[place[-1]] = value
    (folder / "model.json").write_text(json.dumps(document))
    return folder / "model.json"


def places(node, prefix=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield (*prefix, key)
        yield from places(node[key], (*prefix, key))


def test_a_folder_a_file_and_a_model_all_load(tmp_path):
    path = saved(tmp_path)
    model = load_model(str(tmp_path))
    assert model.predict("own", n=10) == pytest.approx(1e-7)
    assert model.folder == tmp_path
    assert load_model(path).file == model.file
    assert load_model(model) is model


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_loads(tmp_path, encoding):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(DOCUMENT, indent=1), encoding=encoding, newline="\r\n")
    assert load_model(path).predict("own", n=8) == 1.0


@pytest.mark.parametrize(
    ("place", "value", "field"),
    [
        (("version",), 999, "`version` is 999"),
        (("version",), "1", "Expected `int`, got `str` - at `$.version`"),
        (("version",), ABSENT, "`version`"),
        (("entries", 0, "terms"), ABSENT, "`terms`"),
        (("entries", 0, "terms", 0, "coefficient"), math.nan, "terms[0].coefficient"),
        (("entries", 0, "terms", 0, "coefficient"), math.inf, "terms[0].coefficient"),
        (("entries", 0, "terms", 0, "factors", 0, "dims"), ["q"], "terms[0].factors"),
        (("entries", 0, "floor"), -1, "entries[0].floor"),
        (("entries", 0, "range"), {"n": [64, 8]}, "entries[0].range"),
        (("entries", 0, "region", "work", "low"), 5000, "region.work` has its bounds"),
        (("entries", 0, "region", "work", "low"), 0, "region.work.low"),
        (("entries", 0, "region", "work", "factors", 0, "dims"), ["q"], "region.work.factors"),
        (("entries", 0, "interval"), [2, 1], "entries[0].interval"),
        (("entries", 0, "exact", 0, "shape"), [1, 2], "exact[0].shape"),
        (("entries", 0, "corrections", 0, "weights"), [], "corrections[0].weights"),
        (("entries",), [ENTRY, ENTRY], "entries[1]"),
    ],
)
def test_a_damaged_model_is_refused_by_file_and_field(tmp_path, place, value, field):
    path = saved(tmp_path, place, value)
    with pytest.raises(InputError) as refusal:
        load_model(tmp_path)
    assert str(path) in str(refusal.value)
    assert field in str(refusal.value)


def test_a_table_is_not_taken_for_a_damaged_model(tmp_path):
    (tmp_path / "samples.csv").write_text("kernel,n,time_s\n")
    with pytest.raises(InputError, match=r"is a table.*perfcal fit"):
        load_model(tmp_path / "samples.csv")


@pytest.mark.parametrize("content", [b"", b'{"version": 1, "cre', b"\xff\x00\xfe", b"[" * 10**5])
def test_what_is_not_json_is_refused(tmp_path, content):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(InputError, match="not valid JSON"):
        load_model(tmp_path)


def test_an_absent_or_huge_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        load_model(tmp_path / "absent")
    with pytest.raises(InputError, match=r"holds no model\.json"):
        load_model(tmp_path)
    with (tmp_path / "model.json").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="at most 64 MB"):
        load_model(tmp_path)


@settings(
    derandomize=True, max_examples=300, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    place=st.sampled_from(list(places(DOCUMENT))),
    value=st.one_of(
        st.sampled_from([ABSENT, None, [], {}, -1, 0, 8, 1e30, -1e30]),
        st.integers(),
        st.floats(),
        st.text(max_size=3),
    ),
)
def test_any_damage_is_refused_or_leaves_positive_times(tmp_path, place, value):
    try:
        model = load_model(saved(tmp_path, place, value))
    except InputError as refusal:
        assert "model.json" in str(refusal)
        return
    for entry in model.file.entries:
        for n in (0, 10, 2**53):
            assert 0 < model.predict(entry.kernel, device=entry.device, n=n) < math.inf
