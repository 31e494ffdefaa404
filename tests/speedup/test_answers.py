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


def wrong(answers, other):
    return answers.fault(answers.discrepancies(other))


def not_compared(answers, other):
    return answers.not_compared(answers.discrepancies(other))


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
        ("10%\r50%\r100%\nsum 20", "30%\r100%\nsum 20"),
        ("a nan -inf", "a -nan -inf"),
        ("a 1\nb 2\n", "b 2\r\n\r\na 1\r\n"),
    ],
)
def test_rounding_agrees(old, new):
    answers = compared_with(old)
    assert wrong(answers, answer(new)) is None
    assert not_compared(answers, answer(new)) == []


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
        ("sum=20 cores=2", "sum=10 cores=2"),
        ("max 20 min 3", "max 10 min 3"),
        ("Wall shear stress = 20.5", "Wall shear stress = 10.5"),
        ("Core energy: -20.25", "Core energy: -10.25"),
        ("threads,sum\n1,20", "threads,sum\n2,10"),
        ("test PASSED", "test FAILED"),
        ("md5 858073b45af9dc0a", "md5 e6bd39de76fde32a"),
        ("a 1\na 2", "a 1"),
        ("a 1", "a 1\nWARNING: not converged"),
    ],
)
def test_anything_more_is_wrong_and_the_line_is_quoted(old, new):
    fault = wrong(compared_with(old), answer(new))
    assert "of the output" in fault
    assert repr(old.splitlines()[-1]) in fault or repr(new.splitlines()[-1]) in fault


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("solved in 2 s", "solved in 1 s"),
        ("time: 0.30", "time: 0.15"),
        ("sum=20 threads=1", "sum=20 threads=2"),
        ('{"sum": 20, "duration": 0.4}', '{"sum": 20, "duration": 0.2}'),
        ("sum,threads,time_s\n20,1,0.4", "sum,threads,time_s\n20,2,0.2"),
        ("Threads/MPI process: 1", "Threads/MPI process: 2"),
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
    assert wrong(answers, answer(new)) is None
    [part] = not_compared(answers, answer(new))
    assert part.startswith(("times and settings (line", "messages (line"))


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
    assert wrong(answers, answer(new)) is None
    [part] = not_compared(answers, answer(new))
    assert part == f"numbers near zero (line {len(old.splitlines())} of the output)"


def test_a_residual_that_varies_as_it_is_must_still_stay_near_zero():
    answers = compared_with("residual 3e-15", "residual 8e-15")
    assert "became 'residual 0.5'" in wrong(answers, answer("residual 0.5"))


def test_only_what_varies_as_it_is_goes_uncompared():
    def table(first, later, result=7.0, word="ab"):
        return f"in /tmp/{word}\n1 {first} {result}\n2 {later} 8.0\n3 {later} 9.0\n"

    answers = compared_with(table(0.1, 0.11), table(0.1, 0.13, word="cd"))
    assert wrong(answers, quicker := answer(table(0.04, 0.05, word="ef"))) is None
    assert not_compared(answers, quicker)[0].startswith("what varies from run to run (line 1")
    assert "line 2 of the output" in wrong(answers, answer(table(0.1, 0.05, 7.5)))
    assert "'ERROR', is new" in wrong(answers, answer(table(0.1, 0.11, word="ef") + "ERROR"))


def test_a_result_is_compared_beside_a_varying_number_of_the_same_form():
    answers = compared_with("20\n0.31", "20\n0.35")
    assert wrong(answers, answer("20\n0.12")) is None
    assert "'20', became '10'" in wrong(answers, answer("10\n0.12"))


def test_a_file_is_compared_under_another_number():
    answers = compared_with("20", name="result_17.txt")
    assert wrong(answers, answer("20", "result_18.txt")) is None
    assert "'20', became '10'" in wrong(answers, answer("10", "result_18.txt"))


def test_the_program_may_print_a_variable_that_is_tried():
    answers = Answers(answer("solver: cg\nblock size 32, sum 20"), ["MY_SOLVER", "BLOCK"])
    assert wrong(answers, answer("solver: gmres\nblock size 64, sum 20")) is None
    assert wrong(answers, answer("solver: gmres\nblock size 64, sum 10"))


def test_a_long_text_is_compared_at_its_ends_and_named():
    lines = ["1"] * 50_000
    answers = compared_with("\n".join(lines))
    assert "line 50000" in wrong(answers, answer("\n".join([*lines[1:], "2"])))
    lines[25_000] = "2"
    assert "the middle of large ones" in not_compared(answers, answer("\n".join(lines)))[0]


def test_a_library_may_add_messages_to_stderr_but_not_change_its_numbers():
    answers = compared_with("total 20", name=ERRORS)
    assert wrong(answers, answer("a notice\ntotal 20", ERRORS)) is None
    assert "'total 20', became 'total 10'" in wrong(answers, answer("total 10", ERRORS))


def test_a_missing_file_is_wrong_and_a_binary_one_is_named():
    answers = compared_with("\0a", name="out.bin")
    assert "details: out.bin is missing" in wrong(answers, {})
    assert not_compared(answers, answer("\0a", "out.bin")) == []
    assert wrong(answers, other := answer("\0b", "out.bin")) is None
    assert not_compared(answers, other) == [
        "binary files, and all or the middle of large ones (out.bin)"
    ]


def test_numpy_arrays_are_compared_by_their_elements():
    old = np.array([[100.0, 1e-9], [np.nan, 50.0]])
    answers = compared_with(old, name="x.npy")
    assert wrong(answers, answer(old + 1e-8, "x.npy")) is None
    assert "x.npy[1, 1], 50.0, became 51.0" in wrong(
        answers, answer(old + np.diag([0, 1]), "x.npy")
    )
    assert "has the shape (4,)" in wrong(answers, answer(old.ravel(), "x.npy"))
