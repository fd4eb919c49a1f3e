"""The benchmark's cases on a KV cache. Without a GPU, a graph is simulated by running its calls again."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flash3
from flash3.problem import E4M3
from flash3.profiling import timing, warming
from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT
from flash3.profiling.report import markdown
from flash3.profiling.results import Report, Result, Run
from flash3.profiling.selection import select
from flash3.profiling.serving import workloads
from flash3.profiling.serving.check import CacheReference
from flash3.profiling.serving.contest import cache_contest, race
from flash3.profiling.serving.peers import FORMS, Form, cache_entrants, ours, sdpa
from flash3.profiling.serving.workloads import CACHE_CASES, CacheCase
from flash3.profiling.workloads import Direction
from tests.bench import run_bench, simulate_gpu

PLAIN = CacheCase("plain", "decode", (48,) * 3, 4, 2, 32, 32)
SPECULATIVE = replace(PLAIN, name="speculative", queries=4, causal=True)
RAGGED = replace(PLAIN, name="ragged", lengths=(20, 48, 1, 30, 9))
PAGED = replace(RAGGED, name="paged", page_size=5)
NARROW = replace(PLAIN, name="e4m3", e4m3=True)
LATENT = replace(PLAIN, name="latent", heads_kv=1, dim=16, dim_v=64, latent=True)
PREFILL = replace(PLAIN, name="prefill", queries=48, causal=True, page_size=16)
small_cases = pytest.mark.parametrize(
    "case", [PLAIN, SPECULATIVE, RAGGED, PAGED, NARROW, LATENT, PREFILL], ids=lambda case: case.name
)


@pytest.fixture(autouse=True)
def _small_rotation(monkeypatch):
    monkeypatch.setattr(workloads, "ROTATION_BYTES", 2.5 * PLAIN.cache_bytes())


@pytest.fixture
def simulated_gpu(monkeypatch):
    simulate_gpu(monkeypatch)


def result(name, **times):
    case, runs = CACHE_CASES[name], {form: Run(us=us) for form, us in times.items()}
    work = (case.flops(), case.floor_us())
    return Result(name, case.group, case.shape, "forward", *work, runs, case.read_bytes())


def test_groups_have_their_cases():
    assert (len(select("decode")), len(select("serving"))) == (13, 4)
    assert len({case.shape for case in select("*")}) == len(select("*"))  # saved runs merge by shape
    lengths = CACHE_CASES["decode-ragged"].lengths
    assert (len(lengths), sum(lengths)) == (52, 200000)


def test_floor_is_the_slower_of_reading_and_arithmetic():
    floors = {name: case.floor_us() for name, case in CACHE_CASES.items()}
    rows = 2 * 64 * 32 * 128 * 2
    assert floors["decode-b64-s8192"] == pytest.approx((2**31 + rows) / 3.16e6)
    assert floors["decode-b64-s8192-e4m3"] == pytest.approx((2**30 + rows) / 3.16e6)
    assert floors["mla-decode-h16"] == pytest.approx(64 * (8192 * 576 + 16 * 1088) * 2 / 3.16e6)
    assert floors["prefill-8k-page16"] == pytest.approx(select("llama-8k")[0].floor_us(Direction.FORWARD))


def test_caches_are_equal_copies_that_fill_the_rotation():
    caches = PLAIN.inputs("cpu").caches
    assert len({cache.data_ptr() for pair in caches for cache in pair}) == 6
    assert all(torch.equal(k, caches[0][0]) and torch.equal(v, caches[0][1]) for k, v in caches)
    assert not torch.equal(*caches[0])


def test_pages_are_shuffled_and_latent_caches_share_a_buffer():
    pages = PAGED.inputs("cpu").page_table.flatten().tolist()
    assert pages != sorted(pages) == list(range(50))
    for k, v in LATENT.inputs("cpu").caches:
        assert k.data_ptr() == v.data_ptr() + 64 * v.itemsize
        assert k.stride(1) == v.stride(1) == 80


@small_cases
def test_every_form_of_flash3_passes_its_check(simulated_gpu, case):
    found = cache_contest(case, ["flash3"])
    extra = {NARROW: ["flash3-e4m3"], PREFILL: ["flash3-contiguous"]}.get(case, [])
    assert list(found.times) == ["flash3", *extra], found.runs
    for name, run in found.runs.items():
        assert run.error < (TOLERANCE_8BIT if name == "flash3-e4m3" else TOLERANCE) / 2


@small_cases
def test_fa3_forms_differ_in_what_they_know_beforehand(simulated_gpu, monkeypatch, case):
    seen = set()

    def attend(q, k, v, scheduler_metadata=None, **options):
        seen.add((options["cache_seqlens"] is not None, scheduler_metadata))
        assert (q.dtype == E4M3) == case.e4m3
        return flash3.flash_attn_with_kvcache(q, k, v, **options)

    module = SimpleNamespace(flash_attn_with_kvcache=attend, get_scheduler_metadata=lambda **sizes: "plan")
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", module)
    found = cache_contest(case, ["fa3"])
    assert found.times.keys() == found.runs.keys()
    fixed = set() if case in (RAGGED, PAGED, PREFILL) else {(False, None)}
    assert seen == {(True, None), (True, "plan")} | fixed


@small_cases
def test_sdpa_is_right_or_refuses(simulated_gpu, case):
    run = cache_contest(case, ["sdpa", "standard"]).runs["sdpa"]
    assert run.error < TOLERANCE / 2 if case in (PLAIN, SPECULATIVE) else run.note.startswith("no ")


def test_check_catches_a_missing_mask_a_lost_row_and_an_unsampled_nan():
    inputs = SPECULATIVE.inputs("cpu")
    reference = CacheReference(SPECULATIVE, inputs)
    right, unmasked = (sdpa(case, inputs)(inputs.q, *inputs.caches[0]) for case in (SPECULATIVE, PLAIN))
    assert reference.error(right) < TOLERANCE < reference.error(right, unmasked)
    right[-1, -1, -1] = 0
    assert reference.error(right) == 1
    right[1, 0, 0, 0] = math.nan
    assert reference.error(right) == math.inf


def test_calls_take_the_caches_in_turn_and_share_a_replay(simulated_gpu):
    inputs, turns = PLAIN.inputs(), []

    def attend(q, k, v):
        turns.append([pair[0] is k for pair in inputs.caches].index(True))
        return sdpa(PLAIN, inputs)(q, k, v)

    assert race(PLAIN, inputs, {"mine": attend})["mine"].us == 100 / 9
    assert turns[-9:] == [0, 1, 2] * 3


def test_failures_at_any_stage_are_noted_and_not_timed(simulated_gpu, monkeypatch):
    inputs, timed = PLAIN.inputs(), []
    right = sdpa(PLAIN, inputs)

    def sample(replay, repeats, sleep_us):
        timed.append(True)
        replay()
        return timing.Cost(gpu=100, host=10)

    def raises_in_capture(q, k, v):
        if k is inputs.caches[1][0]:
            raise RuntimeError("not capturable")
        return right(q, k, v)

    monkeypatch.setattr(timing, "_sample", sample)
    calls = {
        "raises": raises_in_capture,
        "wrong once": lambda q, k, v: right(q, k, v) * (2 if k is inputs.caches[2][0] else 1),
        "wrong later": lambda q, k, v: right(q, k, v) * (2 if timed else 1),
        "right": right,
    }
    runs = race(PLAIN, inputs, calls)
    assert [name for name, run in runs.items() if run.us] == ["right"]
    assert [name for name, run in runs.items() if run.wrong] == ["wrong once", "wrong later"]
    assert runs["raises"].note == "RuntimeError: not capturable"


@pytest.mark.gpu
def test_a_broken_capture_spoils_no_other():
    case = replace(PLAIN, dim=64, dim_v=64)
    inputs = case.inputs()
    right, stream = sdpa(case, inputs), torch.cuda.current_stream()
    calls = {
        "before": right,
        "syncs": lambda q, k, v: right(q, k, v) * (1 + 0 * q.sum().item()),
        "after": right,
    }
    for _ in range(2):
        runs = race(case, inputs, calls)
        assert [name for name, run in runs.items() if run.us] == ["before", "after"]
        assert "captur" in runs["syncs"].note
    assert torch.cuda.current_stream() == stream


def test_options_reach_flash3(simulated_gpu):
    inputs = PLAIN.inputs()
    calls = {"split": ours(PLAIN, inputs, num_splits=2), "scaled": ours(PLAIN, inputs, softmax_scale=1.0)}
    assert [run.wrong for run in race(PLAIN, inputs, calls).values()] == [False, True]


def test_warming_runs_each_form(simulated_gpu):
    tasks = warming._tasks("flash3", (NARROW, Direction.FORWARD))
    assert len(tasks) == len(cache_entrants(["flash3"], NARROW)) == 2
    for task in tasks:
        task()


def test_a_whole_run(simulated_gpu, monkeypatch, tmp_path):
    monkeypatch.setitem(CACHE_CASES, "plain", PLAIN)
    outcome = run_bench(
        "plain", "--pass", "both", "--fp16", "--peers", "sdpa", "--json", tmp_path / "run.json"
    )
    assert outcome.exit_code == 0, outcome.output
    assert "Of bandwidth" in outcome.output
    (saved,) = Report.load(tmp_path / "run.json").results
    assert (saved.shape, saved.ratio) == ("B3 S48, H4/2, D32, Sq 1, fp16", 1)
    assert saved.read_bytes == PLAIN.read_bytes()
    assert run_bench("--load", tmp_path / "run.json", "--plot", tmp_path / "bars.png").exit_code == 0
    monkeypatch.setitem(FORMS, "flash3", Form("flash3", lambda case, inputs: lambda q, k, v: q.clone()))
    assert run_bench("plain", "--peers", "").exit_code == 1


def test_the_summary_gives_each_figure():
    results = [
        result("decode-b1-s1024", flash3=4, cudnn=8, fa3=12),
        result("decode-b1-s8192", flash3=10, cudnn=90, fa3=80),
        result("decode-ragged", flash3=200, fa3=100),
        result("decode-b8-s4096-e4m3", flash3=20, fa3=40, **{"flash3-e4m3": 120, "fa3-fixed": 30}),
        result("decode-b64-s8192-page1", flash3=850),
        result("mla-decode-h16", flash3=200, fa3=260, fa4=1, **{"fa3-planned": 240}),
        result("mla-decode-h128", flash3=200),
        result("prefill-8k-page16", flash3=1000, fa4=2000, **{"flash3-contiguous": 900}),
    ]
    table = markdown(Report("H100", results)).partition("Serving, in sum")[2]
    assert table.splitlines()[4:13] == [
        "| Decode, 16-bit cases | 2.00 | 3 of 10 |",
        "| Decode, B1 S1024 and B1 S8192 | 4.00 | 2 of 2 |",
        "| Decode, e4m3 cases, 16-bit queries | 1.50 | 1 of 3 |",
        "| Decode, e4m3 cases, e4m3 queries | 0.25 | 1 of 3 |",
        "| Decode, worst case | 0.25 | decode-b8-s4096-e4m3 (flash3-e4m3) |",
        "| Page size 1, share of read bandwidth | 80.0% | decode-b64-s8192-page1 |",
        "| MLA decode, 16 heads, ratio to FA3 | 1.20 | mla-decode-h16 |",
        "| MLA decode, 128 heads, ratio to FA3 | - | mla-decode-h128 |",
        "| Paged prefill, ratio to flash3's contiguous call | 0.90 | prefill-8k-page16 |",
    ]


def test_a_case_that_flash3_failed_is_not_left_out_of_the_summary():
    text = markdown(
        Report("H100", [result("decode-b1-s1024", flash3=4, fa3=8), result("decode-ragged", fa3=8)])
    )
    assert "| Decode, 16-bit cases | - | 2 of 10 |" in text
    assert "| Decode, worst case | - | decode-ragged (flash3) |" in text
