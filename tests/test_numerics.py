"""Scores and scales that strain a softmax."""

import pytest
import torch

from tests.cases import DEVICE, check, dense, run


def test_huge_inputs_leave_no_rounding_residue():
    case = dense(1, 1, heads=1).map(lambda x: x.fill_(133120))
    assert (run(case, False)["out"] == 133120).all()


@pytest.mark.parametrize("value", [32, 1024])
def test_hugely_negative_scores_are_not_taken_for_masked(value):
    case = dense(1, 1, 64, dim=128)
    case.q.fill_(value)
    case.k.fill_(-value)
    mean = case.v.float().mean(1, keepdim=True)
    torch.testing.assert_close(run(case, False)["out"].float(), mean, rtol=2**-7, atol=2**-9)


@pytest.mark.backward
@pytest.mark.parametrize(("q", "k", "keys", "dim"), [(133120, 133120, 1, 64), (32, -32, 64, 128)])
def test_gradients_under_a_huge_lse(q, k, keys, dim):
    """The scores are equal, so each key gets an equal share of dout."""
    case = dense(1, 1, keys, dim=dim)
    case.q.fill_(q)
    case.k.fill_(k)
    results = run(case, True)
    assert all(x.isfinite().all() for x in results.values())
    torch.testing.assert_close(results["dv"], (case.dout / keys).expand_as(case.v), rtol=0.02, atol=0)


@pytest.mark.parametrize("rows", [192, 77])
def test_an_lse_far_below_zero(grad, rows):
    """A key past the end, if scored as 0, would have a weight of exp(128) here."""
    case = dense(1, rows)
    case.q.mul_(0.1)[..., 0] = 8
    case.k.mul_(0.1)[..., 0] = -128
    check(case, grad)


def test_inputs_above_unit_variance(grad):
    case = dense(1, 1024, heads=1, dim=128, dtype=torch.float16)
    for x in case.qkv:
        x.mul_(3)
    check(case, grad, causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-6, 1, 4.0])
def test_any_finite_scale(grad, scale, causal):
    check(dense(1, 70), grad, softmax_scale=scale, causal=causal)


PROFILES = {
    "creeping": lambda x: 12 * x,
    "steady": lambda x: 60 * x,
    "steep": lambda x: 600 * x,
    "small steps": lambda x: 5.25 * (8 * x).floor(),
    "one jump": lambda x: 200.0 * (x > 0.6),
    "last key": lambda x: 100.0 * (x == 1),
    "sawtooth": lambda x: 30 * (3.3 * x).frac(),
}


@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("dtype", "causal"), [(torch.bfloat16, True), (torch.float16, False)], ids=str)
def test_scores_that_drift_along_the_keys(grad, profile, direction, dtype, causal):
    """A stale running maximum must not overflow P. One row in three drifts, so neighbours disagree."""
    case = dense(1, 150, 1100, heads=1, dim=128, dtype=dtype)
    position = torch.linspace(0, 1, 1100, device=DEVICE)
    case.k[0, :, 0, 0] = PROFILES[profile](position if direction == 1 else position.flip(0)) / 4
    case.q[..., 0] = 0
    case.q[:, ::3, :, 0] = 4 * 128**0.5
    check(case, grad, causal=causal, slack=2)
