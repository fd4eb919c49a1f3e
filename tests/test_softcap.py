"""softcap: cap * tanh(score / cap), before every mask."""

import pytest

from tests.cases import assert_same_bits, check, dense, run
from tests.terms import EVERY_SHAPE, WINDOWS, build, sharpened


@WINDOWS
@EVERY_SHAPE
def test_shapes(grad, shape, window):
    check(sharpened(build(shape, dim=128)).with_dlse(), grad, softcap=5.0, **window)


@pytest.mark.backward
@pytest.mark.parametrize("shape", ["odd", "packed"])
@pytest.mark.parametrize("dim", [64, 128])
def test_the_fused_sweep(fused, shape, dim):
    check(sharpened(build(shape, dim=dim)), True, softcap=5.0, causal=True)


@pytest.mark.parametrize("softcap", [0.25, 10, 50.0])
def test_caps(grad, softcap):
    check(sharpened(dense(1, 256, dim=128), 8), grad, softcap=softcap, causal=True)


@pytest.mark.parametrize("scale", [0.0, -0.3, 30.0])
def test_scales(grad, scale):
    """A capped score is finite however large it was, and a hidden one is still hidden."""
    check(dense(1, 70, 150, dim=128), grad, softcap=5.0, softmax_scale=scale, causal=True, slack=2)


def test_zero_is_no_cap(grad):
    case = dense(1, 70, dim=128)
    assert_same_bits(run(case, grad, softcap=0, deterministic=True), run(case, grad, deterministic=True))
