"""alibi_slopes: -slope * |p - j|, with p aligned bottom-right."""

import pytest
import torch

import flash3
from tests.cases import DEVICE, check, dense
from tests.terms import EVERY_SHAPE, WINDOWS, build, slopes


@WINDOWS
@EVERY_SHAPE
def test_shapes(grad, shape, window):
    case = build(shape).with_dlse()
    check(case, grad, alibi_slopes=slopes(len(case.spans_q), case.q.shape[-2]), **window)


@pytest.mark.backward
@pytest.mark.parametrize("shape", ["odd", "packed"])
def test_the_fused_sweep(fused, shape):
    case = build(shape)
    check(case, True, alibi_slopes=slopes(case.q.shape[-2]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: slopes(4),
        lambda: slopes(9)[1::2],
        lambda: slopes(4, 2).T,
        lambda: slopes(4).expand(2, 4),
        lambda: slopes(4).bfloat16(),
        lambda: torch.tensor([0, -0.01, 4, 1e-6], device=DEVICE),
    ],
    ids=["by head", "strided", "transposed", "expanded", "bfloat16", "extreme"],
)
def test_slopes(grad, make):
    check(build("odd"), grad, alibi_slopes=make())


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_the_scale_does_not_touch_the_bias(grad, scale):
    check(build("odd"), grad, alibi_slopes=slopes(4), softmax_scale=scale)


def test_a_long_sequence(grad):
    check(dense(1, 70, 9000), grad, alibi_slopes=torch.tensor([0.8, 2**-11], device=DEVICE), causal=True)


def test_a_steep_slope_picks_the_key_on_the_diagonal():
    q, k, v = dense(1, 3, 8).qkv
    out = flash3.flash_attn_func(q, k, v, alibi_slopes=torch.full((2,), 100.0, device=DEVICE))
    assert torch.equal(out, v[:, 5:])
