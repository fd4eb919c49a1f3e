"""What the tests of flash3.compat share."""

import inspect
from dataclasses import replace

import pytest
import torch

from tests.cases import verify

DESCALES = ("q_descale", "k_descale", "v_descale")
ON_THE_KERNELS = pytest.mark.usefixtures("_launches_attention")


def spelled(function):
    """A signature with no annotations, commas or brackets."""
    parameters = inspect.signature(function).parameters.values()
    assert all(x.kind == x.POSITIONAL_OR_KEYWORD for x in parameters)
    return [x.name if x.default is x.empty else f"{x.name}={x.default}".replace(" ", "") for x in parameters]


def check_view(case, grad, call, **options):
    """`call(q, k, v)` must return (out, lse, ...) of attention with these options of flash3's."""
    inputs = [x.detach().requires_grad_(grad) for x in case.qkv]
    out, lse, *rest = call(*inputs)
    assert not lse.requires_grad
    results = {"out": out.detach(), "lse": lse}
    if grad:
        results |= zip(("dq", "dk", "dv"), torch.autograd.grad(out, inputs, case.dout), strict=True)
    verify(case, results, **options)
    return rest


def check_latent(case, call, **options):
    """`call(qv)` must return (out, lse) of attention whose scores have qv . v in them."""
    out, lse = call(case.dout)
    joined = replace(case, q=torch.cat((case.q, case.dout), -1), k=torch.cat((case.k, case.v), -1))
    verify(joined, {"out": out, "lse": lse}, **options)
