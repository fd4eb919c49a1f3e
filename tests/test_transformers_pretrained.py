"""Pretrained models on the portable path, and the manual's code. Skipped if the hub is out of reach."""

import re
from pathlib import Path

import pytest
import torch

from flash3.integrations.transformers import NAME, register
from tests import hf
from tests.cases import GPU
from tests.hf import transformers

pytestmark = [pytest.mark.large, pytest.mark.skipif(GPU, reason="for the portable path on a CPU")]
GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
TEXTS = ["The capital of France is Paris, and that of Italy is", "One, two,"]


def download(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def on_both(model, run):
    register()
    model.set_attn_implementation("eager")
    expected = run()
    model.set_attn_implementation(NAME)
    with hf.running("forward"):
        return run(), expected


def test_gpt2_generates_the_same_text():
    model = download(transformers.AutoModelForCausalLM, GPT2)
    tokenizer = download(transformers.AutoTokenizer, GPT2, padding_side="left", pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    actual, expected = on_both(
        model,
        lambda: model.generate(**batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True),
    )
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-5)


@torch.no_grad()
def test_bert_gives_the_same_logits():
    model = download(transformers.AutoModelForMaskedLM, BERT)
    batch = download(transformers.AutoTokenizer, BERT)(TEXTS, padding=True, return_tensors="pt")
    torch.testing.assert_close(*on_both(model, lambda: model(**batch).logits), atol=1e-3, rtol=1e-5)


def test_the_manual(capsys):
    download(transformers.AutoModelForCausalLM, GPT2)
    manual = (Path(__file__).parents[1] / "docs" / "transformers.md").read_text()
    with hf.running("forward", "attend") as seen:
        exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("Attention is ")
    assert seen["forward"][-1].packed_q
