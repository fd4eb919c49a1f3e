"""A bad call on a cache is refused before anything is written, with a message that names the argument."""

import numpy as np
import pytest
import torch

import flash3
from tests.cases import DEVICE, dense, int32, packed, ragged, randn
from tests.serving import E4M3, assert_same_bits, bits, build, check, decodes, run

ONE = torch.ones((), device=DEVICE)


def refuses(call, error, message, **changes):
    """Makes a good call first, so that a cached plan cannot hide a missing check."""
    flash3.flash_attn_with_kvcache(**call.arguments)
    bits(call.memory).fill_(0)
    with pytest.raises(error, match=message):
        flash3.flash_attn_with_kvcache(**call.arguments | changes)
    assert not bits(call.memory).any()


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda x: None, TypeError, "q must be a torch.Tensor, got NoneType"),
        ("q", lambda x: x.int(), TypeError, "q must be float16, .* got torch.int32"),
        ("q", lambda x: x[0], ValueError, r"q must be .* cu_seqlens_q.* got shape \(1, 8, 64\) without"),
        ("q", lambda x: x[:1], ValueError, "1 in q, 2 in k"),
        ("q", lambda x: x[..., :32], ValueError, "q and k_cache must have the same head dim, got 32 and 64"),
        ("q", lambda x: x[:, :, :3], ValueError, "multiple of k_cache's, got 3 and 2"),
        ("q", lambda x: x.to(E4M3), TypeError, "must both have q's dtype"),
        ("q", lambda x: x.clone().requires_grad_(), ValueError, "no gradient, but q requires one"),
        ("k_cache", lambda x: np.zeros(3), TypeError, "k_cache must be a torch.Tensor, got ndarray"),
        ("k_cache", lambda x: x[0], ValueError, r"k_cache must be \(pages, page_size, heads_kv, dim\)"),
        ("k_cache", lambda x: x.to(E4M3), TypeError, "got torch.float8_e4m3fn and torch.bfloat16"),
        ("k_cache", lambda x: x[:1].expand_as(x), ValueError, "k_cache overlaps itself"),
        ("v_cache", lambda x: x[:, :, :1].expand_as(x), ValueError, "v_cache overlaps itself"),
        ("v_cache", lambda x: x[:, :8], ValueError, "k_cache and v_cache may differ only in head dim"),
        ("v_cache", lambda x: x.to("meta"), ValueError, "v_cache must be on"),
        ("k", lambda x: None, ValueError, "got only v"),
        ("v", lambda x: None, ValueError, "got only k"),
        ("k", lambda x: x[0], ValueError, "k must be .* cu_seqlens_k_new"),
        ("k", lambda x: x.float(), TypeError, "k must be torch.bfloat16, got torch.float32"),
        ("v", lambda x: x[:, :, :1], ValueError, r"v must have shape \(2, 1, 2, 64\)"),
        ("cache_seqlens", lambda x: None, ValueError, "needs cache_seqlens"),
        ("cache_seqlens", lambda x: x.tolist(), TypeError, "cache_seqlens must be a torch.Tensor, got list"),
        ("cache_seqlens", lambda x: 5.0, TypeError, "cache_seqlens must be"),
        ("cache_seqlens", lambda x: x.float(), TypeError, "cache_seqlens must hold integers"),
        ("cache_seqlens", lambda x: x[0], ValueError, r"cache_seqlens must have shape \(batch,\)"),
        ("page_table", lambda x: None, ValueError, "in k_cache, which has no page_table"),
        ("page_table", lambda x: x[0], ValueError, "page_table must have shape"),
        ("page_table", lambda x: x[:1], ValueError, "1 in page_table"),
        ("page_table", lambda x: x.float(), TypeError, "page_table must hold integers"),
        ("cache_batch_idx", lambda x: int32([0]), ValueError, "1 in cache_batch_idx"),
        ("cache_leftpad", lambda x: 3, TypeError, "cache_leftpad must be a torch.Tensor, got int"),
        ("cu_seqlens_k_new", lambda x: int32([0, 1, 2]), ValueError, r"got shape \(2, 1, 2, 64\) with it"),
        ("rotary_cos", lambda x: None, ValueError, "got only rotary_sin"),
        ("rotary_cos", lambda x: x[:, :12], ValueError, "multiple of 16"),
        ("rotary_cos", lambda x: x.repeat(1, 2), ValueError, "up to the head dim, 64"),
        ("rotary_cos", lambda x: x[:0], ValueError, "a slot or more"),
        ("rotary_cos", lambda x: x.double(), TypeError, "rotary_cos must be float16"),
        ("rotary_sin", lambda x: x[:5], ValueError, "rotary_sin must have shape"),
        ("rotary_interleaved", lambda x: "yes", TypeError, "rotary_interleaved must be True or False"),
        ("qv", lambda x: randn(2, 1, 8, 32), ValueError, r"qv must have shape \(2, 1, 8, 64\)"),
        ("k_descale", lambda x: ONE, ValueError, "k_descale applies only to"),
        ("num_splits", lambda x: -1, ValueError, "num_splits"),
        ("num_splits", lambda x: 2.5, TypeError, "num_splits"),
        ("window_size", lambda x: 5, TypeError, "window_size"),
        ("softmax_scale", lambda x: float("nan"), ValueError, "softmax_scale"),
        ("out", lambda x: randn(2, 1, 8, 32), ValueError, "out must have shape"),
    ],
)
def test_bad_arguments(name, change, error, message):
    call = build(decodes(5, 40, new=1), dim=64, rotary=64)
    refuses(call, error, message, **{name: change(call[name])})


def test_rotary_needs_new_keys():
    refuses(build(decodes(5, new=1), rotary=64), ValueError, "pass k and v too", k=None, v=None)


@pytest.mark.parametrize(
    ("name", "descale", "error", "message"),
    [
        ("q_descale", ONE, ValueError, "q_descale applies only to .* got torch.bfloat16"),
        ("k_descale", 0.5, TypeError, "k_descale must be a torch.Tensor"),
        ("k_descale", ONE.double(), TypeError, "k_descale must be torch.float32"),
        ("v_descale", ONE.expand(2, 8), ValueError, r"v_descale must broadcast to \(batch, heads_kv\)"),
    ],
)
def test_bad_descales(name, descale, error, message):
    refuses(build(decodes(5, 40, new=1), cache_dtype=E4M3), error, message, **{name: descale})


@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache", "v_cache"])
def test_out_must_not_overlap_an_input(name):
    call = build(decodes(5, 40, new=1), heads=2)
    out = call[name].flatten()[: call["q"].numel()].view_as(call["q"])
    refuses(call, ValueError, f"out overlaps the memory that {name} spans", out=out)


def test_a_cache_that_is_only_read_may_be_expanded():
    call = build(decodes(40, 33), page=None)
    check(call.with_(**{name: call[name][:1].expand_as(call[name]) for name in ("k_cache", "v_cache")}))


def test_numpy_scalars_and_detached_gradients_are_fine():
    call = build(decodes(40, 40))
    expected = check(call)
    call["q"].requires_grad_()
    with torch.no_grad():
        assert_same_bits(run(call.with_(cache_seqlens=np.int64(40), num_splits=np.int32(0))), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cu_seqlens_k": int32([0, 5, 45])}, ValueError, "no cu_seqlens_k"),
        ({"precision": "fp8"}, ValueError, "precision='fp8'"),
        ({"seqused_k": int32([5])}, ValueError, "1 in seqused_k"),
        ({"k": randn(45, 2, 128)}, ValueError, r"^k must be \(pages, page_size"),
        ({"v": randn(9, 16, 2, 128).requires_grad_()}, ValueError, "but v requires one"),
    ],
)
def test_bad_paged_varlen_calls(changes, error, message):
    call = build(decodes(5, 40), pack=True)
    names = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}
    good = {names.get(name, name): x for name, x in call.arguments.items()}
    flash3.flash_attn_varlen_func(**good)
    with pytest.raises(error, match=message):
        flash3.flash_attn_varlen_func(**good | changes)


def test_calls_that_never_split_meet_any_bound():
    plain, varlen = dense(1, 70), ragged(packed([70, 9]))
    for function, arguments in (
        (flash3.flash_attn_func, plain.qkv),
        (flash3.flash_attn_varlen_func, (*varlen.qkv, varlen.lengths["cu_seqlens_q"])),
        (flash3.forward, plain.qkv),
    ):
        assert torch.equal(function(*arguments, num_splits=1)[0], function(*arguments)[0])
        with pytest.raises(ValueError, match="num_splits"):
            function(*arguments, num_splits=-1)


def test_the_portable_path_refuses_a_tiling():
    refuses(build(decodes(5), dtype=torch.float32), ValueError, "only to the Hopper", tiling=flash3.Tiling())


@pytest.mark.hopper
@pytest.mark.parametrize(
    "change",
    [
        lambda x: torch.cat((x[..., :1], x), -1)[..., :-1],
        lambda x: torch.cat((x[..., :8], x), -1)[..., 1:-7],
        lambda x: torch.stack((x, x), -1)[..., 0],
    ],
    ids=["strides", "base", "last stride"],
)
@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_hopper_refuses_a_cache_that_it_would_have_to_copy(name, change):
    call = build(decodes(5, 40, new=1))
    refuses(call, ValueError, None, **{name: change(call[name])})


@pytest.mark.hopper
@pytest.mark.parametrize(
    "sizes",
    [
        {"dim": 264},
        {"dim": 68},
        {"dim": 72, "cache_dtype": E4M3},
        {"dim": 128, "dim_v": 512, "latent": True},
        {"dim": 64, "dim_v": 576, "latent": True},
        {"dim": 64, "dim_v": 512, "latent": True, "cache_dtype": E4M3},
    ],
    ids=str,
)
def test_hopper_refuses_rather_than_falls_back(sizes):
    with pytest.raises(ValueError, match=r"\d"):
        run(build(decodes(5), **sizes))
