"""Timing with no pauses, on a model of a CUDA stream whose clock the test chooses."""

import math
import random
from dataclasses import replace
from itertools import groupby, pairwise

import pytest
import torch

from flash3.profiling import contest, continuous
from flash3.profiling.continuous import HostBoundError, time_paired, time_sustained
from flash3.profiling.report import markdown
from flash3.profiling.results import INTERFACES, Comparison, Report, Result, Run
from flash3.profiling.workloads import CASES
from tests.bench import run_bench, simulate_gpu


class Stream:
    """The host's and the GPU's time in microseconds. `slowdown` of the GPU's time stretches a kernel."""

    def __init__(self, monkeypatch, slowdown=lambda now: 1):
        self.host = self.gpu = 0.0
        self.slowdown, self.kernels = slowdown, []
        monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: Event(self))
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: self.wait(self.gpu))
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.queue(cycles / 2000))

    def wait(self, until):
        self.host = max(self.host, until)

    def queue(self, us):
        start = max(self.gpu, self.host)
        self.gpu = start + us
        return start

    def call(self, name, gpu_us, host_us=50):
        def launch():
            self.host += host_us
            start = self.queue(gpu_us * self.slowdown(self.gpu))
            self.kernels.append((name, start, self.gpu))

        return launch


class Event:
    def __init__(self, stream):
        self.stream = stream

    def record(self):
        self.at = self.stream.queue(0)

    def query(self):
        return self.at <= self.stream.host

    def synchronize(self):
        self.stream.wait(self.at)

    def elapsed_time(self, later):
        assert later.query()
        return (later.at - self.at) / 1e3


@pytest.mark.parametrize("ratio", [1, 1.03])
@pytest.mark.parametrize("period_us", [2e4, 1e5, 2e6])
def test_pairing_resolves_3_percent_while_the_clock_swings_by_10(monkeypatch, ratio, period_us):
    rng = random.Random(0)

    def slowdown(now):
        return (1 + 0.1 * math.sin(math.tau * now / period_us)) * rng.gauss(1, 0.01)

    stream = Stream(monkeypatch, slowdown)
    found = time_paired(stream.call("a", 1500 * ratio, host_us=300), stream.call("b", 1500))
    assert found.ratio == pytest.approx(ratio, abs=0.005)
    assert 0 < found.margin < 0.01
    assert found.baseline_us == pytest.approx(1500, rel=0.1)
    assert stream.gpu < 1.5e6


def test_the_margin_is_reported_where_it_was_saved():
    older = Comparison(INTERFACES, "older", Run(us=101, error=0), 100, 30, 20)
    text = markdown(Report("H100", comparisons=[older, replace(older, case="newer", margin=0.002)]))
    assert "| older | 101 | 100 | 1.010 | - | 30.0 |" in text
    assert "| newer | 101 | 100 | 1.010 | 0.002 | 30.0 |" in text


def test_each_is_timed_after_a_second_of_its_own_load_with_no_gap(monkeypatch):
    stream = Stream(monkeypatch)

    began = {}

    def throttled(name, us):
        burst, slow = stream.call(name, us), stream.call(name, 1.25 * us)

        def call():
            if not stream.kernels or stream.kernels[-1][0] != name:
                began[name] = stream.gpu
            (slow if stream.gpu - began[name] > 0.99e6 else burst)()

        return call

    times = time_sustained({"a": throttled("a", 1000), "b": throttled("b", 4000), "c": throttled("c", 200)})
    assert times == pytest.approx({"a": 1250, "b": 5000, "c": 250})
    loads = [list(kernels) for _, kernels in groupby(stream.kernels, lambda kernel: kernel[0])][3:]
    assert [turn[0][0] for turn in loads] == list("abcba")
    assert all(one[2] == other[1] for turn in loads for one, other in pairwise(turn))


def test_four_contenders_in_two_passes_take_under_25_s(monkeypatch):
    stream = Stream(monkeypatch)
    for us in (1400, 4600):
        slows_at = stream.gpu + 40 * us  # once the repeats are chosen
        stream.slowdown = lambda now, slows_at=slows_at: 1.15 if now > slows_at else 1
        times = time_sustained({name: stream.call(name, us) for name in "abcd"})
        assert times == pytest.approx(dict.fromkeys("abcd", 1.15 * us))
    assert 16e6 < stream.gpu < 24e6


def test_a_slow_host_is_noticed_and_one_stall_does_no_harm(monkeypatch):
    stream = Stream(monkeypatch)
    with pytest.raises(HostBoundError, match="in chatty"):
        time_sustained({"chatty": stream.call("chatty", 100, host_us=120)})
    launch, stalls = stream.call("busy", 100, host_us=80), [stream.host + 1.05e6]

    def stalling():
        if stalls and stream.host > stalls[0]:
            stream.host = stalls.pop() + 2e5
        launch()

    assert time_sustained({"busy": stalling}) == pytest.approx({"busy": 100})
    assert not stalls


@pytest.mark.gpu
def test_sustained_time_of_a_real_kernel(monkeypatch):
    monkeypatch.setattr(continuous, "LOAD_MS", 50)
    monkeypatch.setattr(continuous, "WINDOW_MS", 10)
    times = time_sustained({"sleep": lambda: torch.cuda._sleep(2_000_000)}, rounds=1)
    assert 500 < times["sleep"] < 50_000  # the GPU may be shared


def test_a_sustained_run_is_kept_apart_from_a_burst(monkeypatch, tmp_path):
    simulate_gpu(monkeypatch)
    monkeypatch.setattr(contest, "time_sustained", lambda calls: {"flash3": 200, "standard": 300})
    burst, sustained, both = (tmp_path / name for name in ("burst.json", "sustained.json", "both.md"))
    case = ("--shape", "1,32,2,16", "--peers", "standard")
    assert run_bench(*case, "--json", burst).exit_code == 0
    assert run_bench(*case, "--sustained", "--json", sustained).exit_code == 0
    burst.write_text(burst.read_text().replace(',\n   "sustained": false', ""))  # an older file
    assert "sustained" not in burst.read_text()
    charts = ("--plot", tmp_path / "bars.png", "--overview", tmp_path / "dots.png")
    assert run_bench("--load", burst, "--load", sustained, "--markdown", both, *charts).exit_code == 0
    text = both.read_text(encoding="utf-8")
    assert "| 1,32,2,16 | 100.0 | 100.0 |" in text
    assert "| 1,32,2,16 (sustained) | 200.0 | 300.0 |" in text
    assert "| forward custom | 1.00 |" in text
    assert "| forward custom (sustained) | 1.50 |" in text


def test_tables_across_groups_mark_sustained_results():
    runs = {"flash3": Run(us=100), "flash3-fp8": Run(us=50), "fa4": Run(us=200)}
    cases = (CASES["alibi"], CASES["8bit-d64-s4096"])
    bursts = [Result(case.name, case.group, case.shape, "forward", 10**10, 50, runs) for case in cases]
    text = markdown(Report("H100", bursts + [replace(each, sustained=True) for each in bursts]))
    assert "| alibi | 2.00 | fa4 | - | - |\n| alibi (sustained) | 2.00 | fa4 | - | - |" in text
    assert text.count("each form of flash3\n") == text.count("each form of flash3 (sustained)\n") == 1


def test_no_contender_gets_a_time_if_one_cannot_load_the_gpu(monkeypatch):
    def host_bound(calls):
        raise HostBoundError("too short")

    simulate_gpu(monkeypatch)
    monkeypatch.setattr(contest, "time_sustained", host_bound)
    outcome = run_bench("--shape", "1,32,2,16", "--peers", "standard", "--sustained")
    assert outcome.exit_code == 1
    assert "flash3: too short" in outcome.output
    assert "standard: too short" in outcome.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama-8k", "decode-ragged"], "does not apply to decode-ragged"),
        (["interfaces"], "does not apply to interfaces"),
        (["--host"], "none was given"),
        (["--load", __file__], "measures nothing"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    outcome = run_bench("--sustained", *arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output
