from perfcal.cli.summary import print_summaries
from perfcal.fit.summary import summarise
from support.made_up import entry


def noisy(count):
    return summarise(
        entry(f"kernel{i}", warnings=(f"differ by {20 + i}%",), warning_codes=("noisy",))
        for i in range(count)
    )


def test_a_few_noisy_models_are_each_named_and_many_share_a_line(capsys):
    print_summaries(noisy(2), as_json=False)
    assert capsys.readouterr().err.splitlines() == [
        "warning: kernel0 on cpu: differ by 20%",
        "warning: kernel1 on cpu: differ by 21%",
    ]
    print_summaries(noisy(9), as_json=False)
    expected = "warning: kernel0 on cpu and, likewise, 8 others: differ by 20%\n"
    assert capsys.readouterr().err == expected
