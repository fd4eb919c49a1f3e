"""The group `drawn`, and the cross-attention and strides that it needs of a case."""

import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from flash3.profiling import drawn, target, warming
from flash3.profiling.architectures import BIDIRECTIONAL, CROSS, LANGUAGE, Layer
from flash3.profiling.check import TOLERANCE, check
from flash3.profiling.contest import bind, contest
from flash3.profiling.drawn import draw
from flash3.profiling.peers import CONTENDERS, Contender, fa2, standard
from flash3.profiling.report import markdown
from flash3.profiling.results import Report, Result, Run
from flash3.profiling.selection import jobs_of, select
from flash3.profiling.serving import workloads
from flash3.profiling.serving.contest import cache_contest
from flash3.profiling.serving.workloads import CacheCase
from flash3.profiling.workloads import Case, Direction
from tests.bench import run_bench, simulate_gpu

FORWARD, BACKWARD = Direction
FEW_KEYS = Case("few-keys", "test", (70,) * 3, 10, 2, 40, 40, cross_keys=13)
MANY_KEYS = Case("many-keys", "test", (9,) * 2, 14, 2, 16, 16, cross_keys=101, heads_first=True)
CAUSAL = Case("causal", "test", (67,) * 2, 4, 2, 80, 80, True, torch.float16, heads_first=True)


@pytest.fixture
def tiny(monkeypatch):
    """Draws that a CPU runs at once."""
    simulate_gpu(monkeypatch)
    layer = Layer("tiny", 4, 2, 16, (20, 40), gpus=2)
    families = {"LANGUAGE": [layer], "BIDIRECTIONAL": [layer], "CROSS": [layer._replace(cross_keys=(7, 7))]}
    for name, value in (
        families | {"FLOORS_US": (0, 1), "BATCHES": (2, 3), "DECODE_BATCHES": (2, 3)}
    ).items():
        monkeypatch.setattr(drawn, name, value)
    monkeypatch.setattr(workloads, "ROTATION_BYTES", 1)


def result(name, direction, peer_us, read_bytes=0):
    runs = {"flash3": Run(us=100), "fa4": Run(us=peer_us)}
    return Result(name, "drawn", "one shape", direction, 10**10, 50, runs, read_bytes)


def test_a_seed_and_an_index_decide_a_case():
    assert draw(7, 40)[:10] == draw(7, 10) == select(*(f"drawn-7-{index}" for index in range(10)))
    assert not {case.shape for case in draw(7)} & {case.shape for case in draw(8)}
    assert select("drawn", "drawn-3-1", seed=3, count=5) == draw(3, 5)
    assert not any(case.group == "drawn" for case in select("*"))


def test_each_case_has_one_pass_and_keeps_its_dtype():
    jobs = jobs_of(draw(1), [FORWARD], fp16=True)
    assert [case for case, _ in jobs] == draw(1)
    shares = Counter((type(case), way) for case, way in jobs)
    assert shares == {(Case, FORWARD): 14, (Case, BACKWARD): 13, (CacheCase, FORWARD): 13}


@pytest.mark.parametrize("first", range(3))
def test_every_pass_has_every_trait_at_a_sensible_size(first):
    cases = draw(2, 900)[first::3]
    traits = {
        "odd length": lambda case: case.longest % 2,
        "batch 1": lambda case: len(case.lengths) == 1,
        "few heads": lambda case: case.heads <= 8,
        "groups of 5": lambda case: case.heads == 5 * case.heads_kv,
        "groups of 7": lambda case: case.heads == 7 * case.heads_kv,
        "D80": lambda case: case.dim == 80,
        "D96": lambda case: case.dim == 96,
        "fp16": lambda case: case.dtype == torch.float16,
        "heads first": lambda case: case.heads_first,
    }
    if dense := isinstance(cases[0], Case):
        traits |= {"cross": lambda case: case.cross_keys, "causal": lambda case: case.causal}
    for name, has in traits.items():
        assert 0.02 < sum(bool(has(case)) for case in cases) / len(cases) < 0.7, name
    floors = [case.floor_us(case.only) if dense else case.floor_us() for case in cases]
    assert 5 <= min(floors) < 10
    assert 1000 < max(floors) <= 1500


def test_every_layer_divides_among_its_gpus():
    for layer in LANGUAGE + BIDIRECTIONAL + CROSS:
        assert layer.heads % layer.gpus == layer.heads % layer.heads_kv == 0, layer
        assert max(layer.heads_kv, layer.gpus) % min(layer.heads_kv, layer.gpus) == 0, layer


def test_cross_attention_counts_its_own_keys():
    assert MANY_KEYS.shape == "B2 S9, H14/2, D16, Sk 101, heads first"
    assert MANY_KEYS.flops(FORWARD) == 4 * 16 * 2 * 14 * 9 * 101
    assert MANY_KEYS.traffic(FORWARD) == sum(tensor.nbytes for tensor in MANY_KEYS.inputs("cpu")[:4])
    assert MANY_KEYS.traffic(BACKWARD) == 2 * MANY_KEYS.traffic(FORWARD)


@pytest.mark.parametrize("change", [{"causal": True}, {"window": (4, 4)}, {"ragged": True}])
def test_cross_attention_takes_no_mask(change):
    with pytest.raises(ValueError, match="cross-attention"):
        replace(FEW_KEYS, **change)


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("case", [FEW_KEYS, MANY_KEYS, CAUSAL], ids=lambda case: case.name)
def test_contenders_pass_the_check(monkeypatch, case, direction):
    simulate_gpu(monkeypatch)
    assert all(tensor.transpose(1, 2).is_contiguous() == case.heads_first for tensor in case.inputs()[:4])
    runs = contest(case, direction, ["flash3", "standard", "sdpa"]).runs
    assert all(run.us and run.error < TOLERANCE / 2 for run in runs.values()), runs


@pytest.mark.parametrize("direction", Direction)
def test_check_catches_keys_cut_to_the_number_of_queries(direction):
    inputs = MANY_KEYS.inputs("cpu")
    attend = standard(MANY_KEYS, inputs)
    output = bind(lambda q, k, v: attend(q, k[:, :9], v[:, :9]), MANY_KEYS, inputs, direction)()
    assert check(MANY_KEYS, inputs, output) > TOLERANCE


def test_fa2_is_told_both_lengths(monkeypatch):
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", lambda *given, **_: [given[5:7]])
    inputs = MANY_KEYS.inputs("cpu")
    assert fa2(MANY_KEYS, inputs)(*inputs[:3]) == (9, 101)


def test_every_copy_of_a_cache_is_heads_first(monkeypatch):
    simulate_gpu(monkeypatch)
    case = CacheCase("cache", "test", (37,) * 3, 14, 2, 80, 80, dtype=torch.float16, heads_first=True)
    monkeypatch.setattr(workloads, "ROTATION_BYTES", 2 * case.cache_bytes())
    caches = [cache for pair in case.inputs().caches for cache in pair]
    assert [cache.transpose(1, 2).is_contiguous() for cache in caches] == [True] * 4
    assert list(cache_contest(case, ["flash3", "sdpa"]).times) == ["flash3", "sdpa"]


def test_warming_covers_each_pass(tiny, monkeypatch):
    seen = []
    monkeypatch.setattr(warming, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(warming, "_run", lambda task: seen.append(pickle.loads(pickle.dumps(task))))
    monkeypatch.setattr(Contender, "installed", True)
    assert list(warming.warm_caches(jobs_of(draw(4, 3), [FORWARD], False), ["default"], 1))[-1] == (6, 6)
    assert [task.args[:2] for task in seen] == [(name, x) for name in ("flash3", "fa4") for x in draw(4, 3)]
    assert [task.args[2:] for task in seen[:3]] == [(FORWARD,), (BACKWARD,), (FORWARD,)]
    for task in seen[:3]:
        task()


def test_a_whole_run(tiny, monkeypatch, tmp_path):
    saved = tmp_path / "run.json"
    outcome = run_bench("drawn", "--seed", 5, "--count", 7, "--peers", "sdpa", "--json", saved)
    assert outcome.exit_code == 0, outcome.output
    files = {"--markdown": "run.md", "--plot": "bars.png", "--overview": "dots.png"}
    options = [word for option, name in files.items() for word in (option, tmp_path / name)]
    assert run_bench("--load", saved, "--load", saved, *options).exit_code == 0
    text = (tmp_path / "run.md").read_text(encoding="utf-8")
    assert all(f"| {case.name} ({case.shape}) |" in text for case in draw(5, 7))
    assert all(f"### {stage}, drawn (seed 5)" in text for stage in ("Forward", "Backward", "Decode"))
    assert text.endswith("| 7 of 7 |\n")
    monkeypatch.setitem(CONTENDERS, "flash3", Contender(lambda case, inputs: lambda q, k, v: q))
    assert run_bench("drawn-5-0", "--peers", "").exit_code == 1


def test_each_seed_is_summed_up_over_its_passes_even_if_shapes_repeat():
    first = [result("drawn-1-0", "forward", 400), result("drawn-1-1", "backward", 400)]
    second = [result("drawn-1-2", "forward", 50, read_bytes=10**6), result("drawn-2-0", "forward", 300)]
    assert markdown(Report("H100", first).merge(Report("H100", second))).splitlines()[-2:] == [
        "| all drawn (seed 1) | 2.00 | 0.50 | drawn-1-2 | 3 of 3 |",
        "| all drawn (seed 2) | 3.00 | 3.00 | drawn-2-0 | 1 of 1 |",
    ]


def test_profile_finds_a_drawn_case_by_its_name():
    assert target.job("drawn-9-4", "flash3", BACKWARD) == (draw(9)[4], BACKWARD)
    with pytest.raises(ValueError, match="needs --pass backward"):
        target.job("drawn-9-4", "flash3", FORWARD)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["long", "--seed", 3], "describe the group drawn"),
        (["--count", 3], "describe the group drawn"),
        (["drawn", "--count", 0], "--count"),
        (["drawn", "--seed", -1], "--seed"),
        (["drawn-3"], "drawn-SEED-INDEX"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    outcome = run_bench(*arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output
