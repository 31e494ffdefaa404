"""Which differences between two runs' outputs reject a setting."""

from pathlib import Path

import numpy as np
import pytest

from perfcal.speedup.answers import ERRORS, OUTPUT, Answers, read_answer


def answer(content, name=OUTPUT):
    path = Path("saved.npy" if isinstance(content, np.ndarray) else "saved")
    if isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content.encode())
    return read_answer({name: path})


def compared_with(first, *others, name=OUTPUT):
    answers = Answers(answer(first, name))
    for each in others:
        answers.add_as_it_is(answer(each, name))
    return answers


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sum=1.2345678901234e+08", "sum=1.2345678901239e+08"),
        ("E = -0.1234567D+02 Ry", "E = -0.1234581D+02 Ry"),
        ("x 0.004", "x 0.005"),
        ("x 0x1.54107a183438p+12", "x 0x1.54107a18343ddp+12"),
        ("x  -0.000000   9", "x   0.000000   9.000000000001"),
        ("a nan -inf", "a -nan -inf"),
        ("a 1\nb 2\n", "b 2\r\n\r\na 1\r\n"),
    ],
)
def test_rounding_agrees(old, new):
    answers = compared_with(old)
    assert answers.wrong(answer(new)) is None
    assert answers.not_compared(answer(new)) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("total 20", "total 10"),
        ("count 1000000", "count 999999"),
        ("accuracy 0.9", "accuracy 0.8"),
        ("E = -12.3456", "E = -12.3556"),
        ("E = 1.5", "E = -1.5"),
        ("E = 1.5", "E = nan"),
        ("residual 1e-15", "residual 2e-6"),
        ("residual 1e-7", "residual 1e-3"),
        ("u 1.5e-06\nu 2.5e-06\nu 3.5e-06", "u 1.5e-06\nu 2.5e-06\nu 1.7e-06"),
        ("n 8000000\nn 9000000\nn 3", "n 8000000\nn 9000000\nn 4"),
        ("step 3 time 0.5 energy 4.0", "step 3 time 0.5 energy 5.0"),
        ("took 0.5 s, total 20", "took 0.2 s, total 10"),
        ("2 threads: total 20", "1 threads: total 10"),
        ("threads=1 total=20", "threads=2 total=10"),
        ("elapsed 0.5 checksum 20", "elapsed 0.2 checksum 10"),
        ("test PASSED", "test FAILED"),
        ("md5 858073b45af9dc0a", "md5 e6bd39de76fde32a"),
        ("a 1\na 2", "a 1"),
        ("a 1", "a 1\nWARNING: not converged"),
    ],
)
def test_anything_more_is_wrong_and_the_line_is_quoted(old, new):
    fault = compared_with(old).wrong(answer(new))
    assert "of the output" in fault
    assert repr(old.splitlines()[-1]) in fault or repr(new.splitlines()[-1]) in fault


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("solved in 2 s", "solved in 1 s"),
        ("time: 0.30", "time: 0.15"),
        ("Generation time: 0.023", "Generation time: 0.021"),
        ("Elapsed time (wall clock): 0.30", "Elapsed time (wall clock): 0.15"),
        ("time_ms=30, 12.5 GFlop/s", "time_ms=15, 25.0 GFlop/s"),
        ("0.30s CPU 0.31s WALL", "0.15s CPU 0.16s WALL"),
        ("started 19:55:01", "started 19:56:01"),
        ("Using up to 1 cpu(s) for the solver", "Using up to 2 cpu(s) for the solver"),
        ("OMP_NUM_THREADS=1", "OMP_NUM_THREADS=2"),
        ("thread 0 is here", "thread 0 is here\nthread 1 is here"),
        ("library: OpenBLAS", "library: MKL"),
    ],
)
def test_what_describes_the_run_may_differ_and_is_named(old, new):
    answers = compared_with(old)
    assert answers.wrong(answer(new)) is None
    assert answers.not_compared(answer(new)) == ["times and counts of threads in the output"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("residual 3.1e-15, and 0", "residual 8e-14, and 2e-16"),
        ("residual 1.2e-07", "residual 9.5e-07"),
        ("f 4.1e+04\nf 3.2e+04\nf 2.0e-03", "f 4.1e+04\nf 3.2e+04\nf -7.0e-04"),
    ],
)
def test_numbers_near_zero_agree_and_are_named(old, new):
    answers = compared_with(old)
    assert answers.wrong(answer(new)) is None
    assert answers.not_compared(answer(new)) == ["numbers near zero in the output"]


def test_a_residual_that_varies_as_it_is_must_still_stay_near_zero():
    answers = compared_with("residual 3e-15", "residual 8e-15")
    assert "became 'residual 0.5'" in answers.wrong(answer("residual 0.5"))


def test_only_what_varies_as_it_is_goes_uncompared():
    def table(second, result=7.0, word="ab"):
        return f"in /tmp/{word}\n1 0.10 {result}\n2 {second} 8.0\n"

    answers = compared_with(table(0.11), table(0.13, word="cd"))
    quicker = answer(table(0.05, word="ef").replace("0.10", "0.04"))
    assert answers.wrong(quicker) is None
    assert answers.not_compared(quicker) == ["what varies from run to run in the output"]
    assert "line 2 of the output" in answers.wrong(answer(table(0.05, 7.5)))


def test_a_library_may_add_messages_to_stderr_but_not_change_its_numbers():
    answers = compared_with("total 20", name=ERRORS)
    assert answers.wrong(answer("a notice\ntotal 20", ERRORS)) is None
    assert "'total 20', became 'total 10'" in answers.wrong(answer("total 10", ERRORS))


def test_a_missing_file_is_wrong_and_a_binary_one_is_named():
    answers = compared_with("\0a", name="out.bin")
    assert "not written; details: out.bin" in answers.wrong({})
    assert answers.not_compared(answer("\0a", "out.bin")) == []
    assert answers.wrong(other := answer("\0b", "out.bin")) is None
    assert answers.not_compared(other) == ["out.bin, as binary or large files are not read"]


def test_numpy_arrays_are_compared_by_their_elements():
    old = np.array([[100.0, 1e-9], [np.nan, 50.0]])
    answers = compared_with(old, name="x.npy")
    assert answers.wrong(answer(old + 1e-8, "x.npy")) is None
    assert "x.npy[1, 1], 50.0, became 51.0" in answers.wrong(answer(old + np.diag([0, 1]), "x.npy"))
    assert "has the shape (4,)" in answers.wrong(answer(old.ravel(), "x.npy"))
