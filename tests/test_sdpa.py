"""flash3.scaled_dot_product_attention against torch's math backend."""

import inspect
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash3 import scaled_dot_product_attention as sdpa
from tests import reference
from tests.cases import DEVICE, PoisonedMemory, randn
from tests.terms import chance
from tests.test_portable import Watcher
from tests.test_torch_compile import compiled

NAMES = ("query", "key", "value", "attn_mask")
AXES = [f"axis {index}:" for index in range(6)]


def torch_sdpa(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*arguments, **options)


def unfused(query, key, value, **options):
    """The math backend, without its widening of 16-bit inputs."""
    allowed = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        return torch_sdpa(query, key, value, **options)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(allowed)


def results_of(function, arguments, dout, grad, dtype=None):
    floats = {name: x for name, x in arguments.items() if name in NAMES and x.is_floating_point()}
    leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_(grad) for name, x in floats.items()}
    out = function(**arguments | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout.to(out.dtype)) if grad else ()
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=False))


def check(arguments, grad, function=sdpa):
    dout = torch.randn_like(torch_sdpa(**arguments))
    with PoisonedMemory():
        results = results_of(function, arguments, dout, grad)
    exact = results_of(torch_sdpa, arguments, dout, grad, torch.float64)
    plain = results_of(unfused, arguments, dout, grad)
    described = {name: tuple(x.shape) if name in NAMES else x for name, x in arguments.items()}
    for name, actual in results.items():
        label = f"{name if name == 'out' else f'the gradient of {name}'}, with {described},"
        margin = 0 if name == "out" else reference.sum_margin(exact[name], dout.dtype)
        reference.assert_accurate(label, actual, exact[name], plain[name], 2, margin, AXES)


def random_arguments(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    leading = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]
    rows, keys = (rng.choice([1, 2, 17, 64, 130, 200]) for _ in range(2))
    dim, dim_v = (64, 64) if dtype == torch.bfloat16 else (rng.randint(1, 20), rng.randint(1, 20))
    arguments = {
        "scale": rng.choice([None, None, 0.3, -0.1]),
        "enable_gqa": bool(leading) and rng.random() < 0.4,
    }

    def broadcast(sizes, least=0):
        sizes = [1 if rng.random() < 0.2 else size for size in sizes]
        return sizes[rng.randint(0, len(sizes) - least) :] if rng.random() < 0.2 else sizes

    shapes = [broadcast(leading, int(arguments["enable_gqa"])) for _ in range(3)]
    if arguments["enable_gqa"]:
        for shape, heads in zip(shapes, (6, rng.choice([1, 2, 3, 6]), rng.choice([2, 2, 3])), strict=True):
            shape[-1] = heads
    for name, shape, tail in zip(NAMES, shapes, ((rows, dim), (keys, dim), (keys, dim_v)), strict=False):
        x = randn(*shape, *tail, dtype=dtype)
        arguments[name] = x.transpose(0, -2).contiguous().transpose(0, -2) if rng.random() < 0.3 else x

    of_keys = [*shapes[1][:-1], 6] if arguments["enable_gqa"] else shapes[1]
    mask_shape = [*broadcast(torch.broadcast_shapes(shapes[0], of_keys)), *broadcast([rows], 1), keys]
    kind = rng.choice(["none", "causal", "boolean", "bias"])
    if kind == "boolean":
        arguments["attn_mask"] = chance(mask_shape, rng.choice([0.1, 0.7]))
    elif kind == "bias":
        arguments["attn_mask"] = randn(*mask_shape, dtype=dtype).masked_fill(
            chance(mask_shape, 0.2), -math.inf
        )
    return arguments | {"is_causal": kind == "causal"}


def plain(rows, keys, *leading):
    shapes = zip(NAMES, (rows, keys, keys), strict=False)
    return {name: randn(*leading or (2, 3), size, 64) for name, size in shapes}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("seed", range(60))
def test_random_arguments(grad, seed, dtype):
    check(random_arguments(seed, dtype), grad)


def test_the_signature_is_torchs():
    parameters = inspect.signature(sdpa).parameters
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert list(parameters) == [x.name for x in schema]
    for x in schema[3:]:
        assert parameters[x.name].default == x.default_value
        assert (parameters[x.name].kind == inspect.Parameter.KEYWORD_ONLY) == x.kwarg_only


@pytest.mark.parametrize(("rows", "keys"), [(2, 5), (5, 2), (70, 300), (300, 70), (1, 9), (9, 1)])
def test_causal_is_top_left(grad, rows, keys):
    check(plain(rows, keys) | {"is_causal": True}, grad)


@pytest.mark.parametrize(("rows", "keys"), [(70, 130), (130, 70)])
def test_causal_and_a_mask_both_apply(rows, keys):
    arguments, mask = plain(rows, keys), chance((rows, keys), 0.7)
    both = sdpa(**arguments, attn_mask=mask, is_causal=True)
    torch.testing.assert_close(both, torch_sdpa(**arguments, attn_mask=mask.tril()), atol=0.02, rtol=0.02)


@pytest.mark.large
@pytest.mark.parametrize("corner", ["upper_left", "lower_right"])
def test_torchs_causal_bias_objects(corner):
    from torch.nn.attention import bias

    arguments = plain(5, 70)
    mask = torch.ones(5, 70, dtype=torch.bool, device=DEVICE).tril(0 if corner == "upper_left" else 65)
    out = sdpa(**arguments, attn_mask=getattr(bias, f"causal_{corner}")(5, 70))
    torch.testing.assert_close(out, torch_sdpa(**arguments, attn_mask=mask), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("sizes", [(0, 5, 2, 3), (5, 0, 2, 3), (5, 5, 0, 3), (5, 5, 0, 2, 3)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_empty_inputs(sizes, masked):
    mask = {"attn_mask": chance((*sizes[-2:-1], 1, *sizes[:2]), 0.5)} if masked else {"is_causal": True}
    check(plain(*sizes) | mask, False)


def test_a_mask_over_some_batch_axes_is_not_expanded(grad):
    arguments = plain(512, 512, 2, 3, 1) | {"attn_mask": randn(2, 1, 1, 512, 512)}
    check(arguments, grad)
    with Watcher(arguments["attn_mask"]) as watcher:
        sdpa(**arguments)
    assert watcher.largest < 3 * 512 * 512


def test_dropout_keeps_the_mean():
    arguments = plain(64, 512) | {"value": torch.ones(2, 3, 512, 64, dtype=torch.bfloat16, device=DEVICE)}
    out = sdpa(**arguments, dropout_p=0.5).float()
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert out.std() > 0.02


def test_dropout_of_everything(grad):
    check(plain(9, 70) | {"dropout_p": 1.0}, grad)


def test_autocast():
    arguments = plain(9, 70) | {"attn_mask": chance((9, 70), 0.7)}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = sdpa(**arguments | {"query": arguments["query"].float()})
    assert torch.equal(out, sdpa(**arguments))


@pytest.mark.large
@pytest.mark.parametrize("mask", ["causal", "bias"])
def test_torch_compile(grad, mask):
    arguments = plain(70, 130, 2, 3, 4) | {"key": randn(2, 3, 2, 130, 64), "enable_gqa": True}
    arguments |= {"is_causal": True} if mask == "causal" else {"attn_mask": randn(2, 1, 4, 70, 130)}
    dout = randn(2, 3, 4, 70, 64)
    results = results_of(compiled(sdpa), arguments, dout, grad)
    torch.testing.assert_close(results, results_of(sdpa, arguments, dout, grad), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda: {"query": None}, TypeError, "query must be a torch.Tensor"),
        (lambda: {"key": randn(64)}, ValueError, r"key must be \(..., heads, seqlen, dim\)"),
        (
            lambda: {"key": randn(2, 6, 70, 32)},
            ValueError,
            "key must have query's head dim and value's length",
        ),
        (lambda: {"key": randn(2, 3, 70, 64)}, ValueError, "must broadcast, .* with enable_gqa=True"),
        (lambda: {"key": randn(2, 4, 70, 64), "enable_gqa": True}, ValueError, "may also divide query's"),
        (lambda: {"attn_mask": randn(70, 9)}, ValueError, r"attn_mask must broadcast to .*\(2, 6, 9, 70\)"),
        (lambda: {"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
        (lambda: {"is_causal": None}, TypeError, "is_causal must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**plain(9, 70, 2, 6) | change())
