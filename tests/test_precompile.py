"""`flash3 precompile` builds the very kernels that calls go on to load. Needs no GPU."""

from itertools import product
from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("cutlass", reason="the compiler runs only on Linux")

import flash3
from flash3 import cache_dispatch, dispatch
from flash3.hopper import append, backward, cache, compiler, forward, precompile, quantiser, serving, terms
from flash3.problem import E4M3
from tests.cases import CARD, forget_plans
from tests.test_cli import invoke

BF16 = torch.bfloat16
OPTIONS = {
    "softcap": lambda: {"softcap": 5.0},
    "alibi": lambda: {"alibi_slopes": torch.ones(2)},
    "chunk": lambda: {"attention_chunk": 8},
    "sinks": lambda: {"sinks": torch.ones(2)},
    "dropout": lambda: {"dropout_p": 0.1},
    "mask": lambda: {"attn_mask": torch.ones(16, 16, dtype=torch.bool)},
    "bias-bf16": lambda: {"attn_mask": torch.ones(16, 16, dtype=BF16)},
    "bias-fp16": lambda: {"attn_mask": torch.ones(16, 16, dtype=torch.float16)},
    "bias-fp32": lambda: {"attn_mask": torch.ones(16, 16)},
    "blocks": lambda: {"block_mask": flash3.BlockMask(torch.ones(1, 1, dtype=torch.bool))},
}


@pytest.fixture
def built(monkeypatch, tmp_path):
    """Runs the command, and returns the kernels that it would have compiled."""
    monkeypatch.setenv("FLASH3_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precompile, "_fill", fill := Mock(return_value=0))

    def run(*arguments):
        assert invoke("precompile", "--dtype", "bf16", "--dim", "64", *arguments).exit_code == 0
        return set(fill.call_args.args[0])

    return run


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that calls load, with the CPU passing for a Hopper GPU on which launches do nothing."""
    kernels = set()
    monkeypatch.setattr(dispatch, "is_hopper", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARD)
    monkeypatch.setattr(cache, "launcher", lambda kernel: kernels.add(kernel) or Mock())
    monkeypatch.setattr(compiler, "constant", lambda values: values)
    for module in (append, backward, forward, quantiser, serving, terms):
        monkeypatch.setattr(module, "launching", Mock())
    monkeypatch.setattr(cache_dispatch, "_plans", {})
    forget_plans(monkeypatch)
    return kernels


def rows(dim=64, dtype=BF16):
    return torch.zeros(1, 16, 2, dim, dtype=dtype)


def options_of(names):
    return {key: x for name in names.split(",") if name for key, x in OPTIONS[name]().items()}


def train(names="", **others):
    for window, deterministic, learns in product([(-1, -1), (4, 0)], [False, True], [False, True]):
        q, options = rows().requires_grad_(), options_of(names) | others
        if learns and "bias" in names:
            options["attn_mask"].requires_grad_()
        flash3.flash_attn_func(
            q, q, q, window_size=window, deterministic=deterministic, **options
        ).sum().backward()


def serve(dtype=BF16, cache_dtype=BF16, dim_v=64, **options):
    caches = rows(64, cache_dtype), rows(dim_v, cache_dtype)
    operands = rows(64, dtype), *caches, rows(64, dtype), rows(dim_v, dtype)
    flash3.flash_attn_with_kvcache(*operands, cache_seqlens=0, **options)
    for table_dtype, interleaved in product([BF16, torch.float16, torch.float32], [False, True]):
        table = torch.ones(16, 16, dtype=table_dtype)
        rotary = {"rotary_cos": table, "rotary_sin": table, "rotary_interleaved": interleaved}
        flash3.flash_attn_with_kvcache(*operands, cache_seqlens=0, **rotary, **options)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (100, 0)}], ids=str)
def test_new_lengths_load_no_new_kernel(loaded, options):
    def step(*bounds):
        q, cu_seqlens = torch.zeros(bounds[-1], 2, 64, dtype=BF16, requires_grad=True), torch.tensor(bounds)
        longest = cu_seqlens.diff().max()
        out = flash3.flash_attn_varlen_func(q, q, q, cu_seqlens, cu_seqlens, longest, longest, **options)
        out.sum().backward()
        flash3.flash_attn_with_kvcache(*[q.detach()[None]] * 3, cache_seqlens=bounds[1], **options)
        return set(loaded)

    first = step(0, 70, 200)
    assert first
    assert step(0, 1) == step(0, 9000) == step(*range(0, 3000, 3)) == first


@pytest.mark.parametrize("names", [*OPTIONS, "softcap,sinks", "bias-fp32,blocks,dropout"])
def test_options(built, loaded, names):
    train()
    train(names)
    assert built("--with", names) == loaded


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_options_in_8_bits(built, loaded, precision):
    for names in ("", "alibi"):
        train(names)
        train(names, precision=precision)
    train("dropout")
    assert built("--precision", precision, "--with", "alibi", "--with", "dropout") == loaded


@pytest.mark.parametrize(
    ("kind", "dtypes"), [("plain", (BF16, BF16)), ("e4m3", (BF16, E4M3)), ("e4m3-queries", (E4M3, E4M3))]
)
def test_caches(built, loaded, kind, dtypes):
    for names in ("", "softcap,sinks", *["mask"] * (kind != "e4m3-queries")):
        serve(*dtypes, **options_of(names))
    combinations = "--with", "softcap,sinks", "--with", "mask", "--with", "dropout", "--with", "blocks"
    assert built("--cache", kind, *combinations) - built(*combinations) == loaded


def test_a_latent_cache(built, loaded):
    serve(dim_v=512, qv=rows(512))
    assert built("--latent", "512") - built() == loaded


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--with", "causal"), "an option is one of softcap"),
        (("--with", "softcap,"), "an option is one of softcap"),
        (("--with", "mask,bias-fp32"), "one mask or bias"),
        (("--cache", "int4"), "--cache"),
        (("--latent", "513"), "--latent"),
    ],
)
def test_a_bad_option_is_refused(arguments, cause):
    result = invoke("precompile", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
