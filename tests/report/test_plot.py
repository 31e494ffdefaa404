import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from msgspec.structs import replace

import perfcal
from perfcal.report import style
from perfcal.report.figures.drawings import OF_KERNEL, OF_MACHINE
from perfcal_runtime import kernels
from perfcal_runtime.models import Model
from support.made_up import GEMM, LINKS, calibration, entry, model_file, samples
from support.pages import label_faults


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    entries = [
        entry(),
        entry(device="cuda", slope=1e-12, fixed=1e-4),
        entry(variant=GEMM | {"transb": "N"}, slope=2e-10),
        entry("dpotrf"),
    ]
    rows = pd.concat(samples(each, levels=[1, 1.1, 0.9, 1, 1.2, 1]) for each in entries)
    return calibration(tmp_path_factory.mktemp("plot") / "mybox", entries, rows)


@pytest.mark.parametrize("figure", [*OF_KERNEL, *OF_MACHINE])
def test_axes_are_labelled_and_no_labels_overlap(folder, figure):
    ax = perfcal.plot(folder, figure, kernel="dgemm")
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    assert label_faults(ax.figure) == []


def test_drift_is_of_the_named_kernel_or_else_of_all(folder):
    def devices(**choice):
        ax = perfcal.plot(folder, "drift", **choice)
        return len(ax.collections)  # one band for each

    assert devices() == devices(kernel="dgemm") == 2
    assert devices(kernel="dpotrf") == devices(kernel="dgemm", variant={"transb": "N"}) == 1


def test_it_draws_on_the_given_axes_and_returns_them(folder):
    ax = Figure().add_subplot()
    assert perfcal.plot(folder, kernel="DGEMM", device="cpu", ax=ax) is ax
    size, rate = ax.lines[0].get_xydata()[-1]
    assert rate == pytest.approx(2 * size**3 / (1e-10 * size**3 + 1e-6) / 1e9)
    assert ax.get_ylabel() == "GFlop/s"


def test_timed_copies_are_drawn_on_their_links_with_the_latency_in_sight():
    points = tuple((size, 1e-5 + size / 1e10) for size in (256, 2**16, 2**25))
    links = tuple(replace(link, points=points) for link in LINKS)
    ax = perfcal.plot(Model(replace(model_file([entry()]), links=links)), "transfers")
    line, dots = (each.get_ydata() for each in ax.lines[:2])
    assert dots[[0, -1]] == pytest.approx(line[[0, -1]])
    assert ax.get_yscale() == "log"
    assert label_faults(ax.figure) == []


def test_a_variant_has_its_own_curve_and_samples(folder):
    ax = perfcal.plot(folder, kernel="dgemm", variant={"transb": "n"})
    assert max(line.get_ydata().max() for line in ax.lines) == pytest.approx(10, rel=0.1)


def test_the_error_map_points_at_the_shapes_that_are_wrong(tmp_path):
    rows = samples(entry(), noise=0, factor=lambda m, n, k: np.where(k < 20, 2, 1))
    [points] = perfcal.plot(calibration(tmp_path / "c", [entry()], rows), "errors").collections
    k = points.get_offsets()[:, 1]
    assert np.allclose(points.get_array(), np.where(k < 19.5, -0.5, 0))


def test_the_map_gives_small_shapes_to_the_cpu_and_more_of_them_with_transfers(folder):
    shares = []
    for figure in ("winners", "winners-with-transfers"):
        cells = perfcal.plot(folder, figure, kernel="dgemm").collections[0].get_array()
        assert (to_hex(cells[0, 0]), to_hex(cells[-1, -1])) == (style.BLUE, style.VERMILION)
        shares.append((cells == cells[0, 0]).all(axis=2).mean())
    assert shares[0] < shares[1]


@pytest.mark.parametrize("family", kernels.FAMILIES)
def test_every_built_in_kernel_can_be_priced_with_transfers(family):
    kernel = kernels.get(f"z{family}")
    facts = {
        "dims": kernel.dims,
        "variant": {flag: values[0] for flag, values in kernel.flags.items()},
        "range": {dim: (0 if dim == "l" else 8, 256) for dim in kernel.dims},
        "terms": (),
    }
    model = Model(model_file([entry(kernel.name, device, **facts) for device in ("cpu", "cuda")]))
    ax = perfcal.plot(model, "winners-with-transfers", ax=Figure().add_subplot())
    red, _, blue = ax.collections[0].get_array().reshape(-1, 3).T
    assert (blue >= red).all()  # with equal kernels the CPU wins wherever a call exists
    assert (blue > red).any()


def test_dimensions_that_were_measured_at_one_value_are_held_there():
    box = {"m": (1600, 1600), "n": (1, 1600), "k": (1600, 1600)}
    one_gpu = entry(device="cuda", slope=1e-12, fixed=1e-2, range=box)
    ax = perfcal.plot(Model(model_file([entry(range=box), one_gpu])), "winners")
    assert ax.get_xlabel() == "n, at m 1600, k 1600"
    assert ax.lines[1].get_ydata()[0] == pytest.approx(1e-2 + 1600**2 * 1e-12)
    assert label_faults(ax.figure) == []


def test_long_names_and_dollars_stay_text_and_in_the_figure():
    names = ["$a_$", "_hidden", *(f"a device with a very long name indeed {n}" for n in "12")]
    ax = perfcal.plot(Model(model_file([entry(r"$\oops$" + "x" * 80, name) for name in names])))
    assert label_faults(ax.figure) == []
    assert [each.get_text() for each in ax.get_legend().get_texts()][:2] == [r"\$a_\$", "_hidden"]
    assert ax.get_ylabel() == "time"


def test_a_device_keeps_its_colour_among_other_devices():
    alone, among = (style.device_colours(names) for names in (["cpu-blis"], ["cuda", "cpu-blis"]))
    assert alone["cpu-blis"] == among["cpu-blis"]
    many = style.device_colours(["cpu", "cuda", *"abcdefg"])
    assert len(set(many.values())) == 9


def test_the_command_writes_one_file(folder, cli, tmp_path):
    out = tmp_path / "paper" / "potrf.PDF"
    assert cli("plot", folder, "--kernel", "dpotrf", "--out", out, "--json").json == {
        "figure": str(out)
    }
    assert out.read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((), "needs a kernel; give --kernel one of: dgemm, dpotrf"),
        (("pie",), "no figure 'pie'"),
        (("--kernel", "zgemm"), "no kernel 'zgemm'"),
        (("drift", "--kernel", "zgemm"), "no kernel 'zgemm'"),
        (("--device", "tpu"), "no device 'tpu'"),
        (("winners", "--kernel", "dpotrf"), "needs the kernel on two devices"),
        (("--kernel", "dgemm", "--variant", "transa=T"), "not measured"),
        (("--kernel", "dgemm", "--out", "figure.gif"), "end the name in .png"),
    ],
)
def test_a_figure_that_cannot_be_drawn_gets_one_message(folder, cli, args, cause):
    outcome = cli("plot", folder, "--out", "figure.png", *args)
    assert outcome.status == 2
    assert cause in outcome.err
