import pandas as pd
import pytest

import perfcal
from perfcal.prediction.mix import recorded_class
from perfcal_runtime.errors import InputError, ModelWarning
from perfcal_runtime.models import Model
from perfcal_runtime.models.formula import parse_monomial
from perfcal_runtime.models.schema import Conditions, Exact, FailedKernel, Term
from support.made_up import GEMM, calibration, entry, model_file

# dgemm is 60% of the recorded 0.5 s, dpotrf 30% and dlaswp 10%. The run took 1 s.
CALLS = """\
kernel,device,m,n,k,transa,transb,uplo,count,time_s,wall_s
dgemm,cpu,100,100,100,N,T,,1000,2e-4,1
dpotrf,cpu,,2000,,,,L,1,0.15,1
dlaswp,cpu,,64,,,,,50,1e-3,1
dgemm,cpu,10,10,10,N,T,,10000,1e-5,1
"""
GEMM_SECONDS, POTRF_SECONDS = 1000 * 101e-6 + 10000 * 1.1e-6, 0.800001
# Quicker than cpu at 100^3, slower at 10^3, and without dpotrf.
BLIS = entry(device="cpu-blis", slope=5e-11, fixed=2e-6)
FAILURE = FailedKernel(
    kernel="dgemm", variant=GEMM, device="cpu-blis", code="wrong-result", reason="off by 1"
)


@pytest.fixture
def calls(tmp_path):
    (tmp_path / "calls.csv").write_text(CALLS)
    return tmp_path / "calls.csv"


def bare(*entries, **fields):
    return Model(model_file(entries, **fields))


def test_a_total_weighs_rows_and_tells_what_it_lacks(calls):
    [total] = perfcal.predict(bare(entry(), entry("dpotrf")), shapes=calls, total=True)
    assert total.seconds == pytest.approx(GEMM_SECONDS + POTRF_SECONDS)
    assert (total.covered, total.extrapolated) == pytest.approx((0.9, 0.3))
    assert total.unmodelled == {"dlaswp": pytest.approx(0.1)}
    assert total.run_seconds == pytest.approx(1 - 0.45 + total.seconds)
    assert total.speedup == pytest.approx(1 / total.run_seconds)
    potrf, gemm = total.kernels
    assert (potrf.kernel, gemm.calls, gemm.recorded_seconds) == (
        "dpotrf",
        11000,
        pytest.approx(0.3),
    )
    # Eleven thousand calls do not narrow the model's own interval.
    assert (gemm.low, gemm.high) == pytest.approx((0.93 * GEMM_SECONDS, 1.07 * GEMM_SECONDS))


def test_without_times_shares_are_of_the_calls():
    table = pd.DataFrame({"kernel": ["dpotrf", "other"], "n": 8, "count": [1, 3]})
    [total] = perfcal.predict(bare(entry("dpotrf")), shapes=table, total=True)
    assert (total.covered, total.speedup) == (0.25, None)


def test_best_takes_each_call_and_classes_are_compared_on_common_calls(calls, tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry(), entry("dpotrf"), BLIS])
    cpu, blis, best = cli("predict", folder, "--shapes", calls, "--total", "--json").json
    assert [each["device"] for each in (cpu, blis, best)] == ["cpu", "cpu-blis", "best"]
    assert cpu["common_seconds"] == pytest.approx(GEMM_SECONDS)
    assert (blis["common_seconds"], blis["covered"]) == pytest.approx((0.052 + 0.0205, 0.6))
    assert best["seconds"] == pytest.approx(0.052 + 0.011 + POTRF_SECONDS)
    assert best["placement"] == pytest.approx({"cpu": 0.5, "cpu-blis": 0.4})
    text = cli("predict", folder, "--shapes", calls, "--total").out
    assert "No model on cpu-blis, so not in the time: dpotrf (30%), dlaswp (10%)" in text
    assert "The classes cover different calls" in text
    assert "best" not in text  # it mixes two libraries


def test_best_pays_for_transfers_or_says_that_it_cannot():
    entries = entry(), entry(device="cuda", slope=1e-12)
    table = pd.DataFrame({"kernel": "dgemm", "m": [20, 1000], "n": [20, 1000], "k": [20, 1000]})
    _, gpu, best = perfcal.predict(bare(*entries), shapes=table, total=True)
    copies = 4 * (1e-5 + 8e6 / 1e10)
    assert (best.seconds, best.transfers) == (pytest.approx(1.8e-6 + 1.001e-3 + copies), "counted")
    *_, free = perfcal.predict(bare(*entries, links=()), shapes=table, total=True)
    assert (free.seconds, free.transfers) == (pytest.approx(gpu.seconds), "unknown")


def test_a_model_of_batches_serves_tables_with_and_without_them():
    term = Term(coefficient=1e-9, factors=parse_monomial("m*n*k*batch"))
    dims = ("m", "n", "k", "batch")
    model = bare(entry(dims=dims, terms=(term,), range=dict.fromkeys(dims, (1, 99))))
    table = pd.DataFrame({"kernel": ["dgemm"], "m": 10, "n": 10, "k": 10})
    for rows, seconds in ((table, 1e-6), (table.assign(batch=4), 4e-6)):
        assert perfcal.predict(model, shapes=rows, total=True)[0].seconds == pytest.approx(seconds)


def test_the_rows_of_a_recording_are_predicted_on_any_class(calls):
    with pytest.warns(ModelWarning, match="no model of dlaswp, dpotrf"):
        results = perfcal.predict(bare(entry(), BLIS), shapes=calls, device="cpu-blis")
    assert [(each.device, each.call["m"]) for each in results] == [
        ("cpu-blis", 100),
        ("cpu-blis", 10),
    ]


def test_the_calls_of_an_mkl_log_are_predicted(tmp_path):
    log = tmp_path / "mkl.log"
    log.write_text("MKL_VERBOSE DGEMM(N,T,30,20,10,0x1,0x2,30,0x3,20,0x4,0x5,30) 2.21us NThr:1\n")
    [result] = perfcal.predict(bare(entry()), shapes=log)
    assert result.seconds == pytest.approx(1.6e-6)


def test_a_failed_kernel_is_named_and_never_the_best(calls):
    stale = bare(entry(), BLIS, failures=(FAILURE,))
    with pytest.warns(ModelWarning, match="off by 1. Its model is from an earlier"):
        assert perfcal.predict(stale, shapes=calls, total=True)[-1].placement.keys() == {"cpu"}
    with pytest.warns(ModelWarning, match="wrong-result"):
        perfcal.predict(stale, "dgemm", dict.fromkeys("mnk", 8))
    for options in ({"call": dict.fromkeys("mnk", 8)}, {"shapes": calls}):
        with pytest.raises(InputError, match="off by 1"):
            perfcal.predict(bare(failures=(FAILURE,)), "dgemm", **options)


def test_lists_of_values_give_every_combination_quickest_first(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry(), BLIS])
    rows = cli("predict", folder, "dgemm", "m=100,10", "n=20", "k=20,30", "--json").json
    assert len({(row["device"], row["call"]["m"], row["call"]["k"]) for row in rows}) == 8
    assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    flags = perfcal.predict(folder, "dgemm", dict.fromkeys("mnk", 8) | {"transb": ["N", "T"]})
    assert [each.stand_in for each in flags if each.device == "cpu"] == [GEMM, None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"call": dict.fromkeys("mnk", range(10**6))}, "give from 1 to 100,000"),
        ({"call": {"m": [], "n": 8, "k": 8}}, "0 combinations"),
        ({"call": {"m": "1,024", "n": 8, "k": 8}}, "write 1,024 as 1024"),
        ({"call": {"m": "8,", "n": 8, "k": 8}}, "whole number"),
        ({"total": True}, "give one with --shapes"),
        ({"total": True, "shapes": "calls.csv", "device": "cuda"}, "choose from cpu"),
    ],
)
def test_bad_requests_get_a_message(options, cause):
    with pytest.raises(InputError, match=cause):
        perfcal.predict(bare(entry()), "dgemm", **options)


def test_an_extrapolated_prediction_names_the_dimension(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry()])
    *_, inside, outside = cli("predict", folder, "dgemm", "m=8", "n=8", "k=8,5000").out.splitlines()
    assert "extrapolated" not in inside
    assert outside.strip().endswith("extrapolated: k was measured from 8 to 1024")


def test_a_prediction_of_other_proportions_names_them(tmp_path, cli):
    tiles = tuple(Exact(shape=(size,) * 3, seconds=1.0) for size in (8, 1024))
    folder = calibration(tmp_path / "c", [entry(exact=tiles, shapes=2)])
    out = cli("predict", folder, "dgemm", "m=512", "n=256", "k=8").out
    assert out.strip().endswith("extrapolated: m/k was measured at 1 only")


def test_a_batch_is_that_many_products_for_a_model_of_single_ones():
    table = pd.DataFrame({"kernel": ["dgemm"], "m": 100, "n": 100, "k": 100, "batch": 10})
    [row] = perfcal.predict(bare(entry()), shapes=table)
    [total] = perfcal.predict(bare(entry()), shapes=table.assign(count=1000), total=True)
    assert (row.seconds, total.seconds) == pytest.approx((10 * 101e-6, 10_000 * 101e-6))


def test_a_total_adds_means(calls):
    [total] = perfcal.predict(bare(entry(mean_over_median=1.25)), shapes=calls, total=True)
    assert (total.seconds, total.low) == pytest.approx((1.25 * GEMM_SECONDS, 1.1625 * GEMM_SECONDS))


LIBRARIES = {"cpu": "openblas 1", "cpu-blis": "blis 2"}


def three_classes():
    """Their dgemm takes 0.4, 0.2 and 0.1 s in the recording below, where it took 0.5 s of 1."""
    classes = (("cpu", 4e-10, 1), ("cpu-blis", 2e-10, 1), ("cpu-blis-t2", 1e-10, 2))
    entries = [
        entry(device=name, slope=slope, fixed=0.0, conditions=Conditions(threads=threads))
        for name, slope, threads in classes
    ]
    return bare(*entries, libraries=LIBRARIES)


def recording(**columns):
    sizes = dict.fromkeys("mnk", 1000)
    return pd.DataFrame({"kernel": ["dgemm"], **sizes, "time_s": 0.5, "wall_s": 1, **columns})


@pytest.mark.parametrize(
    ("columns", "anchor", "runs"),
    [
        ({"library_version": "openblas 1"}, "cpu", [1, 0.75, 0.625]),
        ({"library_version": "blis 2", "threads": 1}, "cpu-blis", [1.5, 1, 0.75]),
        ({"library_version": "blis 2", "threads": 2}, "cpu-blis-t2", [2.5, 1.5, 1]),
        ({"library_version": "blis 2", "threads": 8}, None, [0.9, 0.7, 0.6]),
        ({"library_version": "mkl 3"}, None, [0.9, 0.7, 0.6]),
        ({}, None, [0.9, 0.7, 0.6]),
    ],
)
def test_the_whole_run_is_anchored_to_the_recorded_class(columns, anchor, runs):
    *classes, _ = perfcal.predict(three_classes(), shapes=recording(**columns), total=True)
    assert [each.run_seconds for each in classes] == pytest.approx(runs)
    assert {each.anchor for each in classes} == {anchor}
    assert all(each.speedup == 1 for each in classes if each.device == anchor)


def test_one_class_is_anchored_as_it_is_among_the_others():
    table = recording(library_version="openblas 1")
    [total] = perfcal.predict(three_classes(), shapes=table, device="cpu-blis", total=True)
    assert total.run_seconds == pytest.approx(0.75)


def test_a_folder_tells_its_recorded_class(tmp_path):
    model = Model(three_classes().file, tmp_path)
    assert recorded_class(model) is None
    recording(library_version="blis 2").to_csv(tmp_path / "calls.csv", index=False)
    assert recorded_class(model) == "cpu-blis"


def test_strided_calls_have_a_model_of_their_own():
    strided = entry("dcopy", slope=1e-8, fixed=0.0, variant={"impl": "strided"})
    model = bare(entry("dcopy", slope=1e-9, fixed=0.0), strided)
    table = pd.DataFrame({"kernel": "dcopy", "n": 100, "inc": [1, 2000]})
    for rows, seconds in ((table, [1e-7, 1e-6]), (table.drop(columns="inc"), [1e-7, 1e-7])):
        found = perfcal.predict(model, shapes=rows)
        assert [each.seconds for each in found] == pytest.approx(seconds)


def test_a_class_without_any_of_the_kernels_has_no_time_and_no_speed_up(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry(), entry("dpotrf", "cuda")])
    recording().to_csv("calls.csv", index=False)
    call = ("predict", folder, "--shapes", "calls.csv", "--total")
    cpu, gpu, _ = cli(*call, "--json").json
    assert cpu["speedup"] == pytest.approx(1 / 0.600001)
    assert [gpu[key] for key in ("seconds", "low", "high", "run_seconds", "speedup")] == [None] * 5
    [row] = [line.split() for line in cli(*call).out.splitlines() if line.startswith("cuda")]
    assert row == ["cuda", "unknown", "unknown", "0%", "0%", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("columns", "run", "speedup"),
    [
        ({"time_s": 0.1, "wall_s": 0.2}, None, None),  # the model gives 0.4 s
        ({"time_s": 0.38, "wall_s": 0.39}, 0.4, 1),
        ({"time_s": 0.4, "wall_s": 0.2, "callers": 4}, 0.2, 1),
    ],
)
def test_a_whole_run_is_never_shorter_than_its_calls(columns, run, speedup):
    table = recording(library_version="openblas 1", **columns)
    [total] = perfcal.predict(three_classes(), shapes=table, device="cpu", total=True)
    assert (total.run_seconds, total.speedup) == pytest.approx((run, speedup))


def test_the_text_has_the_time_of_one_caller_and_the_start_up(tmp_path, cli):
    folder = calibration(tmp_path / "c", [entry(slope=4e-10, fixed=0.0)])
    recording(time_s=0.4, wall_s=0.2, callers=4, startup_s=0.061).to_csv("calls.csv", index=False)
    text = cli("predict", folder, "--shapes", "calls.csv", "--total").out
    [row] = [line.split() for line in text.splitlines() if line.startswith("cpu")]
    assert (row[1:3], row[-3:]) == (["100", "ms"], ["200", "ms", "1.00x"])
    assert "Calls ran 4 at a time" in text
    assert "start-up took 61 ms" in text
