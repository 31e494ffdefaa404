import contextlib
import shutil

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings

from perfcal import export_model, import_model
from perfcal.formats.starpu.codelet_file import DamagedFile, read_codelet_file
from perfcal.formats.starpu.dimensions import ShapeRecovery
from perfcal.formats.starpu.symbols import KNOWN, Buffer, absorb, footprint
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import Device, Term
from support.damage import damaged
from support.made_up import entry, model_file

TERMS = (Term(coefficient=1e-10, factors=parse_monomial("m*n*n")),)
UNUSED = "0 0 0 0 nan nan 0 0 0\n-nan NaN nan\n"
TILE_320 = "d46431bb 1228800 0 {} 10 1 1 {}\n"


def block(kind, number, *lines, version=45):
    head = f"1\n{kind}\n{number}\n1\n1\n{len(lines)}\n"
    return head + UNUSED + "0\n" * (version == 45) + "".join(lines)


GEMM_FILE = (
    "# version\n45\n4\n"
    + block(0, 0, TILE_320.format(3000, 20), "12345678 1228800 0 5 0 1 1 10\n")
    + block(1, 0, TILE_320.format(100, 30))
    + block(1, 1, TILE_320.format(120, 10))
    + block(2, 0, TILE_320.format(500, 10))
)
BUS = {
    "config": "#\n8 # Number of CPUs\n2 # Number of NUMA nodes\n2 # Number of CUDA devices\n",
    "bandwidth": "# to\n0 1 6000 5000 nan\n1 0 1 1 nan\n6500 1 0 3000 nan\n5500 1 3100 0 nan\n",
    "latency": "# to\n0 1 10 11 nan\n1 0 1 1 nan\n12 1 0 24 nan\n13 1 25 0 nan\n",
}


def sampling(root, files, host="box"):
    for name, text in files.items():
        path = root / (f"bus/{host}.{name}" if name in BUS else f"codelets/45/{name}.{host}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


def test_footprints_are_those_of_starpu():
    assert absorb(1, 0) == 0xFC93054A
    assert footprint([Buffer(320, 320)] * 3, 4) == 0xD46431BB
    assert footprint([Buffer(320, 320)] * 3, 4, interface=9) == 0x84E38FF9
    assert footprint([Buffer(960, 3840), Buffer(3840, 960), Buffer(960, 960)], 4) == 0x492BEED5


@pytest.mark.parametrize(
    ("name", "flags", "dims"),
    [
        ("dgemm", {"transa": "T", "transb": "N"}, {"m": 311, "n": 47, "k": 128}),
        ("zgemm", {"transa": "N", "transb": "N"}, {"m": 1600, "n": 1, "k": 1600}),
        ("strsm", {"side": "L"}, {"m": 300, "n": 7}),
        ("dtrsm", {"side": "R"}, {"m": 300, "n": 7}),
        ("cherk", {"trans": "T"}, {"n": 90, "k": 33}),
        ("dpotrf", {}, {"n": 777}),
        ("dtpmqrt", {}, {"m": 1600, "n": 1600, "k": 1600, "l": 0, "ib": 48}),
    ],
)
def test_a_shape_is_recovered_from_size_and_footprint(name, flags, dims):
    symbol, itemsize = KNOWN[name], {"s": 4, "d": 8, "c": 8, "z": 16}[name[0]]
    buffers = symbol.layout.buffers(symbol.variant | flags, **dims)
    size = itemsize * sum(each.nx * each.ny for each in buffers)
    hashed = footprint(buffers, itemsize)
    assert name != "dtpmqrt" or hashed == 0x6D2B5F8A
    assert ShapeRecovery().call(symbol, size, hashed).dims == dims
    assert ShapeRecovery().call(symbol, size, hashed ^ 1) is None


def test_a_folder_gives_exact_times_workers_and_links(tmp_path, cli):
    files = {"chol_model_22": GEMM_FILE, "chol_model_21": "45\n1\n1\n0\nx\n", "mine": GEMM_FILE}
    done = cli("import", sampling(tmp_path, files | BUS), "--out", tmp_path / "out", "--json")
    model = load_model(tmp_path / "out")
    assert model.predict("sgemm", m=320, n=320, k=320) == pytest.approx(3000e-6)
    assert model.predict("sgemm", m=640, n=640, k=640) == pytest.approx(8 * 3000e-6, rel=0.01)
    pooled = model.estimate("sgemm", device="cuda", m=320, n=320, k=320)
    assert pooled.seconds == pytest.approx(105e-6)
    assert pooled.high == pytest.approx(105e-6 + 1.645e-6 * (100 + 75) ** 0.5)
    assert model.predict("ssyrk", n=320, k=320) == pytest.approx(3000e-6)
    assert any("gemm's times stand in" in str(each["warnings"]) for each in done.json["read"])

    devices = [(each.name, each.workers, each.memories) for each in model.file.devices]
    assert devices == [("cpu", 6, ("host",)), ("cuda", 2, ("cuda0", "cuda1"))]
    assert len(model.file.links) == 6
    link = model.link("cuda1", "cuda0")
    assert (link.latency, link.bandwidth) == pytest.approx((25e-6, 3.1e9))

    left_out = [
        (each["source"].rpartition("/")[2], each["places"], each["cause"])
        for each in done.json["left_out"]
    ]
    assert [each[:2] for each in left_out] == [
        ("chol_model_21.box", [5]),
        ("chol_model_22.box", [14]),
        ("chol_model_22.box", [44]),
        ("mine.box", []),
    ]
    for (_, _, cause), words in zip(
        left_out, ["damaged", "unknown shape", "neither", "--symbols mine="], strict=True
    ):
        assert words in cause


def test_a_single_file_with_a_symbol_of_the_users_own(tmp_path):
    path = sampling(tmp_path, {"mine": GEMM_FILE.replace("\n", "\r\n")}) / "codelets/45/mine.box"
    model = import_model(path, symbols={"mine": "sgemm"}).model
    assert model.predict("sgemm", m=320, n=320, k=320) == pytest.approx(3000e-6)
    with pytest.raises(InputError, match="buffers of 'fft' are not known"):
        import_model(path, symbols={"mine": "fft"})


def test_several_hosts_are_listed_and_never_mixed(tmp_path, cli):
    for host in ("box", "other-1"):
        sampling(tmp_path, {"chol_model_22": GEMM_FILE}, host)
    command = ["import", tmp_path, "--out", tmp_path / "out"]
    assert "--host: box, other-1" in cli(*command).err
    assert not (tmp_path / "out").exists()
    assert cli(*command, "--host", "box").status == 0
    assert "other hardware" in cli(*command, "--host", "other-1").err
    assert not [each for each in command[-1].glob("*.*") if "box" in each.read_text()]


@pytest.mark.parametrize(
    "text",
    [
        "44\n1\n" + block(0, 0, TILE_320.format(3000, 20), version=44),
        f"42\n1\n1\n1\n1\n{UNUSED}d46431bb 1228800 3000 10 1 1 20\n0\n0\n0\n0\n",
    ],
)
def test_older_formats_read_the_same(tmp_path, text):
    model = import_model(sampling(tmp_path, {"chol_model_22": text})).model
    assert model.predict("sgemm", m=320, n=320, k=320) == pytest.approx(3000e-6)


def test_times_of_the_launch_alone_are_pointed_out(tmp_path):
    text = "45\n1\n" + block(1, 0, "24c84a50 11059200 0 1.5 0 1 1 10\n")
    imported = import_model(sampling(tmp_path, {"chol_model_gemm": text}))
    (remark,) = imported.suspect
    assert "line 12: an impossible rate: only the launch" in str(remark)
    assert "only the launch" in imported.read[0].warnings[0]


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=damaged(GEMM_FILE), config=damaged(BUS["config"]), rates=damaged(BUS["bandwidth"]))
def test_damaged_files_give_a_valid_model_or_a_message(tmp_path, text, config, rates):
    sampling(tmp_path, BUS | {"chol_model_gemm": text, "config": config, "bandwidth": rates})
    with contextlib.suppress(InputError):
        file = import_model(tmp_path).model.file
        assert msgspec.json.decode(msgspec.json.encode(file), type=type(file)).entries


FAMILIES = ("potrf", "trsm", "syrk", "gemm")
DIMS = {"potrf": "n", "trsm": "mn", "syrk": "nk", "gemm": "mnk"}


def machine(letter, slopes, devices=None):
    entries = [
        entry(letter + family, device, slope=slope * (1 + number))
        for number, family in enumerate(FAMILIES)
        for device, slope in slopes.items()
    ]
    return Model(model_file(entries, **({"devices": devices} if devices else {})))


@pytest.mark.parametrize(
    ("letter", "symbols"),
    [("s", None), ("d", None), ("d", "chameleon"), ("z", {f: f"z{f}" for f in FAMILIES})],
)
def test_export_then_import_gives_the_same_predictions(tmp_path, letter, symbols):
    model = machine(letter, {"cpu": 1e-10, "cuda": 1e-12})
    export_model(model, format="starpu", out=tmp_path, tiles=[96, 333], symbols=symbols)
    imported = import_model(tmp_path, symbols=symbols if letter == "z" else None)
    assert [each.cause[:6] for each in imported.left_out] == ["absent"]
    for each in model.file.entries:
        call = dict.fromkeys(each.dims, (96, 333)) | {"device": each.device}
        expected = model.predict(each.kernel, **call)
        assert imported.model.predict(each.kernel, **call) == pytest.approx(expected, rel=1e-9)


def test_six_fast_and_eight_slow_cores_export_as_two_classes(tmp_path):
    devices = (
        Device(name="cpu-e", kind="cpu", workers=8),
        Device(name="cpu", kind="cpu", workers=6),
    )
    model = machine("s", {"cpu": 1e-10, "cpu-e": 3e-10}, devices)
    notes = export_model(model, format="starpu", out=tmp_path, host="box", tiles=[100]).notes
    assert "0 to 5 are cpu, 6 to 13 are cpu-e" in notes[-1]
    blocks = read_codelet_file(tmp_path / "codelets/45/chol_model_11.box")
    assert [each.workers[0].id for each in blocks] == list(range(14))
    assert [each.histories[0].mean for each in blocks] == pytest.approx([101] * 6 + [301] * 8)
    again = import_model(tmp_path).model
    assert {each.name: each.workers for each in again.file.devices} == {"cpu": 6, "cpu-e": 8}
    assert again.predict("spotrf", device="cpu-e", n=100) == pytest.approx(301e-6)

    one = tmp_path / "one"
    export_model(model, format="starpu", out=one, host="box", tiles=[100], device="cpu-e")
    (only,) = read_codelet_file(one / "codelets/45/chol_model_11.box")
    assert (only.workers[0].id, only.histories[0].mean) == (0, pytest.approx(301))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "../up"}, "--host"),
        ({"tiles": [0]}, "--tiles"),
        ({"symbols": {"../x": "sgemm"}}, "a symbol has letters"),
        ({"symbols": "plasma"}, "cholesky, chameleon"),
        ({"symbols": {"x": "zgemm"}}, "no symbol stands for"),
        ({"device": "cuda"}, "no device 'cuda'"),
    ],
)
def test_a_bad_export_writes_nothing(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export_model(machine("s", {"cpu": 1e-10}), format="starpu", out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_every_published_file_parses_but_the_damaged_one(shared_data):
    paths = list(shared_data.glob("*/sampling/codelets/*/*"))
    failed = []
    for path in paths:
        try:
            read_codelet_file(path)
        except DamagedFile:
            failed.append(path.name)
    assert len(paths) > 100
    assert failed == ["starpu_dlu_lu_model_22.idgraf"]


def test_mirage_imports_as_a_machine_that_can_run_cholesky(shared_data):
    folder = shared_data / "starpu-1.3/sampling"
    imported = import_model(folder, host="mirage")
    model = imported.model
    assert not imported.left_out
    assert {each.name: each.workers for each in model.file.devices} == {"cpu": 9, "cuda": 3}
    assert len(model.file.links) == 12
    for family, symbol in zip(FAMILIES, ("11", "21", "22", "22"), strict=True):
        cpu = read_codelet_file(folder / f"codelets/45/chol_model_{symbol}.mirage")
        (histories,) = (each.histories for each in cpu if each.workers[0].type == 0)
        largest = max(histories, key=lambda each: each.size)
        seconds = model.predict(f"s{family}", **dict.fromkeys(DIMS[family], 960))
        assert seconds == pytest.approx(largest.mean * 1e-6)


@pytest.mark.parametrize("host", ["mirage", "sirocco-v100", "sirocco-a100"])
def test_chameleon_shapes_are_all_recovered(shared_data, host):
    imported = import_model(shared_data / "chameleon/sampling", host=host)
    assert not [each for each in imported.left_out if "unknown shape" in each.cause]
    launches = {
        each.source.rpartition("/")[2][:5] for each in imported.suspect if "launch" in each.cause
    }
    expected = {letter + family for letter in "sd" for family in ("gemm", "syrk", "trsm")}
    assert launches == (expected if host == "sirocco-a100" else set())


def test_a_damaged_published_file_is_named_with_its_line(shared_data, tmp_path, cli):
    shutil.copy(
        shared_data / "starpu-1.3/sampling/codelets/45/starpu_dlu_lu_model_22.idgraf", tmp_path
    )
    refused = cli("import", tmp_path / "starpu_dlu_lu_model_22.idgraf", "--out", tmp_path / "out")
    assert refused.status == 2
    assert "idgraf, line " in refused.err


@pytest.mark.parametrize(("kind", "noun"), [(1, "GPUs"), (0, "CPUs")])
@pytest.mark.parametrize("odd", [12000, 20])
def test_workers_that_disagree_with_most_samples_are_named_and_not_pooled(
    tmp_path, kind, noun, odd
):
    lines = [TILE_320.format(2000, 3000)] * 2 + [TILE_320.format(odd, 30)] * 3
    text = "45\n5\n" + "".join(block(kind, number, line) for number, line in enumerate(lines))
    imported = import_model(sampling(tmp_path, {"chol_model_22": text}))
    device = "cuda" if kind else "cpu"
    assert imported.model.predict("sgemm", device=device, m=320, n=320, k=320) == pytest.approx(
        2000e-6
    )
    (remark,) = [each for each in imported.suspect if "disagree" in each.cause]
    assert f"{noun} 2, 3, 4 disagree" in remark.cause
    assert "in 90 samples" in remark.cause


@pytest.mark.parametrize("workspace", [384 * 33, 2 * 32 * 384, 3 * 32 * 384])
def test_qr_is_exported_and_recovered_with_each_workspace_of_chameleon(tmp_path, workspace):
    dims = ("m", "n", "ib")
    geqrt = entry("dgeqrt", "cpu", dims=dims, range=dict.fromkeys(dims, (8, 1024)), terms=TERMS)
    export_model(
        Model(model_file([geqrt])), format="starpu", out=tmp_path, symbols="chameleon", host="h"
    )
    (cpu,) = read_codelet_file(tmp_path / "codelets/45/dgeqrt.h")
    hashed = footprint([Buffer(384, 384), Buffer(32, 384), Buffer(workspace, 1, True)], 8)
    (found,) = [each for each in cpu.histories if each.footprint == hashed]
    call = ShapeRecovery().call(KNOWN["dgeqrt"], found.size, hashed)
    assert (call.variant, call.dims) == ({}, {"m": 384, "n": 384, "ib": 32})


def test_a_tile_and_one_column_give_no_constant(tmp_path):
    def line(n, microseconds):
        buffers = [Buffer(1600, 1600), Buffer(n, 1600), Buffer(1600, n)]
        size = 8 * sum(each.nx * each.ny for each in buffers)
        return f"{footprint(buffers, 8):08x} {size} 0 {microseconds} 10 1 1 100\n"

    text = "45\n1\n" + block(0, 0, line(1, 5000), line(1600, 180000))
    model = import_model(sampling(tmp_path, {"dgemm": text})).model
    assert model.predict("dgemm", m=8, n=8, k=8) < 2e-6
    assert model.predict("dgemm", m=1599, n=1599, k=1599) == pytest.approx(0.18, rel=0.01)
    assert model.predict("dgemm", m=1599, n=1, k=1599) == pytest.approx(0.005, rel=0.01)
