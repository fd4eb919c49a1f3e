"""The benchmark's arithmetic, checks and reports. A simulated clock stands in for the GPU's."""

import math
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import flash3
from flash3.profiling import peers, timing
from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT, check
from flash3.profiling.contest import bind, contest
from flash3.profiling.peers import CONTENDERS, Contender, entrants, lineup
from flash3.profiling.report import markdown
from flash3.profiling.results import Report, Result, Run, score
from flash3.profiling.selection import parse_shape, select
from flash3.profiling.workloads import CASES, Case, Direction
from tests.bench import run_bench, simulate_gpu

FORWARD, BACKWARD = Direction
DENSE = Case("dense", "test", (96, 96), 4, 2, 32, 32)
SMALL_CASES = [
    DENSE,
    replace(DENSE, name="causal", causal=True, dim_v=16),
    replace(DENSE, name="window", window=(20, 7)),
    replace(DENSE, name="ragged", lengths=(70, 1, 130, 9), ragged=True, causal=True),
]
small_cases = pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
directions = pytest.mark.parametrize("direction", Direction)


def result(case="a", **times):
    runs = {name: Run(us=us) for name, us in times.items()}
    return Result(case, "long", f"shape of {case}", "forward", flops=10**10, floor_us=50, runs=runs)


@pytest.fixture
def simulated_gpu(monkeypatch):
    simulate_gpu(monkeypatch)


def test_groups_have_their_cases():
    sizes = {group: len(select(group)) for group in ("long", "short", "model", "varlen", "8bit")}
    assert sizes == {"long": 12, "short": 12, "model": 10, "varlen": 3, "8bit": 12}
    ragged = [(len(case.lengths), sum(case.lengths)) for case in select("varlen")]
    assert ragged == [(28, 32768), (157, 32768), (1318, 65536)]


def test_patterns_select_each_case_once():
    names = [case.name for case in select("window-128", "window-*", "chat")]
    assert names == ["window-128", "window-1024", "chat"]


@small_cases
def test_pairs_are_those_of_the_mask(case):
    positions = map(torch.arange, case.lengths)
    assert case.pairs() == case.heads * sum(case.sees(each[:, None], each).sum() for each in positions)


def test_floor_is_the_slower_of_arithmetic_and_memory():
    assert CASES["d128-s16384"].floor_us(FORWARD) == pytest.approx(4 * 16384**2 * 2048 / 810e6)
    assert CASES["d128-s16384"].floor_us(BACKWARD) == pytest.approx(10 * 16384**2 * 2048 / 810e6)
    assert CASES["d64-s512-causal"].floor_us(FORWARD) == pytest.approx(4 * 16384 * 2048 * 2 / 3e6)
    assert CASES["d64-s512-causal"].floor_us(BACKWARD) == pytest.approx(8 * 16384 * 2048 * 2 / 3e6)
    assert CASES["8bit-d128-s16384"].floor_us(FORWARD) == pytest.approx(4 * 16384**2 * 2048 / 1320e6)


def test_shape_with_grouped_heads_and_unequal_dims():
    assert parse_shape("2,4096,32/8,192/128").shape == "B2 S4096, H32/8, D192/128"


@small_cases
@directions
def test_flash3_passes_the_check(case, direction):
    inputs = case.inputs("cpu")
    output = bind(peers.ours(case, inputs), case, inputs, direction)()
    assert check(case, inputs, output) < TOLERANCE / 2


@directions
@pytest.mark.parametrize(
    ("name", "case"), [("sdpa", SMALL_CASES[1]), *(("standard", c) for c in SMALL_CASES[:3])]
)
def test_peers_that_run_on_a_cpu_pass_the_check(name, case, direction):
    inputs = case.inputs("cpu")
    output = bind(CONTENDERS[name].build(case, inputs), case, inputs, direction)()
    assert check(case, inputs, output) < TOLERANCE / 2


@directions
def test_check_catches_a_window_that_is_one_key_too_wide(direction):
    case = replace(DENSE, window=(40, 0))
    inputs = case.inputs("cpu")
    output = bind(peers.standard(replace(case, window=(41, 0)), inputs), case, inputs, direction)()
    assert check(case, inputs, output) > TOLERANCE


def test_check_catches_one_lost_row_and_a_nan_in_an_unsampled_head():
    case = replace(DENSE, lengths=(96,) * 3)
    inputs = case.inputs("cpu")
    out = peers.standard(case, inputs)(*inputs[:3])
    out[-1, -1, -1] = 0
    assert TOLERANCE < check(case, inputs, out) < 1
    out[1, 5, 0, 0] = math.nan
    assert check(case, inputs, out) == math.inf


@pytest.mark.parametrize("count", [2, 4, 6])
def test_every_contender_follows_every_other_once(count):
    names = list("abcdef"[:count])
    rounds = [timing.running_order(names, index) for index in range(count)]
    assert all(sorted(order) == names for order in rounds)
    assert len({pair for order in rounds for pair in pairwise(order)}) == count * (count - 1)


def test_samples_last_20_ms_behind_a_sleep_that_covers_the_host(monkeypatch):
    costs = {"long": timing.Cost(gpu=5000, host=10), "chatty": timing.Cost(gpu=100, host=300)}
    samples = []

    def sample(call, repeats, sleep_us):
        samples.append((call(), repeats, sleep_us))
        return costs[call()]

    monkeypatch.setattr(timing, "_sample", sample)
    times = timing.time_interleaved({"long": lambda: "long", "chatty": lambda: "chatty"})
    assert times == {"long": 5000, "chatty": 100}
    timed = samples[-10:]
    assert {(name, repeats) for name, repeats, _ in timed} == {("long", 4), ("chatty", 200)}
    assert min(sleep_us for *_, sleep_us in timed) > 200 * 300


@pytest.mark.parametrize("launches", [1, 4, 5, 7, 40])
def test_calls_that_would_overfill_the_queue_are_not_timed_at_the_hosts_pace(monkeypatch, launches):
    def sample(call, repeats, sleep_us):
        late = repeats * launches > 1000
        return timing.Cost(gpu=300 if late else 20, host=300, late=late)

    monkeypatch.setattr(timing, "_sample", sample)
    assert timing.time_interleaved({"call": lambda: None}) == {"call": 20}


def test_a_call_that_waits_for_the_gpu_is_timed_all_the_same(monkeypatch):
    monkeypatch.setattr(timing, "_sample", lambda *_, **__: timing.Cost(gpu=50, host=50, late=True))
    assert timing.time_interleaved({"call": lambda: None}) == {"call": 50}


@directions
def test_refusals_and_wrong_answers_are_noted_and_not_timed(simulated_gpu, monkeypatch, direction):
    def broken(case, inputs):
        raise RuntimeError("no kernel\nfor this")

    def unmasked(case, inputs):
        return peers.standard(replace(case, window=(-1, -1)), inputs)

    monkeypatch.setitem(CONTENDERS, "broken", Contender(broken))
    monkeypatch.setitem(CONTENDERS, "unmasked", Contender(unmasked))
    found = contest(SMALL_CASES[2], direction, ["flash3", "broken", "unmasked", "cudnn", "standard"])
    assert found.times == {"flash3": 100, "standard": 100}
    assert found.runs["broken"].note == "RuntimeError: no kernel"
    assert found.runs["cudnn"].note == "no windows"
    assert found.runs["unmasked"].wrong


def test_deterministic_case_rejects_a_peer_whose_bits_change(simulated_gpu, monkeypatch):
    def noisy(case, inputs):
        def attend(q, k, v):
            q.register_hook(lambda dq: dq + 1e-3 * torch.rand_like(dq))
            return peers.standard(case, inputs)(q, k, v)

        return attend

    monkeypatch.setitem(CONTENDERS, "noisy", Contender(noisy))
    found = contest(replace(DENSE, deterministic=True), BACKWARD, ["flash3", "noisy"])
    assert list(found.times) == ["flash3"]
    assert found.runs["noisy"].note == "wrong: two calls differ"
    assert not torch.are_deterministic_algorithms_enabled()


def test_lineup_starts_with_flash3_and_leaves_out_what_is_missing(monkeypatch):
    monkeypatch.setitem(CONTENDERS, "absent", Contender(peers.standard, "no_such_package.cute"))
    assert lineup("cudnn", "flex", "cudnn") == ["flash3", "cudnn", "flex"]
    assert not {"absent", "flex"} & set(lineup("default"))
    with pytest.raises(ValueError, match="not installed"):
        lineup("absent")


def test_score_is_the_geometric_mean_against_each_fastest_peer():
    results = [result("a", flash3=100, fa4=800, cudnn=900), result("b", flash3=100, fa4=70, cudnn=50)]
    assert score([*results, result("alone", flash3=100)]) == (pytest.approx(2), 0.5, "b", 2)


def test_a_run_saves_its_results_as_they_come(simulated_gpu, monkeypatch, tmp_path):
    def interrupted(case, inputs):
        if case.longest == 48:
            raise KeyboardInterrupt
        return peers.standard(case, inputs)

    monkeypatch.setitem(CONTENDERS, "standard", Contender(interrupted))
    saved = tmp_path / "new" / "run.json"
    run_bench("--shape", "1,32,2,16", "--shape", "1,48,2,16", "--peers", "standard", "--json", saved)
    assert [each.shape for each in Report.load(saved).results] == ["B1 S32, H2, D16"]


def test_a_whole_run(simulated_gpu, tmp_path):
    options = ("--causal", "--window", 8, 0, "--fp16", "--pass", "both", "--peers", "standard", "--host")
    outcome = run_bench("--shape", "1,32,2/1,16", *options, "--json", tmp_path / "run.json")
    assert outcome.exit_code == 0, outcome.output
    assert "Backward, custom" in outcome.output
    report = Report.load(tmp_path / "run.json")
    assert [(each.direction, each.ratio) for each in report.results] == [("forward", 1), ("backward", 1)]
    assert report.results[0].shape == "B1 S32, H2/1, D16, causal, window (8, 0), fp16"
    assert report.host_us == {"flash3": 10, "standard": 10}


def test_a_wrong_flash3_fails_the_command(simulated_gpu, monkeypatch):
    monkeypatch.setitem(CONTENDERS, "flash3", Contender(lambda case, inputs: lambda q, k, v: v))
    outcome = run_bench("--shape", "1,32,2,16", "--peers", "standard")
    assert outcome.exit_code == 1
    assert "flash3: wrong" in outcome.output


@small_cases
def test_every_8bit_form_passes_its_check(simulated_gpu, monkeypatch, case):
    functions = {name: getattr(flash3, name) for name in ("flash_attn_func", "flash_attn_varlen_func")}
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(**functions))
    found = contest(replace(case, group="8bit"), FORWARD, ["flash3", "fa3"])
    assert not found.failed
    assert len(found.times) == (7 if case.windowed else 9)
    for name in found.times.keys() - {"flash3", "fa3"}:
        assert TOLERANCE / 2 < found.runs[name].error < TOLERANCE_8BIT / 2


def test_8bit_forms_join_other_cases_only_when_named():
    assert entrants(["flash3", "fa3"], DENSE, FORWARD) == ["flash3", "fa3"]
    assert entrants(lineup("flash3-int8"), DENSE, FORWARD) == ["flash3", "flash3-int8"]
    assert entrants(lineup("flash3-int8"), DENSE, BACKWARD) == ["flash3"]


def test_the_8bit_group_from_the_command_line(simulated_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(CASES, "tiny", replace(DENSE, name="tiny", group="8bit"))
    arguments = ("tiny", "--pass", "both", "--peers", "standard", "--plot", tmp_path / "bars.png")
    outcome = run_bench(*arguments)
    assert outcome.exit_code == 0, outcome.output
    assert "Geometric mean, D32" in outcome.output
    wrong = replace(CONTENDERS["flash3-int8"], build=lambda case, inputs: lambda q, k, v: q)
    monkeypatch.setitem(CONTENDERS, "flash3-int8", wrong)
    assert run_bench(*arguments).exit_code == 1


def test_8bit_ratios_are_given_against_each_kind_of_peer():
    def timed(name, fp8):
        times = {"flash3": 10, "flash3-fp8": fp8, "fa3-fp8": 200, "cudnn": 300, "fa4": 400}
        return replace(result(name, **times), group="8bit", shape=CASES[name].shape)

    results = [timed("8bit-d64-s4096", 50), timed("8bit-d64-s16384", 200), timed("8bit-d256-s4096", 100)]
    _, to_fp8, to_16_bit = markdown(Report("H100", results)).split("time over that of")
    assert "| Geometric mean, D64 | 20.00 | 2.00 |" in to_fp8
    assert "| 8bit-d256-s4096 | 30.00 | 3.00 |" in to_16_bit
    assert [each.ratio for each in results] == [4, 1, 2]


def test_saved_runs_merge_into_tables_and_a_plot(tmp_path):
    Report("H100", [result("a", flash3=400, fa4=1), result("b", flash3=50, fa4=100)]).save(
        tmp_path / "1.json"
    )
    Report("H100", [result("a", flash3=100, fa4=125)]).save(tmp_path / "2.json")
    tables, picture = tmp_path / "tables.md", tmp_path / "bars.png"
    loads = ("--load", tmp_path / "1.json", "--load", tmp_path / "2.json")
    assert run_bench(*loads, "--markdown", tables, "--plot", picture).exit_code == 0
    assert run_bench(*loads, "--overview", tmp_path / "overview.png").exit_code == 0
    assert (tmp_path / "overview.png").read_bytes().startswith(b"\x89PNG")
    text = tables.read_text(encoding="utf-8")
    assert "| a | 100.0 | 125.0 | 1.25 | fa4 | 100 | 50% |" in text
    assert "| forward long | 1.58 | 1.25 | a | 2 of 2 |" in text
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_runs_of_different_machines_do_not_merge():
    with pytest.raises(ValueError, match="cannot merge"):
        Report("H100").merge(Report("H200"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lnog"], "no case matches 'lnog'"),
        (["--peers", "fa9"], "unknown peer 'fa9'"),
        (["--shape", "2,128,8"], "a shape is B,S,H,D"),
        (["--shape", "2,0,8,64"], "a shape is B,S,H,D"),
        (["--shape", "2,128,8/3,64"], "do not divide"),
        (["long", "--causal"], "describe a --shape"),
        (["llama-8k-deterministic"], "--pass backward"),
        (["8bit", "--pass", "backward"], "--pass forward"),
        (["decode", "--pass", "backward"], "--pass forward"),
        (["--load", __file__], "was not written by"),
        (["long", "--load", __file__], "measures nothing"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    outcome = run_bench(*arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output


def test_no_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    outcome = run_bench("short")
    assert outcome.exit_code == 1
    assert "needs a CUDA GPU" in outcome.output
