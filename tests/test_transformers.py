"""Logits and gradients of transformers models on flash3, against eager attention."""

import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from flash3.integrations.transformers import NAME, register
from tests import hf
from tests.cases import DEVICE, HOPPER, int32, randn
from tests.hf import transformers

on_cpu_only = pytest.mark.skipif(
    HOPPER, reason="covers host code, and would be slow beside the kernels' compiles"
)
SIZES = [13, 1, 10, 4, 20]  # two rows of 24


def packed_positions(rows):
    return torch.cat([torch.arange(size, device=DEVICE) for size in SIZES]).view(rows, -1)


def one_by_one(model):
    return torch.cat([model(each).logits[0] for each in hf.tokens(1, 48).split(SIZES, 1)])


@torch.no_grad()
def eager_finds_sequences(name):
    model = hf.build(name, "eager").float()
    logits = model(hf.tokens(1, 48), position_ids=packed_positions(1), use_cache=False).logits[0]
    return torch.allclose(logits, one_by_one(model), atol=0.05)


@pytest.mark.parametrize("name", [*hf.DECODERS, "bert"])
def test_unpadded_batches_need_no_mask(name):
    ids = hf.tokens(2, 24)
    problems = hf.compare(name, lambda model: model(ids, attention_mask=torch.ones_like(ids)).logits)
    assert not any(problem.mask_dtype for problem in problems)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [*hf.DECODERS, "bert"])
def test_padding(name, side):
    ids, mask = hf.tokens(3, 24), hf.padding_mask([24, 5, 17], side)
    problems = hf.compare(name, lambda model: model(ids, attention_mask=mask).logits[mask.bool()])
    assert all(problem.mask_dtype == torch.bool for problem in problems)


def test_vit():
    pixels = randn(4, 3, 48, 48)
    hf.compare("vit", lambda model: model(pixels.to(model.dtype)).logits)


@pytest.mark.parametrize(("rows", "bounds"), [(1, False), (2, False), (1, True)])
@pytest.mark.parametrize("name", hf.DECODERS)
def test_packed_sequences(name, rows, bounds):
    if not bounds and not eager_finds_sequences(name):
        pytest.skip("in this release the model does not make its mask from position_ids")
    cu_seqlens = int32(list(accumulate(SIZES, initial=0)))
    extra = {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens} if bounds else {"use_cache": False}
    ids, positions = hf.tokens(1, 48).view(rows, -1), packed_positions(rows)
    problems = hf.compare(
        name, lambda model: model(ids, position_ids=positions, **extra).logits.flatten(0, 1), one_by_one
    )
    assert all(problem.packed_q for problem in problems)


def test_bounds_and_padding_both_apply():
    mask, cu_seqlens = (torch.arange(48, device=DEVICE) != 30)[None], int32([0, 20, 48])
    ids, bounds = hf.tokens(1, 48), {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
    parts = list(zip(ids.split([20, 28], 1), mask.split([20, 28], 1), strict=True))
    hf.compare(
        "llama",
        lambda model: model(ids, mask, **bounds).logits,
        lambda model: torch.cat([model(*part).logits for part in parts], 1),
    )


def additive(keep, dtype):
    return torch.zeros(keep.shape, dtype=dtype, device=DEVICE).masked_fill(~keep, torch.finfo(dtype).min)


@pytest.mark.parametrize("boolean", [True, pytest.param(False, marks=on_cpu_only)])
def test_a_4d_mask_is_the_whole_mask(boolean):
    ids, keep = hf.tokens(2, 24), (randn(2, 1, 24, 24) > 0) | torch.eye(24, device=DEVICE).bool()

    def with_bias(model):
        return model(ids, additive(keep, model.dtype)).logits

    hf.compare("llama", (lambda model: model(ids, keep).logits) if boolean else with_bias, with_bias)


def mask_for(model, maker, **extra):
    model.config.attention_chunk_size = model.config.sliding_window = 5
    embeds = torch.empty(2, 24, 0, dtype=model.dtype, device=DEVICE)
    return getattr(transformers.masking_utils, maker)(model.config, embeds, None, None, **extra)


@pytest.mark.parametrize(
    ("maker", "extra", "dense"),
    [
        ("create_chunked_causal_mask", {}, True),
        ("create_causal_mask", {"or_mask_function": lambda b, h, q, k: k < 7}, True),
        ("create_causal_mask", {"and_mask_function": lambda b, h, q, k: (q - k) % 2 == 0}, True),
        ("create_bidirectional_sliding_window_mask", {}, False),
    ],
)
def test_mask_functions(maker, extra, dense):
    ids = hf.tokens(2, 24)
    problems = hf.compare("llama", lambda model: model(ids, mask_for(model, maker, **extra)).logits)
    assert all((problem.mask_dtype == torch.bool) == dense for problem in problems)


@on_cpu_only
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mask_that_the_model_alters(in_place):
    def logits(model):
        mask = mask_for(model, "create_causal_mask")
        mask = mask if in_place else mask.clone()
        mask[..., 20] = 0
        return model(hf.tokens(2, 24), mask).logits

    hf.compare("llama", logits)


@on_cpu_only
def test_position_bias_and_cross_attention():
    ids, mask = hf.tokens(2, 24), hf.padding_mask([24, 9], "right")
    hf.compare("t5", lambda model: model(ids, mask, decoder_input_ids=ids[:, :7]).logits)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_mask_implicit(reentrant):
    def logits(model):
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model(hf.tokens(2, 24), use_cache=False).logits

    assert not any(problem.mask_dtype for problem in hf.compare("gpt2", logits))


@on_cpu_only
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_compiled_model_has_one_graph(name):
    ids, mask = hf.tokens(2, 24), hf.padding_mask([24, 9], "left")

    def logits(model):
        return model(ids, mask, use_cache=False).logits[mask.bool()]

    torch.compiler.reset()
    problems = hf.compare(
        name, lambda model: logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits
    )
    assert all(problem.mask_dtype == torch.bool for problem in problems)


@on_cpu_only
def test_compiled_layers_keep_the_window_implicit():
    def logits(model):
        return model(hf.tokens(2, 24), use_cache=False).logits

    def compiled(model):
        for layer in model.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        return logits(model)

    torch.compiler.reset()
    assert not any(problem.mask_dtype for problem in hf.compare("mistral", compiled, logits))


@on_cpu_only
def test_dropout_applies_in_training_only():
    model = hf.build("llama", attention_dropout=0.25)
    with hf.running("forward") as seen:
        model.train()(hf.tokens(1, 8))
        model.eval()(hf.tokens(1, 8))
    assert [problem.dropout for problem in seen["forward"]] == [0.25, 0.25, 0, 0]


def test_float32_weights_under_autocast():
    model = hf.build("llama").float()
    with hf.running("forward", "attend") as seen, torch.autocast(DEVICE.type, torch.bfloat16):
        model.generate(hf.tokens(1, 8), max_new_tokens=2)
    assert all(problem.dtype == torch.bfloat16 for problem in seen["forward"] + seen["attend"])


@pytest.mark.parametrize("name", ["output_attentions", "indices", "block_indices", "head_mask"])
def test_what_would_be_ignored_is_refused(name):
    register()
    x = randn(1, 2, 4, 64)
    with pytest.raises(ValueError, match=name):
        transformers.AttentionInterface()[NAME](None, x, x, x, None, **{name: torch.ones(1)})


def test_an_old_release_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0")
    with pytest.raises(ImportError, match=r"5\.17 or later, found 5\.0\.0"):
        register.__wrapped__()


@on_cpu_only
def test_only_register_imports_transformers():
    code = "import sys, flash3.integrations.transformers; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
