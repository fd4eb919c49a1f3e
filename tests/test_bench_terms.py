"""The benchmark's cases with masks, biases and dropout."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import flash3
from flash3.profiling import flex, peers, warming
from flash3.profiling.check import TOLERANCE, check
from flash3.profiling.contest import bind, contest
from flash3.profiling.peers import CONTENDERS, Contender, lineup
from flash3.profiling.report import markdown
from flash3.profiling.results import Report, Result, Run
from flash3.profiling.terms import Terms
from flash3.profiling.workloads import CASES, Case, Direction
from tests.bench import run_bench, simulate_gpu

FORWARD, BACKWARD = Direction
DENSE = Case("dense", "test", (96,) * 3, 4, 2, 32, 32)
PADDED = replace(DENSE, name="padded", terms=Terms(key_lengths=(10, 50, 96)))
BIASED = replace(DENSE, name="biased", terms=Terms(bias=True))
LEARNED = replace(DENSE, name="learned", terms=Terms(bias=True, bias_grad=True))
CAPPED = replace(DENSE, name="capped", causal=True, terms=Terms(softcap=2.0))
ALIBI = replace(DENSE, name="sloped", causal=True, terms=Terms(alibi=True))
SPARSE = replace(DENSE, name="sparse", lengths=(400,) * 2, terms=Terms(density=0.5))
DROPPED = replace(DENSE, name="dropped", lengths=(200,) * 2, causal=True, terms=Terms(dropout_p=0.1))
directions = pytest.mark.parametrize("direction", Direction)


def cases(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def simulated_gpu(monkeypatch):
    simulate_gpu(monkeypatch)


def run_of(monkeypatch, case, direction, build):
    monkeypatch.setitem(CONTENDERS, "rival", Contender(build))
    return contest(case, direction, ["rival"]).runs["rival"]


def test_flops_count_only_visible_pairs():
    keys = CASES["key-padding"].terms.key_lengths
    assert (len(keys), keys[0], keys[-1]) == (16, 256, 2048)
    assert CASES["key-padding"].flops(FORWARD) == 4 * 128 * 16 * 2048 * sum(keys)
    assert CASES["block-sparse"].flops(BACKWARD) == 10 * 128 * 2 * 16 * 8192**2 // 4


def test_every_case_has_a_shape_of_its_own():
    assert len({case.shape for case in CASES.values()}) == len(CASES)


def test_layout_differs_by_head_and_keeps_a_quarter_of_each_row():
    layout = CASES["block-sparse"].terms.layout(16, 8192)
    assert (layout.sum(-1) == 16).all()
    assert len(layout[0].unique(dim=0)) == 16


@directions
@cases(PADDED, BIASED, LEARNED, CAPPED, ALIBI, SPARSE, DROPPED)
def test_flash3_passes_and_attention_without_the_term_fails(monkeypatch, case, direction):
    def plain(case, inputs):
        attend = peers.ours(case, inputs._replace(options={}))
        return lambda q, k, v: attend(q, k, v) + 0 * sum(each.sum() for each in inputs.learned)

    ours = run_of(monkeypatch, case, direction, peers.ours)
    assert not ours.note
    assert ours.error < TOLERANCE / 2
    assert run_of(monkeypatch, case, direction, plain).wrong


@directions
@cases(PADDED, BIASED, LEARNED, DROPPED)
def test_sdpa_passes_and_a_peer_without_the_term_is_noted(case, direction):
    found = contest(case, direction, ["standard", "efficient", "sdpa"])
    assert list(found.times) == ["sdpa"]
    assert found.runs["standard"].note.startswith("not run with")
    assert found.runs["efficient"].note.startswith("RuntimeError")  # it has no CPU kernel


def test_fa3_and_fa4_get_the_cap(monkeypatch):
    def with_lse(*qkv, **options):
        return flash3.flash_attn_func(*qkv, return_lse=True, **options)

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", flash3)
    monkeypatch.setattr(peers, "import_fa4", lambda: SimpleNamespace(flash_attn_func=with_lse))
    assert list(contest(CAPPED, FORWARD, ["fa3", "fa4"]).times) == ["fa3", "fa4"]


def test_a_learned_bias_needs_a_gradient_in_both_passes():
    inputs = LEARNED.inputs()
    assert bind(peers.ours(LEARNED, inputs), LEARNED, inputs, FORWARD)().requires_grad
    *gradients, dbias = bind(peers.ours(LEARNED, inputs), LEARNED, inputs, BACKWARD)()
    assert check(LEARNED, inputs, gradients) == math.inf
    dbias[0, -1, -1] = 0
    assert TOLERANCE < check(LEARNED, inputs, [*gradients, dbias]) < 1


@directions
@pytest.mark.parametrize(
    ("rate", "scale", "timed"),
    [(0.14, 1, True), (0.14, 0.86 / 0.9, True), (0.1, 0.9, False), (0.25, 1, False)],
    ids=["rounded", "rounded with the scale as given", "unscaled", "too many"],
)
def test_dropout_may_round_its_rate_and_no_more(monkeypatch, direction, rate, scale, timed):
    def build(case, inputs):
        return lambda q, k, v: peers.ours(case, inputs, dropout_p=rate)(q, k, v) * scale

    run = run_of(monkeypatch, DROPPED, direction, build)
    assert run.wrong != timed
    assert run.note.startswith("drops 1" if timed else "wrong")


def test_dropout_must_keep_its_mask_for_the_backward_pass(monkeypatch):
    def forgetful(case, inputs):
        def attend(*qkv):
            first, second = (peers.ours(case, inputs)(*qkv) for _ in range(2))
            return first.detach() + (second - second.detach())

        return attend

    assert run_of(monkeypatch, DROPPED, BACKWARD, forgetful).wrong


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@cases(ALIBI, replace(ALIBI, name="both sides", causal=False))
def test_flex_gets_the_slopes(monkeypatch, case):
    monkeypatch.undo()  # PyTorch's compiler would look for the simulated GPU
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    inputs = case.inputs("cpu")
    assert check(case, inputs, peers.flex(case, inputs)(*inputs[:3])) < TOLERANCE / 2


def test_flex_gets_the_blocks_that_it_would_find_itself():
    layout = SPARSE.terms.layout(4, 512)
    built = flex._from_layout(flash3.BlockMask(layout), 512)
    found = create_block_mask(lambda b, h, i, j: layout[0, h, i // 128, j // 128], 1, 4, 512, 512, "cpu")
    for name in ("kv_num_blocks", "q_num_blocks", "full_kv_num_blocks", "full_kv_indices", "full_q_indices"):
        torch.testing.assert_close(getattr(built, name), getattr(found, name), check_stride=True)


def test_groups_bring_their_own_default_peers():
    usual = set(lineup("default"))
    assert set(lineup("default", group="masked")) - usual == {"efficient"}
    assert set(lineup("default", group="flex")) - usual == {"flex"}
    assert lineup("cudnn", group="flex") == ["flash3", "cudnn"]


def test_warming_compiles_flash3_first_and_flex_where_it_runs(monkeypatch):
    warmed = []
    monkeypatch.setattr(warming, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(warming, "_attend", lambda name, case, direction: warmed.append((name, case.name)))
    list(warming.warm_caches([(CASES[name], FORWARD) for name in ("alibi", "bias")], ["default"], 1))
    others = [each for each in warmed if each[0] != "fa4"]
    assert others == [("flash3", "alibi"), ("flash3", "bias"), ("flex", "alibi")]


def test_report_gives_each_case_and_the_model_mean_without_terms():
    def timed(name, direction, **times):
        runs = {peer: Run(us=us) for peer, us in (times | {"flash3": 100}).items()}
        return Result(name, CASES[name].group, CASES[name].shape, direction, 10**10, 50, runs)

    results = [timed("gpt2-dropout", FORWARD, fa2=400), timed("gpt2-dropout", BACKWARD, fa2=300, cudnn=200)]
    results += [timed("llama-8k", FORWARD, fa3=100), timed("alibi", FORWARD, flex=150)]
    text = markdown(Report("H100", results))
    assert "| gpt2-dropout | 4.00 | fa2 | 2.00 | cudnn |" in text
    assert "| alibi | 1.50 | flex | - | - |" in text
    assert "| forward model | 2.00 |" in text
    assert "| forward model without gpt2-dropout | 1.00 |" in text
    assert "flex without" not in text


def test_a_masked_case_from_the_command_line(monkeypatch, tmp_path):
    monkeypatch.setitem(CASES, "learned", replace(LEARNED, group="masked"))
    outcome = run_bench("learned", "--pass", "both", "--peers", "default,sdpa", "--plot", tmp_path / "a.png")
    assert outcome.exit_code == 0, outcome.output
    assert "Masks, biases and dropout" in outcome.output
    assert "efficient: RuntimeError" in outcome.output
