"""A call like the last skips to its launch, and no other does."""

from unittest.mock import Mock

import pytest
import torch

import flash3
from flash3 import dispatch
from tests.cases import forget_plans, randn


@pytest.fixture(autouse=True)
def usual_route(monkeypatch):
    forget_plans(monkeypatch)
    monkeypatch.setattr(dispatch, "forward", Mock(side_effect=dispatch.forward))
    return dispatch.forward


def inputs():
    return [randn(2, 70, heads, 128) for heads in (4, 2, 2)]


def assert_as_usual(q, k, v, **options):
    """A call that is given its `out` is never repeated."""
    out = flash3.flash_attn_func(q, k, v, **options)
    expected = flash3.flash_attn_func(q, k, v, out=torch.empty_like(out), **options)
    assert torch.equal(out, expected)
    return out


def shifted(x):
    """Only its address differs, and is not aligned."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def heads_first(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"softmax_scale": -0.1}, {"softcap": 2.0}, {"precision": "fp8"}],
    ids=str,
)
def test_new_values_take_the_shortcut(usual_route, options):
    outs = [assert_as_usual(*inputs(), **options) for _ in range(3)]
    assert usual_route.call_count == 1 + len(outs)
    assert len({out.data_ptr() for out in outs}) == len(outs)


@pytest.mark.parametrize("change", [shifted, heads_first, lambda x: x[:, :1].expand_as(x)])
@pytest.mark.parametrize("which", range(3))
def test_another_layout_of_one_tensor(which, change):
    usual, other = inputs(), inputs()
    other[which] = change(other[which])
    for qkv in (usual, other, other, usual, usual):
        assert_as_usual(*qkv)


def test_other_dtypes_sizes_and_options():
    q, k, v = inputs()
    assert_as_usual(q, k, v)
    assert assert_as_usual(q.half(), k.half(), v.half()).dtype == torch.float16
    assert_as_usual(q, k, v)
    assert assert_as_usual(q, k, v[..., :64]).shape[-1] == 64
    for options in (
        {"causal": True},
        {"window_size": (3, 0)},
        {"window_size": [5, 0]},
        {"softmax_scale": 1.0},
    ):
        assert_as_usual(q, k, v, **options)
    assert_as_usual(q, k, k)


@pytest.mark.parametrize("which", range(3))
def test_a_gradient_is_recorded_after_calls_that_wanted_none(which):
    qkv = inputs()
    flash3.flash_attn_func(*qkv)
    qkv[which].requires_grad_()
    with torch.no_grad():
        flash3.flash_attn_func(*qkv)
    assert flash3.flash_attn_func(*qkv).requires_grad


def test_bad_input_is_still_refused():
    q, k, v = inputs()
    flash3.flash_attn_func(q, k, v)
    for bad in (v[:, :5], v.half(), v.to("meta"), None):
        with pytest.raises((TypeError, ValueError), match=r"\bv\b"):
            flash3.flash_attn_func(q, k, bad)
