"""Which of a model's kernels `validate --command` stands for."""

import pytest

from perfcal.calibration.validation import program_choice
from perfcal_runtime import InputError, Model
from support.made_up import entry, model_file

MINE = entry("mine", built_in=False, variant={"way": "rows"})
OTHER = entry("other", built_in=False, dims=("p",), range={"p": (1, 9)}, variant={"n": "few"})


def test_the_only_program_needs_no_name():
    model = Model(model_file([entry(), MINE]))
    assert program_choice(model, None, "echo {n} {way}", None).kernel.name == "mine"


def test_a_kernel_takes_nothing_of_the_others():
    model = Model(model_file([MINE, OTHER, entry("third", variant={"way": "tiles"})]))
    kernel = program_choice(model, "mine", "echo {n} {way} {threads}", None).kernel
    assert (kernel.dims, dict(kernel.flags)) == (("n",), {"way": ("rows",)})


@pytest.mark.parametrize(
    ("entries", "name", "cause"),
    [
        ([MINE, OTHER], None, "give --kernels with one of mine, other"),
        ([MINE], "yours", "one of mine"),
        ([entry()], None, "it has none"),
        ([MINE, OTHER], "mine", "mine has no {p}, only n, way"),
    ],
)
def test_an_unclear_kernel_is_refused(entries, name, cause):
    with pytest.raises(InputError, match=cause):
        program_choice(Model(model_file(entries)), name, "echo {p}", None)
