"""`flash3 tune`, with the portable path and a made-up clock in place of the GPU."""

from dataclasses import replace
from itertools import islice

import pytest

import flash3
from flash3.profiling import command, contest, peers, tuning
from flash3.profiling.neighbours import neighbourhood
from flash3.profiling.results import Run
from flash3.profiling.selection import parse_shape
from flash3.profiling.workloads import Case
from tests.test_cli import invoke


@pytest.mark.parametrize("dim", ["16", "64", "72", "128", "192/128", "256"])
def test_the_neighbourhood_is_possible_distinct_and_can_be_pasted(dim):
    variant, default = tuning.default_of(parse_shape(f"1,4096,8,{dim}"))
    tilings = list(islice(neighbourhood(default, variant), 100))
    assert tilings[0] == default
    assert len(set(tilings)) == 100
    for tiling in tilings:
        tiling.check(variant)
        assert eval(tuning.spelled(tiling), {"flash3": flash3}) == tiling


def test_a_window_starts_from_its_own_row():
    case = parse_shape("1,4096,8,64")
    assert tuning.default_of(case) != tuning.default_of(replace(case, causal=True, window=(127, 0)))


@pytest.fixture
def on_the_cpu(monkeypatch, tmp_path):
    inputs = Case.inputs
    monkeypatch.setenv("FLASH3_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Case, "inputs", lambda case, _="": inputs(case, "cpu"))
    monkeypatch.setattr(contest, "with_peak_memory", lambda call: (call(), 0))
    monkeypatch.setattr(command, "has_hopper", lambda: True)


@pytest.mark.usefixtures("on_the_cpu")
def test_over_several_shapes_the_best_compromise_that_is_right_on_all_wins(monkeypatch):
    variant, default = tuning.default_of(parse_shape("1,64,2,64"))
    _, short, long, compromise, wrong = tilings = list(islice(neighbourhood(default, variant), 5))
    times = {default: (10, 100), short: (5, 300), long: (30, 50), compromise: (8, 102), wrong: (1, 1)}

    def ours(case, inputs, tiling):
        factor = 2 if tiling == wrong and case.lengths == (96,) else 1
        return lambda *qkv: peers.ours(case, inputs)(*qkv) * factor

    def clock(calls, *_):
        named = {tuning.spelled(x): times[x] for x in tilings}
        return {name: named[name][call().shape[1] == 96] for name, call in calls.items()}

    monkeypatch.setattr(tuning, "ours", ours)
    monkeypatch.setattr(tuning, "compile_all", lambda *_: {})
    monkeypatch.setattr(tuning, "time_interleaved", clock)
    output = invoke("tune", "1,64,2,64", "1,96,2,64", "--budget", "5").stdout
    assert output.splitlines()[-1] == f"tiling={tuning.spelled(compromise)}"
    assert "1.107" in output  # the root of 1000 / 816
    assert "0.980" in output


@pytest.mark.usefixtures("on_the_cpu")
def test_the_fastest_right_tiling_wins(monkeypatch):
    variant, default = tuning.default_of(parse_shape("1,64,2,64"))
    *_, winner, wrong, broken = tilings = list(islice(neighbourhood(default, variant), 9))
    times = {tuning.spelled(x): 20.0 - place for place, x in enumerate(tilings)}

    def ours(case, inputs, tiling):
        return lambda *qkv: peers.ours(case, inputs)(*qkv) * (2 if tiling == wrong else 1)

    monkeypatch.setattr(tuning, "ours", ours)
    monkeypatch.setattr(tuning, "compile_all", lambda *_: {broken: Run(note="did not compile")})
    monkeypatch.setattr(tuning, "time_interleaved", lambda calls, *_: {name: times[name] for name in calls})
    output = invoke("tune", "1,64,2,64", "--causal", "--budget", "9").stdout
    assert output.splitlines()[-1] == f"tiling={tuning.spelled(winner)}"
    assert output.count("(default)") == 2
    assert "wrong: off by" in output
    assert "did not compile" in output


@pytest.mark.parametrize(
    "arguments",
    ["1,2,3", "1,64,2,512", "1,64,2,64 --budget 0", "1,64,2,64 1,64,2,128", "decode", "gpt2-dropout"],
)
def test_bad_arguments_are_refused(arguments):
    assert invoke("tune", *arguments.split()).exit_code == 2


def test_another_device_is_refused(monkeypatch):
    monkeypatch.setattr(command, "has_hopper", lambda: False)
    assert "needs a Hopper GPU" in invoke("tune", "1,64,2,64").stderr
