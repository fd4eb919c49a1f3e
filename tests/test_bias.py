"""An additive attn_mask, and its gradient."""

import math
from dataclasses import replace

import pytest
import torch

import flash3
from tests.cases import assert_same_bits, check, dense, padded, ragged, run
from tests.terms import PADDED_SHAPES, VIEWS, WINDOWS, bias, boolean, build, patchy

KINDS = pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.float32, 128)], ids=str)


@WINDOWS
@PADDED_SHAPES
def test_shapes(grad, shape, window):
    case = build(shape).with_dlse()
    check(case, grad, attn_mask=bias(case).requires_grad_(), **window)


@pytest.mark.backward
@PADDED_SHAPES
def test_a_bias_that_needs_no_gradient(shape):
    case = build(shape)
    check(case, True, attn_mask=bias(case, "1hqk"))


@KINDS
@pytest.mark.parametrize("axes", ["1hqk", "b1qk", "b11k", "1h1k", "bhq1", "hqk", "qk", "k"])
def test_broadcasting(grad, axes, dtype, dim):
    case = build("odd", dim=dim).with_dlse()
    check(case, grad, attn_mask=bias(case, axes, dtype).requires_grad_())


@pytest.mark.backward
@KINDS
@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "b11k"])
@pytest.mark.parametrize("shape", ["square", "padded"])
def test_the_fused_sweep(fused, shape, axes, dtype, dim):
    case = build(shape, dim=dim)
    check(case, True, attn_mask=bias(case, axes, dtype).requires_grad_(), causal=True)


@KINDS
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", ["square", "odd"])
def test_strides(grad, shape, view, dtype, dim):
    case = build(shape, dim=dim)
    check(case, grad, attn_mask=VIEWS[view](bias(case, dtype=dtype)).requires_grad_())


def test_a_bias_in_the_other_16_bit_dtype():
    case = build("odd")
    check(case, False, attn_mask=bias(case, dtype=torch.float16))


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_the_scale_does_not_touch_the_bias(grad, scale):
    case = build("odd")
    check(case, grad, attn_mask=bias(case).requires_grad_(), softmax_scale=scale)


@KINDS
def test_minus_infinity_hides(grad, dtype, dim):
    """Single keys, whole tiles and whole rows."""
    case = build("odd", dim=dim).with_dlse()
    hidden = ~(patchy(case) & boolean(case, "bhq1", 0.9))
    results = check(
        case, grad, attn_mask=bias(case, dtype=dtype).masked_fill(hidden, -math.inf).requires_grad_()
    )
    assert not grad or not results["dbias"][hidden].any(), "a hidden key's bias has a gradient"


@KINDS
def test_the_minimum_hides_beside_any_other_value(grad, dtype, dim):
    """As in the masks that Hugging Face builds. A row's first blocks may hold nothing else."""
    case = build("odd", dim=dim)
    shown = patchy(case, cell=128)
    shown[..., -1] = True
    mask = bias(case, dtype=dtype).masked_fill(~shown, torch.finfo(dtype).min)
    check(case, grad, attn_mask=mask.requires_grad_())


@KINDS
@pytest.mark.parametrize("causal", [False, True])
def test_a_row_of_nothing_but_the_minimum_has_equal_weights(grad, dtype, dim, causal):
    """Its LSE is the minimum too, and so no longer tells the backward pass how many keys there are."""
    case = build("odd", dim=dim)
    mask = bias(case, dtype=dtype).masked_fill(boolean(case, "b1q1", 0.2), torch.finfo(dtype).min)
    check(case, grad, attn_mask=mask.requires_grad_(), causal=causal)


@pytest.mark.backward
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("exponent", [14, 19, 21, 23, 25, 29])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_huge_bias_on_whole_rows_changes_nothing_but_their_lse(sign, exponent, causal, dim):
    """The scores are multiples of float32's spacing at the bias, so that only the LSE is rounded."""
    case = dense(2, 300, 333, heads=4, heads_kv=2, dim=dim)
    case = replace(case, q=(case.q / 4).round(), k=(case.k / 4).round())
    options = {"causal": causal, "softmax_scale": max(2.0 ** (exponent - 23), 0.25)}
    plain = torch.zeros_like(bias(case, dtype=torch.float32))
    shifted = plain.masked_fill(boolean(case, "bhq1", 0.01), sign * 1.5 * 2**exponent)
    expected, found = (run(case, True, attn_mask=x.requires_grad_(), **options) for x in (plain, shifted))
    rows = shifted[..., 0].mT != 0
    for name in ("dq", "dk", "dv"):
        error, size = (found[name] - expected[name]).float().norm(), expected[name].float().norm()
        assert error <= 0.003 * size, name
    for name, pick in (("dq", lambda x: x[rows]), ("dbias", lambda x: x.transpose(1, 2)[rows])):
        error, size = pick(found[name] - expected[name]).float().norm(), pick(expected[name]).float().norm()
        assert error <= 0.01 * size, name


@pytest.mark.backward
def test_a_huge_lse_over_more_keys_than_the_call_has_is_taken_as_it_is():
    """As in a step of ring attention."""
    case = dense(1, 70, 256)
    mask = torch.full_like(bias(case, dtype=torch.float32), -20000)
    out, lse = flash3.forward(*case.qkv, attn_mask=mask)
    whole = flash3.backward(case.dout, *case.qkv, out, lse, attn_mask=mask)[2][:, :128]
    k, v = case.k[:, :128], case.v[:, :128]
    part = flash3.backward(case.dout, case.q, k, v, out, lse, attn_mask=mask[..., :128])[2]
    assert (part - whole).float().norm() <= 0.01 * whole.float().norm()


def test_what_lies_past_the_used_rows_and_keys_does_not_count(grad):
    case = build("padded")
    mask = torch.full_like(bias(case), math.nan)
    for sequence, ((_, rows), (_, keys)) in enumerate(zip(case.spans_q, case.spans_k, strict=True)):
        mask[sequence, :, :rows, :keys].normal_()
    check(case, grad, attn_mask=mask.requires_grad_())


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
@pytest.mark.parametrize("axes", ["bhqk", "h11"])
def test_empty_inputs(grad, sizes, axes):
    case = dense(*sizes)
    check(case, grad, attn_mask=bias(case, axes).requires_grad_())


@pytest.mark.backward
@pytest.mark.parametrize("axes", ["bhqk", "1hqk", "qk", "b11k", "bhq1"])
def test_determinism(axes):
    case = dense(5, 300, heads=4, heads_kv=2).with_dlse()
    options = {"attn_mask": bias(case, axes).requires_grad_(), "deterministic": True}
    expected = check(case, True, **options)
    for _ in range(3):
        assert_same_bits(run(case, True, **options), expected)


@pytest.mark.backward
def test_huge_padding_does_not_coarsen_a_deterministic_gradient():
    case = ragged(padded([70, 9], 80), padded([3, 150], 160)).with_dlse()
    options = {"attn_mask": bias(case, "hqk").requires_grad_(), "deterministic": True}
    huge = replace(case.map(lambda x: x.nan_to_num(1e18)), dlse=case.dlse.nan_to_num(1e18))
    assert_same_bits(run(huge, True, **options), check(case, True, **options))


@pytest.mark.backward
def test_only_the_bias_needs_a_gradient():
    case = build("odd")
    mask = bias(case, "hqk").requires_grad_()
    flash3.flash_attn_func(*case.qkv, attn_mask=mask, deterministic=True).backward(case.dout)
    assert torch.equal(mask.grad, check(case, True, attn_mask=mask, deterministic=True)["dbias"])
