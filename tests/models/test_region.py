import msgspec
import numpy as np
import pytest

import perfcal
from perfcal_runtime.models import Model, load_model
from perfcal_runtime.models.batch import unbatched
from perfcal_runtime.models.schema import Exact
from support.made_up import entry, model_file
from support.timings import fitted, gemm_law, random_shapes, timed


@pytest.fixture(scope="module")
def cheap():
    """A model of shapes with every size up to 1024, but no more work than a cube of 100."""
    shapes = random_shapes(600)
    kept = shapes["m"] * shapes["n"] * shapes["k"] <= 10**6
    return {dim: sizes[kept] for dim, sizes in shapes.items()}


@pytest.fixture(scope="module")
def model(cheap):
    return fitted(timed(gemm_law, cheap))


def test_no_measured_shape_is_marked(model, cheap):
    assert not model.estimate("dgemm", **cheap).extrapolated.any()


def test_more_work_is_marked_and_widens_the_high_end_most(model):
    found = model.estimate("dgemm", **dict.fromkeys("mnk", np.array([90, 200, 800])))
    assert found.extrapolated.tolist() == [False, True, True]
    below, above = found.seconds / found.low, found.high / found.seconds
    assert (np.diff(below) > 0).all()
    assert (np.diff(above) > np.diff(below)).all()


def test_predict_names_the_dimension_or_else_the_work(model):
    inside, costly, long = (
        perfcal.predict(model, "dgemm", dict(zip("mnk", shape, strict=True)))[0]
        for shape in [(90, 90, 90), (800, 800, 800), (5000, 800, 800)]
    )
    assert [list(each.outside) for each in (inside, costly, long)] == [[], ["m*n*k"], ["m"]]
    assert costly.outside["m*n*k"][1] == pytest.approx(1e6, rel=0.1)


def test_proportions_have_slack_and_are_named_as_the_call_has_them():
    right = {"side": "R", "uplo": "L", "transa": "T", "diag": "N"}
    sizes = {"m": np.arange(1, 21) * 64, "n": np.arange(1, 21) * 16}
    model = fitted(timed(lambda m, n: 1e-10 * m * n * n, sizes, kernel="dtrsm", **right))
    marks = model.estimate("dtrsm", m=[400, 400, 400], n=[100, 200, 201]).extrapolated
    assert marks.tolist() == [False, False, True]
    swapped = model.find("dtrsm", "cpu", right | {"side": "L"})
    assert swapped.outside({"m": [100, 300], "n": 400}) == [{}, {"n/m": (4, 4)}]


def test_the_work_of_an_unknown_kernel_is_its_steepest_term():
    shapes = random_shapes(200, dims="mn")
    kept = {dim: x[shapes["m"] * shapes["n"] ** 2 < 1e7] for dim, x in shapes.items()}
    model = fitted(timed(lambda m, n: 1e-10 * m * n * n + 1e-6, kept, kernel="mine"))
    assert list(model.find("mine", "cpu", {}).outside({"m": 300, "n": 300})[0]) == ["m*n^2"]


def test_a_batch_counts_in_the_work_and_in_no_proportion():
    sizes = np.rint(np.geomspace(16, 1024, 24))
    shapes = dict.fromkeys("mnk", sizes) | {"batch": np.rint(2**20 / sizes**2)}
    model = fitted(timed(lambda batch, **dims: batch * gemm_law(**dims), shapes))
    found = model.estimate("dgemm", m=512, n=512, k=512, batch=[1, 8, 64])
    assert found.extrapolated.tolist() == [False, False, True]
    for m in (16, 200, 1024):
        one, single = (
            each.estimate("dgemm", m=m, n=200, k=200) for each in (model, unbatched(model))
        )
        assert tuple(single) == pytest.approx(tuple(one))


def test_a_dimension_that_may_be_zero_has_no_proportions():
    shapes = {"n": np.repeat([16, 64, 256, 1024], 3), "halo": np.tile([0, 1, 2], 4)}
    model = fitted(timed(lambda n, halo: 1e-9 * n * (n + halo) + 1e-6, shapes, kernel="mine"))
    assert not model.estimate("mine", **shapes).extrapolated.any()
    found = model.estimate("mine", n=0, halo=0)
    assert found.extrapolated
    assert 0 < found.low < found.high < 1


def test_an_entry_without_a_region_is_held_to_its_recorded_shapes_or_its_range(tmp_path):
    tiles = tuple(Exact(shape=(size,) * 3, seconds=1.0) for size in (8, 320, 1024))
    bare = entry(shapes=100, exact=tiles)
    stored = msgspec.json.encode(model_file([msgspec.structs.replace(bare, shapes=3)]))
    (tmp_path / "model.json").write_bytes(stored)
    by_range, by_tiles = Model(model_file([bare])), load_model(tmp_path)
    skinny = {"m": 1000, "n": 8, "k": 8}
    assert not by_range.estimate("dgemm", **skinny).extrapolated
    assert by_tiles.estimate("dgemm", **skinny).extrapolated
    long, large = (by_range.estimate("dgemm", m=4096, n=size, k=size) for size in (8, 4096))
    assert large.high / large.seconds > long.high / long.seconds
