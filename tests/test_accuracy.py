"""The `flash3 accuracy` command."""

import json
import sys

import pytest
import torch

from flash3.profiling import activations
from flash3.profiling.errors import METHODS, Error, combine
from tests.cases import dense
from tests.test_cli import invoke


def measured(tmp_path, *arguments):
    outcome = invoke(
        "accuracy", *map(str, arguments), "--simulate", "--json", str(tmp_path / "new" / "e.json")
    )
    assert outcome.exit_code == 0, outcome.output
    assert all(name in outcome.output for name in METHODS)
    return json.loads((tmp_path / "new" / "e.json").read_text())["methods"]


@pytest.mark.large
def test_the_recipes_beat_per_head_fp8_on_outliers(tmp_path):
    found = measured(tmp_path, "--seqlen", 1024, "--heads", 2, "--seeds", 2, "--plot", tmp_path / "bars.png")
    assert found["16-bit"]["ratio"] > 50
    assert found["int8"]["ratio"] > found["fp8"]["ratio"] > found["fp8 without rotation"]["ratio"] > 0.9
    assert found["fp8"]["ratio"] > 1.5
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.hopper
@pytest.mark.large
def test_the_kernels_reach_the_simulated_accuracy(tmp_path):
    arguments = ("--seqlen", "2048", "--dim", "64", "--seeds", "1", "--bf16")
    assert "kernels" in invoke("accuracy", *arguments, "--json", str(tmp_path / "kernels.json")).output
    kernels = json.loads((tmp_path / "kernels.json").read_text())["methods"]
    for name, simulated in list(measured(tmp_path, *arguments).items())[1:]:
        assert kernels[name]["rmse"] == pytest.approx(simulated["rmse"], rel=0.1), name


@pytest.mark.parametrize(
    ("pack", "layers"),
    [
        (lambda q, k, v: (q, k, v), 1),
        (lambda q, k, v: {"q": q, "k": k, "v": v, "causal": True, "softmax_scale": 0.1}, 1),
        (lambda q, k, v: [(q, k, v), {"q": q[:, :9], "k": k, "v": v}], 2),
    ],
)
def test_saved_tensors(tmp_path, pack, layers):
    torch.save(pack(*dense(1, 40, heads=4, heads_kv=2).qkv), tmp_path / "qkv.pt")
    found = measured(tmp_path, tmp_path / "qkv.pt")["int8"]
    assert len(found["layers"]) == layers
    assert 0.01 < found["relative"] < 0.05


def test_layers_are_averaged_and_seeds_are_pooled():
    layers = [dict.fromkeys(METHODS, Error(size, size)) for size in (1, 7)]
    assert combine(layers, pooled=False)["fp8"] == (4, 4)
    assert combine(layers, pooled=True)["fp8"] == (5, 5)


@pytest.mark.parametrize(
    "content", [[], 3, {"q": torch.ones(1, 9, 1, 8)}, [torch.ones(9, 8)] * 3, torch.ones(2), "text"]
)
def test_a_file_of_something_else_is_explained(tmp_path, content):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(ValueError, match=r"must hold \(q, k, v\)"):
        activations.load(tmp_path / "other.pt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([__file__], "torch.save"),
        ([__file__, "--model", "gpt2"], "--model does not apply"),
        (["--model", "gpt2", "--seeds", "2"], "--seeds does not apply"),
        (["--text", __file__], "--text does not apply"),
        (["--model", "gpt2"], "needs transformers"),
    ],
)
def test_bad_arguments_are_explained(monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "transformers", None)
    outcome = invoke("accuracy", *arguments)
    assert outcome.exit_code == 2
    assert message in outcome.output


@pytest.mark.large
def test_a_model_is_recorded_and_saved(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2, "is": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 9}
    config = transformers.MistralConfig(vocab_size=4, hidden_size=64, intermediate_size=8, **sizes)
    transformers.MistralModel(config).save_pretrained(tmp_path)

    saved = tmp_path / "layers.pt"
    live = measured(tmp_path, "--model", tmp_path, "--seqlen", 50, "--heads", 3, "--save", saved)
    assert measured(tmp_path, saved) == live
    _, layer = activations.load(saved)
    assert layer.q.shape == layer.k.shape == (1, 50, 3, 16)
    assert layer.options == {"causal": True, "softmax_scale": 0.25, "window_size": (8, 8)}
