"""Views: the layout of a tensor in memory never changes a result."""

import math
from dataclasses import replace

import pytest
import torch

import flash3
from tests.cases import assert_same_bits, check, dense, packed, ragged, run


def moved(layout):
    """Copies a tensor to the view that `layout` picks from fresh memory full of NaN."""
    return lambda x: layout(lambda *shape: x.new_full(shape, math.nan), *x.shape).copy_(x)


LAYOUTS = {
    "heads first": moved(lambda new, *s: new(*s[:-3], s[-2], s[-3], s[-1]).transpose(-2, -3)),
    "rows first": moved(lambda new, *s: new(s[-3], *s[:-3], *s[-2:]).movedim(0, -3)),
    "dim first": moved(lambda new, *s: new(s[-1], *s[:-1]).movedim(0, -1)),
    "one of three": moved(lambda new, *s: new(*s[:-2], 3, *s[-2:])[..., 1, :, :]),
    "middle rows": moved(lambda new, *s: new(*s[:-3], s[-3] + 9, *s[-2:])[..., 4:-5, :, :]),
    "wide rows": moved(lambda new, *s: new(*s[:-1], s[-1] + 8)[..., :-8]),
    "odd rows": moved(lambda new, *s: new(*s[:-1], s[-1] + 1)[..., :-1]),
    "every other": moved(lambda new, *s: new(*s, 2)[..., 0]),
    "unaligned": moved(lambda new, *s: new(math.prod(s) + 1)[1:].view(s)),
}


@pytest.fixture(params=["dense", "packed"])
def case(request):
    if request.param == "dense":
        return dense(2, 100, 150, heads=4, heads_kv=2, dim=128)
    return ragged(packed([70, 33], after=5), heads=4, heads_kv=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(grad, case, layout):
    expected = run(case, grad, causal=True, deterministic=True)
    assert_same_bits(check(case.map(LAYOUTS[layout]), grad, causal=True, deterministic=True), expected)


@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_each_input_has_its_own_strides(grad, case, name):
    check(replace(case, **{name: LAYOUTS["heads first"](getattr(case, name))}), grad)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_out(case, layout):
    out = LAYOUTS[layout](torch.full_like(case.dout, math.nan))
    assert flash3.forward(*case.qkv, **case.lengths, out=out)[0] is out
    assert torch.equal(out, run(case, False)["out"])
    assert out._base.isfinite().sum() == out.numel(), "memory around out was written"


@pytest.mark.backward
@pytest.mark.parametrize("layout", ["heads first", "middle rows", "unaligned"])
def test_strided_results_in_the_backward_pass(case, layout):
    case = case.with_dlse()
    expected = check(case, True, deterministic=True)
    out = LAYOUTS[layout](expected.pop("out"))
    lse, dlse = (LAYOUTS[layout](x[..., None])[..., 0] for x in (expected.pop("lse"), case.dlse))
    grads = flash3.backward(case.dout, *case.qkv, out, lse, dlse=dlse, deterministic=True, **case.lengths)
    assert_same_bits(dict(zip(("dq", "dk", "dv"), grads, strict=True)), expected)


def test_transposed_inputs_of_the_widest_head(grad):
    check(dense(1, 256, dim=256).map(LAYOUTS["heads first"]), grad)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_broadcast_inputs(grad, axis):
    case = dense(3, 90, heads=4)
    repeat = lambda x: x.narrow(axis, 0, 1).expand_as(x)  # noqa: E731
    check(replace(case, q=repeat(case.q), dout=repeat(case.dout)), grad)
    if axis != 1:  # equal keys would leave nothing to attend to
        check(replace(case, k=repeat(case.k), v=repeat(case.v)), grad)


def test_odd_strides_on_axes_of_size_one(grad):
    check(dense(1, 90, heads=1).map(lambda x: x.as_strided(x.shape, (3, 64, 5, 1))), grad)


def test_one_tensor_as_q_k_and_v(grad):
    case = dense(2, 90)
    check(replace(case, k=case.q, v=case.q), grad, softmax_scale=0.03)


@pytest.mark.backward
def test_dout_from_a_sum():
    case = dense(2, 32, heads=4, heads_kv=1, dim=128)
    check(replace(case, dout=case.dout.new_ones(()).expand_as(case.dout)), True)
