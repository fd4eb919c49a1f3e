"""Tiny transformers models, and their comparison with `eager`: bfloat16 on Hopper, and float32 elsewhere."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

from flash3.hopper.path import HopperPath
from flash3.hopper.serving_path import HopperCache
from flash3.integrations.transformers import NAME, register
from flash3.portable.cache_path import PortableCache
from flash3.portable.path import PortablePath
from tests.cases import DEVICE, HOPPER

transformers = pytest.importorskip("transformers", minversion="5.17")

DTYPE, TOLERANCE = (torch.bfloat16, 2e-2) if HOPPER else (torch.float32, 2e-5)
VOCAB, WINDOW = 96, 8

# Weights this large make attention far from uniform, so that a wrong mask or scale shows.
SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.08}
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
DECODER = SIZES | TOKENS | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 64}
SLIDING = DECODER | {"sliding_window": WINDOW}
# With every expert chosen, no rounding can reroute a token.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "eager"}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", SLIDING),
    "gemma2": ("Gemma2ForCausalLM", SLIDING | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32}),
    "gpt_oss": ("GptOssForCausalLM", SLIDING | EXPERTS),
    "gpt2": ("GPT2LMHeadModel", SIZES | TOKENS | {"scale_attn_by_inverse_layer_idx": True}),
    "bert": ("BertForMaskedLM", SIZES | TOKENS | {"intermediate_size": 64}),
    "vit": (
        "ViTForImageClassification",
        SIZES | {"intermediate_size": 64, "image_size": 48, "num_labels": 64},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS | {"d_model": 128, "d_ff": 64, "num_layers": 1, "num_heads": 2},
    ),
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"]


def build(name, implementation=NAME, **changes):
    register()
    kind, options = MODELS[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    model = kind(kind.config_class(**options | changes, attn_implementation=implementation))
    return model.to(DEVICE, DTYPE).eval()


def with_references(name):
    """The model on flash3, and on eager in float32 and in DTYPE, all with the same weights."""
    plain = build(name, "eager")
    return build(name), copy.deepcopy(plain).float(), plain


def tokens(*shape):
    return torch.randint(1, VOCAB, shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def padding_mask(lengths, side):
    mask = torch.arange(max(lengths), device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


@contextmanager
def running(*passes):
    """Asserts that these passes run, on Hopper as flash3's kernels. Yields each one's problems."""
    path, cache = (HopperPath, HopperCache) if HOPPER else (PortablePath, PortableCache)
    seen = {"forward": [], "backward": [], "attend": []}

    def spy(kind, name, counted_as=None):
        method = getattr(kind, name)

        def call(self, *args, **kwargs):
            seen[counted_as or name].append(self.problem)
            return method(self, *args, **kwargs)

        return mock.patch.object(kind, name, call)

    repeats = nullcontext()
    if HOPPER:
        from flash3.hopper.serving import RepeatedPass

        repeats = spy(RepeatedPass, "__call__", counted_as="attend")
    with spy(path, "forward"), spy(path, "backward"), spy(cache, "attend"), repeats:
        yield seen
    assert all(seen[name] for name in passes), {name: len(calls) for name, calls in seen.items()}


def assert_close(name, actual, exact, plain, floor=0.0):
    """Within a few times the error of eager attention in the same dtype, or of float32's rounding."""
    error, usual = ((x.float() - exact).norm().item() for x in (actual, plain))
    allowed = 3 * usual + TOLERANCE * max(exact.norm().item(), floor)
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def results(model, logits_of):
    logits = logits_of(model).float()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(DEVICE)
    (logits * weights).sum().backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": logits.detach()} | gradients


def compare(name, logits_of, expected_of=None):
    """Checks logits and every gradient, and returns the problems of flash3's forward calls."""
    model, *references = with_references(name)
    with running("forward", "backward") as seen:
        actual = results(model, logits_of)
    exact, plain = (results(each, expected_of or logits_of) for each in references)
    assert actual.keys() == exact.keys()
    # Some gradients, such as that of a key's bias, are only rounding; others have just two entries.
    typical = torch.stack([x.norm() for x in exact.values()]).median().item()
    for key in exact:
        assert_close(key, actual[key], exact[key], plain[key], 0 if key == "logits" else typical)
    return seen["forward"]


@torch.no_grad()
def next_logits(model, prompt, generated):
    """The logits behind each generated token, computed with no cache and no padding."""
    sequence = torch.tensor([prompt + generated[:-1]], device=DEVICE)
    return model(sequence, use_cache=False).logits[0, len(prompt) - 1 :].float()


def assert_greedy(generated, exact, plain):
    """Each token is eager's choice, or ties with it to within eager's own rounding."""
    chosen = exact[range(len(generated)), generated]
    assert (exact.amax(-1) - chosen).max() <= 6 * (plain - exact).abs().max() + 1e-5
