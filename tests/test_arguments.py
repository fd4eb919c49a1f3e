"""Bad input is refused before any work, with a message that names the argument."""

import math

import numpy as np
import pytest
import torch

import flash3
from tests.cases import DEVICE, dense, int32, packed, ragged, randn


def call(function, good, **changes):
    """Makes a good call first, so that a cached plan cannot hide a missing check."""
    function(**good)
    return function(**good | changes)


def operands(case):
    return {"q": case.q, "k": case.k, "v": case.v} | case.lengths


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: None, TypeError, "q must be a torch.Tensor, got NoneType"),
        ("v", lambda x: np.zeros(x.shape), TypeError, "v must be a torch.Tensor, got ndarray"),
        ("q", lambda x: x.int(), TypeError, "q must be float16, .* got torch.int32"),
        ("k", lambda x: x.half(), TypeError, "one dtype, got torch.bfloat16, torch.float16"),
        ("v", lambda x: x.to("meta"), ValueError, "one device, got .* meta"),
        ("q", lambda x: x[0], ValueError, "q must be .* pass cu_seqlens_q"),
        ("k", lambda x: x[None], ValueError, "k must be .* got shape"),
        ("q", lambda x: x[:1], ValueError, "1 in q, 2 in k"),
        ("v", lambda x: x[:, :5], ValueError, "k and v may differ only in head dim"),
        ("q", lambda x: x[..., :32], ValueError, "same head dim, got 32 and 64"),
        ("q", lambda x: x[:, :, :3], ValueError, "multiple of k's, got 3 and 2"),
        ("v", lambda x: x[..., :0], ValueError, "at least 1"),
    ],
)
def test_bad_operands(name, change, error, message):
    good = operands(dense(2, 9, heads=4, heads_kv=2))
    with pytest.raises(error, match=message):
        call(flash3.flash_attn_func, good, **{name: change(good[name])})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("softmax_scale", math.nan, ValueError),
        ("softmax_scale", math.inf, ValueError),
        ("softmax_scale", "0.1", TypeError),
        ("softmax_scale", torch.tensor(0.1), TypeError),
        ("causal", "no", TypeError),
        ("deterministic", [], TypeError),
        ("window_size", 128, TypeError),
        ("window_size", (1, 2, 3), TypeError),
        ("window_size", (1.5, 0), TypeError),
        ("tiling", (128, 128), TypeError),
        ("dropout", 0.1, TypeError),
    ],
    ids=str,
)
def test_bad_options(name, value, error):
    with pytest.raises(error, match=name):
        call(flash3.flash_attn_func, operands(dense(1, 9)), **{name: value})


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        flash3.flash_attn_func(*dense(1, 9).qkv, 0.0)


def test_numpy_scalars_are_numbers():
    q, k, v = dense(1, 21).qkv
    options = {"softmax_scale": np.float32(0.25), "causal": np.True_, "window_size": (np.int64(3), None)}
    out = flash3.flash_attn_func(q, k, v, **options)
    assert torch.equal(out, flash3.flash_attn_func(q, k, v, softmax_scale=0.25, window_size=(3, 0)))


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("cu_seqlens_q", lambda x: x.tolist(), TypeError, "cu_seqlens_q must be a torch.Tensor, got list"),
        ("cu_seqlens_q", lambda x: x.float(), TypeError, "cu_seqlens_q must hold integers"),
        ("cu_seqlens_q", lambda x: x[None], ValueError, r"cu_seqlens_q must have shape \(batch \+ 1,\)"),
        ("cu_seqlens_q", lambda x: None, ValueError, "pass cu_seqlens_q"),
        ("cu_seqlens_k", lambda x: x[:0], ValueError, "cu_seqlens_k must have shape"),
        ("cu_seqlens_k", lambda x: x[:2], ValueError, "2 in cu_seqlens_q, 1 in cu_seqlens_k"),
        ("seqused_k", lambda x: int32([1, 2, 3]), ValueError, "3 in seqused_k"),
        ("seqused_q", lambda x: x.bool(), TypeError, "seqused_q must hold integers"),
        ("q", lambda x: x[None], ValueError, "with cu_seqlens_q, q must be packed"),
    ],
)
def test_bad_lengths(name, change, error, message):
    good = operands(ragged(packed([5, 4], [5, 3])))
    with pytest.raises(error, match=message):
        call(flash3.flash_attn_varlen_func, good, **{name: change(good[name])})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda good: 0, TypeError, "out must be a torch.Tensor"),
        (lambda good: good["out"].float(), TypeError, "out must be torch.bfloat16, got torch.float32"),
        (lambda good: good["out"][:, :5], ValueError, r"out must have shape \(2, 9, 2, 64\)"),
        (lambda good: good["out"].to("meta"), ValueError, "out must be on"),
        (lambda good: good["out"][:1].expand(2, -1, -1, -1), ValueError, "out overlaps itself"),
        (
            lambda good: good["out"].as_strided((2, 9, 2, 64), (1152, 128, 32, 1)),
            ValueError,
            "overlaps itself",
        ),
        (lambda good: good["q"], ValueError, "out overlaps the memory that q spans"),
        (lambda good: good["v"].detach()[:], ValueError, "out overlaps the memory that v spans"),
        (lambda good: good["out"].clone().requires_grad_(), ValueError, "no gradient"),
    ],
)
def test_bad_out(change, error, message):
    case = dense(2, 9)
    good = operands(case) | {"out": case.dout}
    with pytest.raises(error, match=message):
        call(flash3.flash_attn_func, good, out=change(good))


def test_out_is_refused_only_while_a_gradient_is_needed():
    case = dense(2, 9)
    case.k.requires_grad_()
    with pytest.raises(ValueError, match="out= records no gradient"):
        flash3.flash_attn_func(*case.qkv, out=case.dout)
    with torch.no_grad():
        assert flash3.flash_attn_func(*case.qkv, out=case.dout) is case.dout


def test_out_may_sit_beside_the_inputs_in_one_buffer():
    q, k, v, out = randn(4, 2, 9, 2, 64)
    assert torch.equal(flash3.flash_attn_func(q, k, v, out=out), flash3.flash_attn_func(q, k, v))


def test_autograd_notices_that_out_was_overwritten():
    case = dense(2, 9)
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * case.dout).sum()
    flash3.flash_attn_func(*case.qkv, out=case.dout)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("dout", lambda x: x[:, :5], ValueError),
        ("out", lambda x: x.float(), TypeError),
        ("lse", lambda x: x.mT, ValueError),
        ("lse", lambda x: None, TypeError),
        ("dlse", lambda x: x.half(), TypeError),
        ("q", lambda x: None, TypeError),
    ],
)
def test_bad_inputs_to_the_backward_pass(name, change, error):
    case = dense(2, 9).with_dlse()
    good = operands(case) | {"dout": case.dout, "out": case.dout, "lse": case.dlse, "dlse": case.dlse}
    with pytest.raises(error, match=f"^{name} must"):
        flash3.backward(**good | {name: change(good[name])})
