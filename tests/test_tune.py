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


def test_the_fastest_right_tiling_wins(monkeypatch, tmp_path):
    variant, default = tuning.default_of(parse_shape("1,64,2,64"))
    *_, winner, wrong, broken = tilings = list(islice(neighbourhood(default, variant), 9))
    times = {tuning.spelled(x): 20.0 - place for place, x in enumerate(tilings)}
    inputs = Case.inputs

    def ours(case, inputs, tiling):
        return lambda *qkv: peers.ours(case, inputs)(*qkv) * (2 if tiling == wrong else 1)

    monkeypatch.setenv("FLASH3_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Case, "inputs", lambda case, _="": inputs(case, "cpu"))
    monkeypatch.setattr(contest, "with_peak_memory", lambda call: (call(), 0))
    monkeypatch.setattr(command, "has_hopper", lambda: True)
    monkeypatch.setattr(tuning, "ours", ours)
    monkeypatch.setattr(tuning, "compile_all", lambda *_: {broken: Run(note="did not compile")})
    monkeypatch.setattr(tuning, "time_interleaved", lambda calls, _: {name: times[name] for name in calls})
    output = invoke("tune", "1,64,2,64", "--causal", "--budget", "9").stdout
    assert output.splitlines()[-1] == f"tiling={tuning.spelled(winner)}"
    assert output.count("(default)") == 2
    assert "wrong: off by" in output
    assert "did not compile" in output


@pytest.mark.parametrize("arguments", ["1,2,3", "1,64,2,512", "1,64,2,64 --budget 0"])
def test_bad_arguments_are_refused(arguments):
    assert invoke("tune", *arguments.split()).exit_code == 2


def test_another_device_is_refused(monkeypatch):
    monkeypatch.setattr(command, "has_hopper", lambda: False)
    assert "needs a Hopper GPU" in invoke("tune", "1,64,2,64").stderr
