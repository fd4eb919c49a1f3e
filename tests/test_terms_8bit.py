"""Softcap, ALiBi, chunks and sinks in 8 bits. Softcap and sinks need the scores from before centring."""

from dataclasses import replace

import pytest
import torch

import flash3
from tests import eight_bit, terms
from tests.cases import attend, run
from tests.eight_bit import JUDGES, check
from tests.terms import build

SHAPES = pytest.mark.parametrize("shape", ["odd", "more queries", "packed"])
PASSES = pytest.mark.parametrize(
    ("grad", "judge"),
    [
        pytest.param(False, "float64", id="forward"),
        pytest.param(False, "simulation", id="simulation", marks=pytest.mark.hopper),
        pytest.param(True, "float64", id="backward", marks=pytest.mark.backward),
    ],
)


def offset(shape):
    """Keys with a large mean, which centring takes out."""
    case = build(shape, dim=128)
    return replace(case, k=case.k + 50)


def everything(case):
    return {"softcap": 20.0, "attention_chunk": 200} | terms.by_head(case)


@PASSES
@SHAPES
@pytest.mark.parametrize("causal", [False, True])
def test_fp8(grad, shape, causal, judge):
    case = build(shape, dim=128)
    check(case, "fp8", judge, grad, **everything(case), causal=causal, slack=1.5)


@JUDGES
@SHAPES
def test_e4m3_inputs(shape, judge):
    case = build(shape, dim=128)
    options = everything(case)
    check(case, "e4m3", judge, **options | {"sinks": options["sinks"].detach()}, causal=True)


@PASSES
@SHAPES
@pytest.mark.parametrize("scale", [None, -0.05])
def test_softcap_over_centred_keys(grad, shape, scale, judge):
    """The backward pass runs on uncentred keys in 16 bits, where the mean magnifies every rounding in dq."""
    options = {"softcap": 30.0, "softmax_scale": scale, "causal": True}
    check(offset(shape), "int8", judge, grad, **options, slack=5 if grad else 1.5)


@PASSES
@SHAPES
@pytest.mark.parametrize("with_dlse", [False, True])
def test_sinks_over_centred_keys(grad, shape, with_dlse, judge):
    """With small queries, whose scores the mean moves by a few units, so that sinks and keys both count."""
    case = offset(shape)
    case = replace(case.with_dlse() if with_dlse else case, q=case.q / 16)
    sinks = terms.sinks(case.q.shape[-2]).requires_grad_()
    check(case, "int8", judge, grad, sinks=sinks, causal=True, slack=2)


@JUDGES
def test_sinks_far_from_centred_scores(judge):
    check(offset("odd"), "int8", judge, sinks=terms.sinks(4))


@pytest.mark.parametrize("mode", ["fp8", "int8"])
def test_the_output_does_not_depend_on_whether_the_lse_is_wanted(mode):
    case = offset("odd")
    options = {"sinks": terms.sinks(4), "precision": mode}
    assert torch.equal(attend(*case.qkv, {}, **options), run(case, False, **options)["out"])


def test_quantized_operands_take_the_options():
    case = build("packed", dim=128)
    options = everything(case)
    operands = flash3.quantize(*case.qkv, "fp8", **case.lengths)
    with torch.no_grad():
        out = attend(*operands, case.lengths, **options)
    assert torch.equal(out, run(case, False, precision="fp8", **options)["out"])


@pytest.mark.backward
@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_the_low_level_pair(softcap):
    case = offset("odd")
    case = replace(case, q=case.q / 16)
    options = {"softcap": softcap, "sinks": terms.sinks(4).requires_grad_()}
    out, lse = flash3.forward(*case.qkv, precision="int8", **options)
    gradients = flash3.backward(
        case.dout, *case.qkv, out, lse, precision="int8", **options, return_dsinks=True
    )
    results = dict(zip(("out", "lse", "dq", "dk", "dv", "dsinks"), (out, lse, *gradients), strict=True))
    eight_bit.verify(case, results, "int8", slack=5 if softcap else 2, **options)
