"""The groups `transformers` and `interfaces` of `flash3 bench`, at tiny sizes."""

from dataclasses import replace
from functools import partial

import pytest

from flash3.profiling import bench, interfaces, models, selection
from flash3.profiling.contest import contest
from flash3.profiling.peers import lineup
from flash3.profiling.results import TRANSFORMERS, Report
from tests.bench import run_bench, simulate_gpu
from tests.cases import DEVICE, GPU, HOPPER
from tests.pytorch import counted_passes, hopper_or_stand_in, needs_the_override

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    sizes = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    for name, value in {"LLAMA": sizes | heads, "TOKENS": 32, "PROMPTS": (2, 8), "NEW_TOKENS": 3}.items():
        monkeypatch.setattr(models, name, value)
    monkeypatch.setattr(models, "chat_lengths", lambda total: (9, total - 9))
    monkeypatch.setitem(selection.COMPARISONS, TRANSFORMERS, partial(models.compare_models, DEVICE))
    for name, lengths in (("LARGE", (24, 24)), ("SMALL", (8,))):
        monkeypatch.setattr(interfaces, name, replace(interfaces.LARGE, lengths=lengths, heads=2, heads_kv=1))
    if not GPU:
        models.build_model("cpu")  # transformers probes for a GPU on import
        simulate_gpu(monkeypatch)


def measure(folder, group):
    outcome = run_bench(group, "--json", folder / "run.json", "--markdown", folder / "run.md")
    return outcome, {each.case: each for each in Report.load(folder / "run.json").comparisons}


def test_models_agree_and_are_saved_and_reported(tmp_path):
    with counted_passes() as passes:
        outcome, found = measure(tmp_path, "transformers")
    assert outcome.exit_code == 0, outcome.output
    assert list(found) == list(models.STEPS)
    assert passes["backward"] == 2 * 12 * 2 or (GPU and not HOPPER)  # cases, rounds, layers
    loaded = run_bench("--load", tmp_path / "run.json", "--load", tmp_path / "run.json")
    for text in (outcome.output, loaded.output, (tmp_path / "run.md").read_text()):
        assert all(text.count(name) == 1 for name in found)


@needs_the_override
def test_every_interface_gives_the_direct_result(tmp_path):
    with hopper_or_stand_in():
        outcome, found = measure(tmp_path, "interfaces")
    assert outcome.exit_code == 0, outcome.output
    assert list(found) == list(interfaces.BY_NAME)
    assert all(each.host_us and each.baseline_host_us for each in found.values())
    assert "Added µs" in outcome.output


def test_a_case_that_raises_or_disagrees_does_not_end_the_run(tmp_path, monkeypatch):
    def differing(model):
        return lambda: [model.lm_head.weight.detach() * len(model.config._attn_implementation)]

    steps = {"raises": lambda model: 1 / 0, "differs": differing, "right": models.STEPS["prefill-8k"]}
    monkeypatch.setattr(models, "STEPS", steps)
    outcome, found = measure(tmp_path, "transformers")
    assert outcome.exit_code == 1
    assert [each.failed for each in found.values()] == [True, True, False]
    assert "raises: ZeroDivisionError" in outcome.output
    assert "differs: wrong" in outcome.output


def test_the_model_group_says_what_to_install(monkeypatch):
    monkeypatch.setattr(bench, "find_spec", lambda name: None)
    outcome = run_bench("transformers")
    assert outcome.exit_code == 2
    assert "flash3[models]" in outcome.output


def test_the_jobs_that_warm_the_cache_run():
    for case, direction in selection.underlying_jobs(list(selection.COMPARISONS)):
        assert not contest(case, direction, lineup(group=case.group)).failed
