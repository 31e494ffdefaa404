"""`perfcal fit` on tables that hold more than repeats, with the options that it proposes."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from perfcal import fit_tables, predict
from perfcal.samples.table import read_samples, rows_of
from perfcal_runtime.errors import InputError
from support import tool_tables as tools
from support.tool_tables import gemms, seconds

ON_GPU = {"kernel": "sgemm", "device": "cuda"}
SHAPE = {"m": 900, "n": 700, "k": 800}


def mixed(column, factors):
    """The same shapes for each value of a column, which multiplies their time."""
    table = gemms(10)
    parts = [table.assign(**{column: v}, time_s=table.time_s * f) for v, f in factors.items()]
    return pd.concat(parts, ignore_index=True)


def test_the_first_warning_names_the_column_and_its_options_settle_it(cli):
    table = mixed("Tile Size", {"a": 3, "b": 1, "c": 6})
    table.assign(run=range(30), gflops=1 / table.time_s).to_csv("t.csv", index=False)
    first = cli("fit", "t.csv", "--kernel", "sgemm", "--out", "pooled").err.splitlines()[0]
    assert "up to 6.0-fold in time, and also in the unused column Tile Size;" in first
    options = re.findall(r"--best|--\w+ '.*?'", first.replace("VALUE", "b"))
    assert options == ["--by 'Tile Size'", "--where 'Tile Size=b'", "--best"]
    for option, flags in zip(options, [{"tile_size": "b"}, {}, {}], strict=True):
        out = option.split()[0].strip("-")
        done = cli("fit", "t.csv", "--kernel", "sgemm", "--out", out, *shlex.split(option))
        assert "Tile Size" not in done.err
        (result,) = predict(out, "sgemm", SHAPE | flags)
        assert result.seconds == pytest.approx(seconds(**SHAPE), rel=0.01)
    again = cli("fit", "t.csv", "--kernel", "sgemm", "--out", "pooled", "--by", "Tile Size")
    assert "keeps an earlier model of sgemm" in again.err


def test_every_unused_column_that_varies_within_a_shape_is_named_and_no_cell():
    table = mixed("lib", {"secret-a": 1, "secret-b": 3})
    table.insert(0, "uuid", table.index * 7)
    table.assign(area=table.m * table.n, host="x").to_csv("t.csv", index=False)
    (entry,) = fit_tables("t.csv", out="a", **ON_GPU).model.file.entries
    assert entry.warning_codes[0] == "unused-column"
    assert "noisy" not in entry.warning_codes
    assert "columns lib, uuid; unless that is noise, give --by COLUMN" in entry.warnings[0]
    stored = Path("a/model.json").read_text()
    assert entry.warnings[0] in stored
    assert "secret" not in stored


def test_no_column_is_named_where_repeats_agree_or_differ_in_nothing_else():
    (entry,) = fit_tables(mixed("node", {"a": 1, "b": 1.02}), **ON_GPU).model.file.entries
    assert "unused-column" not in entry.warning_codes
    table = mixed("run", dict.fromkeys(range(4), 1))
    table["time_s"] *= np.exp(np.random.default_rng(1).normal(0, 0.4, len(table)))
    (entry,) = fit_tables(table.assign(area=table.m * table.n), **ON_GPU).model.file.entries
    assert "noisy" in entry.warning_codes
    assert "unused-column" not in entry.warning_codes


def test_stored_samples_keep_their_variants():
    table = mixed("lib", {"x": 1, "y": 2})
    table = pd.concat([table.assign(precision="float"), table.assign(precision="half")])
    entries = fit_tables(table, by="lib", out="a", **ON_GPU).model.file.entries
    variants = {(each.variant["lib"], each.variant.get("dtype")) for each in entries}
    assert variants == {("x", None), ("y", None), ("x", "fp16"), ("y", "fp16")}
    samples = read_samples("a")
    assert [rows_of(samples, [each]).sum() for each in entries] == [10] * 4
    assert fit_tables("a/samples.csv").model.file.entries == entries


def test_a_product_name_is_a_gpu_and_yields_to_a_device_class():
    table = gemms().assign(Device="NVIDIA RTX 6000")
    (device,) = fit_tables(table, kernel="sgemm").model.file.devices
    assert (device.name, device.is_accelerator) == ("NVIDIA RTX 6000", True)
    assert fit_tables(table, **ON_GPU).summaries[0].device == "cuda"


def test_terms_name_the_dimensions_and_threads_may_be_one(cli):
    table = pd.DataFrame([(n, p) for n in (100, 300, 900, 2000) for p in (1, 2, 4, 16, 64)])
    n, p = table[0], table[1]
    pd.DataFrame({"N": n, "threads": p, "time_us": n * n / p + 50 * p}).to_csv("t.csv", index=False)
    words = ["fit", "t.csv", "--kernel", "solve", "--out", "a"]
    assert "--columns p=threads" in cli(*words).err
    assert cli(*words, "--columns", "p=threads", "--terms", "N*N/p,p").status == 0
    (result,) = predict("a", "solve", {"n": 500, "p": 8})
    assert result.seconds == pytest.approx((500 * 500 / 8 + 400) * 1e-6, rel=0.01)
    with pytest.raises(InputError, match="may use only its dimensions"):
        fit_tables(gemms(), terms=["m*min(n,k)", "q"], **ON_GPU)


def test_a_users_kernel_has_type_variants_only_if_it_has_several_types():
    table = mixed("dtype", {"float32": 1, "float64": 2})
    options = {"kernel": "mine", "device": "cpu"}
    variants = [each.variant for each in fit_tables(table, **options).summaries]
    assert variants == [{"dtype": "fp32"}, {"dtype": "fp64"}]
    assert fit_tables(table, where={"dtype": "float64"}, **options).summaries[0].variant == {}


@pytest.mark.filterwarnings("ignore:.*left out")
def test_tuned_configurations_are_not_repeats():
    paths = [Path(f"{size}.json") for size in (1000, 2000, 4000, 8000)]
    for path in paths:
        path.write_text(tools.kernel_tuner_cache(int(path.stem)))
    assert "column block_size_x" in fit_tables(paths[0]).summaries[0].warnings[0]
    model = fit_tables(paths, best=True).model
    time = model.predict("vector_add", device="NVIDIA A40", size_x=3000)
    assert time == pytest.approx(0.003, rel=0.01)


@pytest.mark.parametrize(
    ("name", "proposed", "devices"),
    [
        ("cashew_dgemm.csv", ["--time duration:s"], {"cpu"}),
        ("cutlass.gemm.csv", ["--best"], {"cuda"}),
        ("aiter_bf16.csv", ["--kernel gemm", "--where gfx=gfx942"], {"gfx942"}),
    ],
)
def test_a_published_file_fits_with_the_proposed_options(name, proposed, devices, shared_data, cli):
    words = ["fit", shared_data / "tool-output" / name, "--json", "--out"]
    message = cli(*words, "first").err
    assert all(option in message for option in proposed if not option.startswith("--where"))
    summaries = cli(*words, "second", *shlex.split(" ".join(proposed))).json
    assert {each["device"] for each in summaries} == devices
    assert all(each["median_error"] < 0.1 for each in summaries)


def test_a_batch_and_a_type_are_predicted_from_a_table_of_shapes():
    table = mixed("batch_count", {1: 1, 16: 16, 64: 64}).assign(dtype="float32")
    table = pd.concat([table, table.assign(dtype="bfloat16", time_s=table.time_s / 4)])
    model = fit_tables(table, **ON_GPU).model
    shapes = pd.DataFrame([SHAPE] * 2).assign(dtype=["float32", "torch.bfloat16"])
    one = seconds(**SHAPE)
    assert [each.seconds for each in predict(model, shapes=shapes)] == pytest.approx(
        [one, one / 4], rel=0.02
    )
    batched = predict(model, shapes=shapes.assign(batch_count=8))
    assert batched[0].seconds == pytest.approx(8 * one, rel=0.02)


def test_times_that_are_all_equal_are_no_fit():
    with pytest.raises(InputError, match="takes 5 us at all 5 shapes"):
        fit_tables(gemms().assign(time_s=5e-6), **ON_GPU)


def test_the_header_option_says_which_columns_it_leaves_unnamed(cli):
    gemms(10).assign(note=3).to_csv("t.csv", header=False, index=False)
    done = cli("fit", "t.csv", "--header", "m, n,k,time_s", "--kernel", "sgemm", "--out", "a")
    assert "names only the first 4 of 5 columns" in done.err
    assert predict("a", "sgemm", SHAPE)[0].seconds == pytest.approx(seconds(**SHAPE), rel=0.01)
