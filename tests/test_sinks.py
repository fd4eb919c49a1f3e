"""sinks: one more logit in each row's softmax, and its gradient."""

import math

import pytest
import torch

import flash3
from flash3.sinks import sink_gradient
from tests.cases import DEVICE, check, dense, packed, ragged, verify
from tests.terms import EVERY_SHAPE, WINDOWS, build, sinks


@WINDOWS
@EVERY_SHAPE
def test_shapes(grad, shape, window):
    case = build(shape).with_dlse()
    check(case, grad, sinks=sinks(case.q.shape[-2]).requires_grad_(), **window)


@pytest.mark.backward
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("shape", ["more queries", "packed"])
def test_the_fused_sweep(fused, shape, dim):
    case = build(shape, dim=dim)
    check(case, True, sinks=sinks(case.q.shape[-2]).requires_grad_(), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_strided_sinks_of_any_dtype(grad, dtype):
    check(build("odd"), grad, sinks=sinks(9, dtype)[1::2].requires_grad_())


def test_extreme_sinks(grad):
    extreme = torch.tensor([-math.inf, -200, 200, 0], device=DEVICE, requires_grad=True)
    check(dense(2, 150, 100, heads=4), grad, sinks=extreme, causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_the_scale_does_not_touch_a_sink(grad, scale):
    check(build("odd"), grad, sinks=sinks(4).requires_grad_(), softmax_scale=scale)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dense(2, 5, 0),
        lambda: dense(2, 0, 5),
        lambda: dense(0, 5, 5),
        lambda: ragged(packed([3, 4], after=2), packed([0, 0])),
    ],
    ids=["no keys", "no queries", "no sequences", "packed with no keys"],
)
def test_empty_inputs(grad, make):
    check(make().with_dlse(), grad, sinks=sinks(2).requires_grad_())


@pytest.mark.backward
def test_only_the_sinks_need_a_gradient():
    case, logits = build("odd"), sinks(4).requires_grad_()
    flash3.flash_attn_func(*case.qkv, sinks=logits).backward(case.dout)
    assert torch.equal(logits.grad, check(case, True, sinks=logits)["dsinks"])


def test_the_gradient_ignores_what_a_path_leaves_in_rows_that_see_no_key():
    logits = torch.tensor([3.0])
    lse = torch.tensor([[3.0, 3.0000005, 2.9999995, -math.inf, 3 + math.log(4)]])
    delta = torch.tensor([[math.nan, math.inf, 7, math.nan, 8]])
    dlse = torch.tensor([[1, 10, 100, math.nan, 5]])
    assert sink_gradient(logits, lse, delta, dlse).item() == pytest.approx(111 - 2)
    assert sink_gradient(logits, lse, delta, None).item() == pytest.approx(-2)


@pytest.mark.backward
def test_a_ring_gives_the_sinks_to_one_step():
    """To one in which some rows see no key."""
    case, logits = dense(2, 150, 200, heads=4, heads_kv=2), sinks(4).requires_grad_()
    (k0, k1), (v0, v1) = case.k.split([50, 150], 1), case.v.split([50, 150], 1)
    steps = [(k0, v0, {}), (k1[:, :100], v1[:, :100], {"window_size": (-1, 50)})]
    steps.append((k1[:, 100:], v1[:, 100:], {"causal": True, "sinks": logits}))
    out, lse = flash3.flash_attn_combine(
        *zip(*(flash3.forward(case.q, k, v, **x) for k, v, x in steps), strict=True)
    )
    k, v, options = steps[-1]
    *_, dsinks = flash3.backward(case.dout, case.q, k, v, out, lse, **options, return_dsinks=True)
    dq = sum(flash3.backward(case.dout, case.q, k, v, out, lse, **x)[0].float() for k, v, x in steps)
    results = {"out": out, "lse": lse, "dq": dq.to(out.dtype), "dsinks": dsinks}
    verify(case, results, causal=True, sinks=logits)
