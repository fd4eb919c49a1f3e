"""dropout_p: the mask that a call draws, and where its seed comes from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash3
from tests import reference
from tests.cases import DEVICE, assert_same_bits, attend, check, compute, dense, next_seed, run, verify
from tests.terms import EVERY_SHAPE, WINDOWS, build


def drawn(attention, batch, rows, heads):
    """The mask of a call over 64 keys, read off an output whose values are the rows of the identity."""
    q, k, _ = dense(batch, rows, 64, heads=heads, heads_kv=1).qkv
    v = torch.eye(64, dtype=q.dtype, device=DEVICE)[None, :, None].expand_as(k)
    return attention(torch.zeros_like(q), k, v).transpose(1, 2) != 0


@WINDOWS
@EVERY_SHAPE
def test_shapes(grad, shape, window):
    check(build(shape).with_dlse(), grad, dropout_p=0.25, **window)


@pytest.mark.backward
@pytest.mark.parametrize("shape", ["odd", "more queries", "packed"])
@pytest.mark.parametrize("dim", [64, 72, 128])
def test_the_fused_sweep(fused, shape, dim):
    check(build(shape, dim=dim), True, dropout_p=0.25, causal=True)


@pytest.mark.parametrize("p", [1e-12, 0.01, 0.5, 0.9])
def test_rates(grad, p):
    check(build("odd"), grad, dropout_p=p)


def test_a_rate_next_to_one_drops_everything():
    assert not flash3.flash_attn_func(*build("odd").qkv, dropout_p=1 - 1e-12).any()


def test_the_mask_is_the_documented_one():
    torch.manual_seed(1)
    seeds = []

    def attention(*qkv):
        seeds.append(next_seed().tolist())
        return flash3.flash_attn_func(*qkv, dropout_p=0.3)

    mask = drawn(attention, 3, 131, 4).cpu()
    wrong = mask != reference.dropout_mask(0.3, seeds[0], range(3), 4, 131, 64)
    assert not wrong.any(), reference.where(wrong, wrong.float(), reference.AXES["dbias"])


def test_zero_draws_nothing(grad):
    case = build("odd")
    seed = next_seed()
    assert_same_bits(run(case, grad, dropout_p=0, deterministic=True), run(case, grad, deterministic=True))
    assert torch.equal(seed, next_seed())


def test_torchs_generator_decides(grad):
    case, options = build("odd"), {"dropout_p": 0.25, "deterministic": True}
    torch.manual_seed(5)
    first, second = run(case, grad, **options), run(case, grad, **options)
    assert not torch.equal(first["out"], second["out"])
    assert torch.equal(first["lse"], second["lse"])
    torch.manual_seed(5)
    assert_same_bits(run(case, grad, **options), first)


@pytest.mark.backward
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(reentrant):
    case = build("packed")
    inputs, seed = [x.requires_grad_() for x in case.qkv], next_seed()
    out = checkpoint(
        lambda *qkv: attend(*qkv, case.lengths, dropout_p=0.25), *inputs, use_reentrant=reentrant
    )
    torch.rand(3, device=DEVICE)
    out.backward(case.dout)
    results = {"out": out.detach()} | {
        name: x.grad for name, x in zip(("dq", "dk", "dv"), inputs, strict=True)
    }
    verify(case, results, dropout_p=0.25, seed=seed)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_a_new_mask(grad):
    case, graph = build("odd"), torch.cuda.CUDAGraph()
    compute(case, grad, dropout_p=0.25)
    with torch.cuda.graph(graph):
        results = compute(case, grad, dropout_p=0.25)
    seeds = set()
    for _ in range(3):
        seed = next_seed()
        graph.replay()
        verify(case, results, dropout_p=0.25, seed=seed)
        seeds.add(tuple(seed.tolist()))
    assert len(seeds) == 3


@pytest.mark.large
@pytest.mark.backward
def test_inductor_draws_a_seed_a_call_and_keeps_it_for_the_backward_pass():
    def twice(q, k, v):
        return torch.stack([flash3.flash_attn_func(q, k, v, dropout_p=0.5) for _ in range(2)])

    torch.compiler.reset()
    q, k, _ = dense(1, 64, heads=1).qkv
    v = torch.eye(64, dtype=q.dtype, device=DEVICE).view_as(k).requires_grad_()
    weights = torch.compile(twice, fullgraph=True)(q, k, v)
    assert not torch.equal(weights[0], weights[1])
    weights[0].backward(v.detach())
    torch.testing.assert_close(v.grad[0, :, 0], weights[0, 0, :, 0].T.detach(), atol=1e-4, rtol=0.03)


@pytest.mark.parametrize("seed", [[0, 0], [-1, 2**31 - 1], [-(2**31), 12345]], ids=str)
def test_the_low_level_pair_takes_a_seed(grad, seed):
    case, seed = (
        build("packed"),
        torch.tensor([seed, seed], dtype=torch.int32, device=DEVICE).T.contiguous()[:, 0],
    )
    options = {**case.lengths, "dropout_p": 0.25, "dropout_seed": seed}
    out, lse = flash3.forward(*case.qkv, **options)
    results = {"out": out, "lse": lse}
    if grad:
        results |= zip(
            ("dq", "dk", "dv"), flash3.backward(case.dout, *case.qkv, out, lse, **options), strict=True
        )
    verify(case, results, dropout_p=0.25, seed=seed)
