"""flash3 inside PyTorch's training machinery."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flash3
from tests.cases import DEVICE, assert_same_bits, attend, check, compute, dense, packed, ragged, verify

pytestmark = pytest.mark.backward


def leaves(case):
    return [x.requires_grad_() for x in case.qkv]


@pytest.mark.parametrize("causal", [False, True])
def test_the_lse_is_differentiable(causal):
    check(dense(2, 200, 150, heads=4, heads_kv=2, dim=128).with_dlse(), True, causal=causal)


def test_a_loss_on_the_lse_alone():
    case = dense(2, 100).with_dlse()
    case.dout.zero_()
    _, lse = flash3.flash_attn_func(*leaves(case), return_lse=True)
    lse.backward(case.dlse)
    verify(case, {"dq": case.q.grad, "dk": case.k.grad, "dv": case.v.grad})


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_needs_a_gradient(name):
    case = dense(1, 100)
    expected = check(case, True, deterministic=True)["d" + name]
    leaf = getattr(case, name).requires_grad_()
    flash3.flash_attn_func(*case.qkv, deterministic=True).backward(case.dout)
    assert torch.equal(leaf.grad, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_gradients_are_off(mode):
    inputs = leaves(dense(1, 20))
    with mode():
        assert not flash3.flash_attn_func(*inputs).requires_grad


def test_a_retained_graph_runs_twice():
    case = dense(1, 150)
    out = flash3.flash_attn_func(*leaves(case), deterministic=True)
    first, second = (torch.autograd.grad(out, case.qkv, case.dout, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_results_are_freed_without_the_garbage_collector():
    out = weakref.ref(flash3.flash_attn_func(*leaves(dense(1, 20))))
    assert out() is None


def test_lengths_changed_before_the_backward_pass_are_noticed():
    case = ragged(packed([10, 20]))
    out = attend(*leaves(case), case.lengths)
    case.lengths["cu_seqlens_q"][1] = 15
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.dout)


def test_a_double_backward_raises():
    case = dense(1, 20)
    out = flash3.flash_attn_func(*leaves(case))
    dq, dk, dv = torch.autograd.grad(out, case.qkv, case.dout, create_graph=True)
    verify(case, {"dq": dq.detach(), "dk": dk.detach(), "dv": dv.detach()})
    with pytest.raises(RuntimeError, match="no double backward"):
        (dq.square().sum() + case.q.sum()).backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    case = ragged(packed([70, 130]))
    expected = check(case, True, causal=True, deterministic=True)
    qkv = torch.stack(case.qkv, 1).requires_grad_()
    layer = partial(attend, lengths=case.lengths, causal=True, deterministic=True)
    checkpoint(lambda x: layer(*x.unbind(1)), qkv, use_reentrant=reentrant).backward(case.dout)
    assert torch.equal(qkv.grad, torch.stack([expected[name] for name in ("dq", "dk", "dv")], 1))


def test_autocast_casts_the_inputs_and_nothing_else():
    case = dense(2, 100)
    expected = check(case, True, deterministic=True)
    case.q, case.k = case.q.float(), case.k.float()  # as after a float32 rotary embedding
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = compute(case, True, deterministic=True)
    assert [results[name].dtype for name in ("out", "dq", "dv")] == [
        torch.bfloat16,
        torch.float32,
        torch.bfloat16,
    ]
    assert_same_bits(results, {name: x.to(results[name].dtype) for name, x in expected.items()})


def test_autocast_leaves_float64_alone():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert flash3.flash_attn_func(*dense(1, 9, dtype=torch.float64).qkv).dtype == torch.float64
