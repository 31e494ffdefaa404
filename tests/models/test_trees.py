"""A stored tree means what the schema says, and a damaged one is refused."""

import math

import msgspec
import pytest

from perfcal_runtime.errors import InputError
from perfcal_runtime.models import load_model
from perfcal_runtime.models.schema import Boosting, Factor, Feature, Tree
from support.made_up import entry, model_file

FEATURES = (
    Feature(factors=(Factor(dims=("n",)),)),
    Feature(factors=(Factor(dims=("n",), op="edge", block=8),)),
)


def loaded(folder, **changes):
    tree = Tree(**{"features": (0, 1), "thresholds": (100, 0.5), "leaves": (0, 1, 2, 3)} | changes)
    boosting = Boosting(features=FEATURES, trees=(tree,), unit=0.1)
    file = model_file([entry("own", slope=1.0, fixed=0.0, boosting=boosting)])
    (folder / "model.json").write_bytes(msgspec.json.encode(file))
    return load_model(folder)


@pytest.mark.parametrize(("n", "exponent"), [(16, 0), (17, 0.1), (128, 0.2), (2049, 0.15)])
def test_the_first_test_is_the_highest_digit_and_the_sum_fades(tmp_path, n, exponent):
    assert loaded(tmp_path).predict("own", n=n) == pytest.approx(n * math.exp(exponent))


@pytest.mark.parametrize("damage", [{"features": (0, 2)}, {"leaves": (0,)}, {"thresholds": (1,)}])
def test_a_tree_that_would_read_past_its_tables_is_refused(tmp_path, damage):
    with pytest.raises(InputError, match=r"boosting\.trees\[0\]"):
        loaded(tmp_path, **damage)
