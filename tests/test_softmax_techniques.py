"""The row sums on the tensor cores, the polynomial exp2 and the skipped rescale, for accuracy."""

import math
from dataclasses import replace

import pytest
import torch

import flash3
from flash3 import Tiling
from tests import reference
from tests.cases import check, dense, run
from tests.test_tiling import MASKS, awkward

pytestmark = pytest.mark.hopper

TECHNIQUES = {
    "skipped rescale": Tiling(lazy_rescale=True),
    "tensor sums": Tiling(tensor_sums=True),
    "paced tensor sums": Tiling(tensor_sums=True, paced=True),
    "polynomial": Tiling(polynomial_exps=16),
}
EACH = pytest.mark.parametrize("tiling", TECHNIQUES.values(), ids=TECHNIQUES)


def error(found, exact):
    return (found.double() - exact).norm() / exact.norm()


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.bfloat16), (80, torch.bfloat16), (128, torch.float16)])
def test_tensor_sums_meet_the_usual_bounds_with_or_without_an_lse(dim, dtype):
    for mask in MASKS:
        options = mask | {"tiling": TECHNIQUES["tensor sums"]}
        check(awkward(dim=dim, dtype=dtype), False, **options)
        case = dense(40, 300, heads=4, dim=dim, dtype=dtype)
        assert torch.equal(check(case, False, **options)["out"], flash3.flash_attn_func(*case.qkv, **options))


@EACH
@pytest.mark.parametrize("sharpness", [0.1, 1, 8])
def test_the_error_is_that_of_the_plain_softmax(tiling, sharpness):
    case = dense(2, 500, 3000, heads=4)
    case = replace(case, q=case.q * sharpness)
    out, lse = reference.attention(*(x.double() for x in case.qkv), causal=True)
    plain, found = (run(case, False, causal=True, tiling=x) for x in (Tiling(lazy_rescale=False), tiling))
    assert error(found["out"], out) <= 1.25 * error(plain["out"], out)
    assert (found["lse"].mT - lse).abs().max() <= 2e-4


@EACH
def test_hidden_keys_weigh_nothing(tiling):
    case = dense(1, 300)
    case.v[:, :200], case.v[:, 200:] = 0, 3e38
    assert not run(case, False, causal=True, tiling=tiling)["out"][:, :200].any()


@EACH
def test_nan_reaches_its_own_row_alone(tiling):
    case = dense(1, 64, 300, heads=1)
    case.q[0, 5] = math.nan
    broken = run(case, False, tiling=tiling)["out"].isnan()[0, :, 0]
    assert broken[5].all()
    assert broken.any(-1).sum() == 1


def test_the_polynomial_in_an_8_bit_lse():
    operands = flash3.quantize(*dense(2, 500, heads=4, dim=128).qkv, "fp8")
    usual = Tiling(overlap=False)
    (out, lse), (found, found_lse) = (
        flash3.flash_attn_func(
            *operands, causal=True, return_lse=True, tiling=replace(usual, polynomial_exps=n)
        )
        for n in (0, 5)
    )
    assert torch.equal(found, out)
    assert 0 < (found_lse - lse).abs().max() <= 2e-4
