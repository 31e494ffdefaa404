import html
import json
import re

import numpy as np
import pytest

import perfcal
from perfcal.fit import diagnostics
from perfcal.prediction.crossover import crossovers
from perfcal.report import rendering, style
from perfcal.report.figures import drawings
from perfcal.report.figures.kernel import spread_out
from perfcal.samples.series import ShapeTimes, load_series
from perfcal_runtime.errors import InputError
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.schema import Exact, FailedKernel, MachineSpeed, Spread
from support.made_up import calibration, entry, model_file
from support.pages import Page, in_chromium

HOSTILE = r"<script>alert(1)</script>$\frac{$ ../../x"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The report on a CPU and a GPU, with a note and a warning."""
    root = tmp_path_factory.mktemp("report")
    one_gpu = entry("dgemm", "cuda", slope=1e-12, fixed=1e-4, warnings=("GPU 1 is slow",))
    folder = calibration(root / "mybox", [entry(), one_gpu], notes=("node 3 is slow",))
    return perfcal.write_report(folder, out=root / "out")


def test_the_answer_comes_first(page):
    top = Page(page).text.partition("Measured range")[0]
    for fact in (
        "is 2.0%, close enough to place tasks, but read the warning on dgemm NT on cuda first.",
        "node 3 is slow",
        "dgemm NT on cuda: GPU 1 is slow",
        "OpenBLAS 0.3.21",
        "2,000 GFlop/s",
        "from m=n=k=124",
    ):
        assert fact in top


def test_a_kernel_has_its_figures_formula_and_classic_coefficients(page):
    shown = Page(page)
    assert len({*shown.attributes("src")}) == 8  # rate, accuracy, 2 errors, 2 maps, links, drift
    assert "seconds = 1e-10*m*n*k + 1e-06" in shown.text
    assert float(re.search(r"A = (\S+),", shown.text)[1]) == pytest.approx(1e-4, rel=0.03)
    assert "GEMM_CPU macros, bias +0% on tiles" in shown.text


def test_the_page_is_self_contained_and_names_no_path(page):
    shown = Page(page)
    addresses = shown.attributes("src") + shown.attributes("href")
    assert all(address.startswith(("data:", "#")) for address in addresses)
    assert {address[1:] for address in addresses if address[0] == "#"} <= {*shown.attributes("id")}
    assert [path.name for path in page.parent.iterdir()] == ["index.html"]
    assert str(page.parents[1]) not in page.read_text()


def test_chromium_shows_every_picture_without_sideways_scrolling(page, tmp_path):
    source = html.escape(page.read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width={w} srcdoc="{source}"></iframe>' for w in (360, 1280))
    script = """<script>onload = () => { document.body.textContent = JSON.stringify(
        Array.from(frames, ({document: d}) => [
            d.documentElement.scrollWidth - d.documentElement.clientWidth,
            Array.from(d.images).filter(i => i.naturalWidth > 0 && i.width > 250).length,
        ])) }</script>"""
    document = in_chromium(f"<!DOCTYPE html><body>{frames}{script}</body>", tmp_path)
    assert json.loads(re.search(r"<body>(.*)</body>", document, re.S)[1]) == [[0, 9], [0, 9]]


def test_the_first_screen_holds_a_plot_of_rates_however_many_notes_there_are(tmp_path):
    notes = tuple(f"Note {n} is long enough to need a second line. " * 4 for n in range(12))
    page = perfcal.write_report(Model(model_file([entry()], notes=notes)), out=tmp_path / "r")
    frame = f'<iframe width=1280 height=800 srcdoc="{html.escape(page.read_text())}"></iframe>'
    script = """<script>onload = () => { const plot = frames[0].document.images[0];
        document.body.textContent = `${plot.y + plot.height} ${plot.alt}` }</script>"""
    document = in_chromium(f"<!DOCTYPE html><body>{frame}{script}</body>", tmp_path)
    bottom, caption = re.search(r"<body>(\S+) (.*)</body>", document).groups()
    assert float(bottom) <= 800
    assert caption.startswith("The model with its 90% interval")
    assert "Note 11" in Page(page).text


def test_forty_kernels_of_pictures_fit_in_five_megabytes(page, tmp_path):
    group = load_series(load_model(page.parents[1] / "mybox"))
    colours = style.device_colours([])
    one = [each for make in drawings.OF_KERNEL.values() for each in make(group, colours)]
    gallery = rendering.Gallery(tmp_path, (), 40 * len(one))
    assert 40 * sum(len(gallery(each).uri) for each in one) < 4.5e6


def test_warnings_of_one_kind_are_said_once_with_the_worst_figures(tmp_path):
    found = [
        ("drift", "added 30%", 1.3),
        ("drift", "added 50%", 1.5),
        ("slow-worker", "node 1 is slow", 1),
        ("slow-worker", "node 2 is slow", 1),
    ]
    entries = [
        entry(
            name, dims=(), terms=(), range={}, warning_codes=(code,), warnings=(text,), speed=speed
        )
        for name, (code, text, slowdown) in zip("abcd", found, strict=True)
        for speed in [MachineSpeed(arithmetic_seconds=1, memory_seconds=1, mean_slowdown=slowdown)]
    ]
    text = Page(perfcal.write_report(Model(model_file(entries)), out=tmp_path)).text
    assert "a, b on cpu: added 50% (figures for b on cpu) c on cpu: node 1 is slow d on cpu" in text


def test_only_the_table_links_to_each_kernel(tmp_path):
    many = [entry(f"mine{n}", dims=(), terms=(), range={}) for n in range(40)]
    links = Page(perfcal.write_report(Model(model_file(many)), out=tmp_path)).attributes("href")
    assert [link for link in links if "kernel" in link] == [f"#kernel-{n}" for n in range(1, 41)]


def test_a_folder_with_calls_opens_with_the_winner_and_orders_kernels_by_share(tmp_path):
    classes = {"a": 2e-10, "b": 1e-10}
    entries = [entry(k, d, slope=s) for k in ("dgemm", "dpotrf") for d, s in classes.items()]
    (tmp_path / "calls.csv").write_text(
        "kernel,m,n,k,count,time_s\ndgemm,1000,1000,1000,1,0.1\ndpotrf,,1000,,3,0.3\n"
    )
    page = perfcal.write_report(Model(model_file(entries), tmp_path), out=tmp_path)
    source = page.read_text()
    assert "<strong>b is the fastest for these calls: 400 ms, against 800 ms on a." in source
    assert re.findall(r"<h2>(\w+)", source) == ["dpotrf", "dgemm"]
    assert re.findall(r"(\d+)% of the recorded time", source) == ["90", "10"]


def test_many_kernels_draw_the_main_and_the_worst_in_full_and_report_progress(tmp_path):
    poor = entry("zz", error=Spread(median=0.3, p95=0.9))
    many = [*(entry(f"mine{n}") for n in range(20)), entry("dtrsm"), poor]
    steps = []
    page = perfcal.write_report(
        Model(model_file(many)), out=tmp_path, progress=lambda *step: steps.append(step)
    )
    shown = Page(page)
    full = shown.text.partition("Drawn in full:")[2].partition("The other")[0].split()
    assert {"dtrsm", "zz"} <= set(full)
    assert steps == [(n, 8) for n in range(1, 9)]
    assert (len(shown.attributes("src")), len(shown.attributes("points"))) == (3 + 8, 14)


def test_thinning_keeps_the_few_large_shapes():
    seconds = np.r_[np.geomspace(1e-7, 1e-5, 20_000), np.geomspace(1e-3, 1e-1, 50)]
    kept = spread_out(ShapeTimes(np.ones((len(seconds), 1), int), seconds, seconds), 1000)
    assert (len(kept), (kept.seconds > 1e-4).sum()) == (1000, 50)


def test_fair_models_are_not_called_good(tmp_path):
    fair = [
        entry(k, dims=(), terms=(), range={}, error=Spread(median=0.08, p95=0.3)) for k in "abc"
    ]
    page = perfcal.write_report(Model(model_file(fair)), out=tmp_path)
    assert "every model can be well off at single shapes" in Page(page).text
    assert "badge fair" in Page(page).attributes("class")
    assert "badge good" not in Page(page).attributes("class")
    assert "answer warn" in Page(page).attributes("class")


@pytest.mark.parametrize("stale", [True, False])
def test_a_failed_kernel_is_named_first(tmp_path, stale):
    failure = FailedKernel(kernel="a", variant={}, device="cpu", code="hung", reason="at n=9")
    entries = [entry("a", dims=(), terms=(), range={})] if stale else []
    page = perfcal.write_report(Model(model_file(entries, failures=(failure,))), out=tmp_path)
    text = Page(page).text
    assert "Calibration failed for a on cpu: fix the cause" in text
    assert "a on cpu failed in the latest calibration (hung): at n=9" in text
    assert ("from an earlier calibration" in text) == stale
    assert "badge good" not in Page(page).attributes("class")


def test_names_from_users_stay_text(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry(HOSTILE, HOSTILE)], notes=(HOSTILE,))
    assert cli("report", folder, "--out", tmp_path / "r", "--figures", "SVG").status == 0
    shown = Page(tmp_path / "r" / "index.html")
    assert "script" not in {tag for tag, _ in shown.tags}
    assert HOSTILE in shown.text
    files = [path for path in tmp_path.rglob("*.svg") if path.parent == tmp_path / "r" / "figures"]
    assert len(files) == 4
    assert all("<script>" not in path.read_text() for path in files)


def test_recorded_times_without_samples_get_a_report_and_figure_files(tmp_path):
    exact = (Exact(shape=(960,), seconds=0.01, deviation=0.001, count=9),)
    lone = entry("dpotrf", sizes=(960, 960), exact=exact, error=None, noise_floor=None, samples=0)
    sizeless = entry("mine", dims=(), terms=(), range={}, samples=0)
    model = Model(model_file([lone, sizeless]))
    page = perfcal.write_report(model, out=tmp_path, figures=["png", "svg", "pdf"])
    assert "dpotrf L on cpu: unchecked" in Page(page).text
    starts = {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}
    for suffix, start in starts.items():
        assert (tmp_path / "figures" / f"dpotrf-l-rate.{suffix}").read_bytes().startswith(start)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kernel", "size"), [("dgemm", 100), ("dpotrf", 1000)])
def test_a_model_of_one_shape_is_drawn_without_warnings(tmp_path, kernel, size):
    folder = calibration(tmp_path / "a", [entry(kernel, sizes=(size, size))])
    assert Page(perfcal.write_report(folder, out=tmp_path / "out")).attributes("src")


def test_a_model_with_no_entries_gets_a_page_that_says_so(tmp_path):
    assert "holds no models" in Page(perfcal.write_report(Model(model_file([])), out=tmp_path)).text


def test_bad_requests_are_refused_before_anything_is_written(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry()])
    (tmp_path / "file").touch()
    for args, cause in [
        ((folder, "--out", "r", "--figures", "gif"), "'gif'; use png, svg, pdf"),
        ((folder, "--out", tmp_path / "file" / "r"), "is not a folder"),
        (("absent", "--out", "r"), "no such file or folder"),
        ((folder, "--out", "r", "--simulated", "s.json"), "beside a run's trace"),
    ]:
        outcome = cli("report", *args)
        assert (outcome.status, outcome.out) == (2, "")
        assert cause in outcome.err
    with pytest.raises(InputError):
        perfcal.write_report(folder, out=tmp_path / "r", figures=["jpg"])
    assert not (tmp_path / "r").exists()


@pytest.mark.parametrize(
    ("error", "noise", "warnings", "word"),
    [
        ((0.03, 0.1), (0.02, 0.05), (), "good"),
        ((0.03, 0.3), None, (), "fair"),
        ((0.001, 0.01), None, ("only the launch was timed",), "see warning"),
        ((0.2, 0.5), (0.18, 0.45), (), "noisy"),
        ((0.4, 0.9), (0.15, 0.3), (), "noisy"),
        ((0.2, 0.5), (0.01, 0.05), (), "poor"),
        ((0.03, 0.9), (0.03, 0.05), (), "poor"),
        ((0.2, 0.5), None, (), "poor"),
        (None, None, (), "unchecked"),
    ],
)
def test_a_verdict_weighs_error_against_noise(error, noise, warnings, word):
    error, noise = (each and Spread(median=each[0], p95=each[1]) for each in (error, noise))
    assert (
        diagnostics.verdict_of(
            entry(error=error, noise_floor=noise, warnings=warnings, warning_codes=warnings)
        ).word
        == word
    )


def test_a_noisy_model_is_called_so_once(tmp_path):
    spread = Spread(median=0.2, p95=0.5)
    noisy = entry(
        error=spread,
        noise_floor=spread,
        warnings=("noisy: measure for longer",),
        warning_codes=("noisy",),
    )
    page = perfcal.write_report(Model(model_file([noisy])), out=tmp_path).read_text()
    summary = page.partition("<h2")[0]
    assert "noisy: measure for longer" in summary
    assert diagnostics.NOISY.advice not in summary


def crossover(cpu, one_gpu, **fields):
    [found] = crossovers(load_series(Model(model_file([cpu, one_gpu], **fields))))
    return found


def test_the_gpu_wins_later_when_operands_must_travel():
    found = crossover(entry(), entry(device="cuda", slope=1e-12, fixed=1e-4))
    # 99e-12 n^3 = 99e-6 at 100. Four copies of 8 n^2 bytes add 4e-5 + 3.2e-9 n^2, moving it to 124.
    assert 100 <= int(found.in_place.rpartition("=")[2]) <= 102
    assert 124 <= int(found.from_host.rpartition("=")[2]) <= 127
    assert found.speedup == pytest.approx(0.107375 / 0.00117374, rel=1e-3)


def test_the_plot_of_rates_marks_where_the_gpu_starts_to_win():
    def marks(**gpu):
        ax = perfcal.plot(Model(model_file([entry(), entry(device="cuda", **gpu)])), "rate")
        return [line.get_xdata()[0] for line in ax.lines if line.get_linestyle() in ("--", ":")]

    assert marks(slope=1e-12, fixed=1e-4) == pytest.approx([101, 125], abs=2)
    assert marks(slope=1e-9, fixed=1e-8) == []


def test_no_crossover_is_invented():
    assert crossover(entry(), entry(device="cuda", slope=1e-9)).in_place == "at no measured size"
    quick = entry(device="cuda", slope=1e-12, fixed=1e-7)
    assert crossover(entry(), quick).in_place == "at every measured size"
    assert crossover(entry(), quick, links=()).from_host == "transfers unknown"
    early = entry(device="cuda", slope=1e-9, fixed=1e-8)
    assert crossover(entry(), early).in_place == "only up to m=n=k=10"
