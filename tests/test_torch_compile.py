"""torch.compile and the custom operators behind it."""

import pytest
import torch

import flash3
from flash3 import dispatch, ops
from flash3.arguments import Options
from flash3.problem import Lengths
from tests.cases import DEVICE, assert_same_bits, attend, compute, dense, packed, padded, ragged, verify

pytestmark = pytest.mark.large

BUILDERS = {
    "dense": lambda rows: dense(3, rows, rows + 9, heads=4, heads_kv=2),
    "packed": lambda rows: ragged(packed([70, rows - 70]), heads=8),
    "mixed": lambda rows: ragged(packed([70, rows - 70]), padded([30, 99], rows + 9), heads=8),
}


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize("layout", BUILDERS)
def test_one_graph_serves_every_length(grad, layout):
    function, options = (
        compiled(attend),
        {"window_size": (50, 0), "softmax_scale": 0.1, "deterministic": True},
    )
    for rows, stance in ((128, "default"), (196, "fail_on_recompile")):
        case = BUILDERS[layout](rows).with_dlse()
        with torch.compiler.set_stance(stance):
            results = compute(case, grad, attend=function, **options)
        assert_same_bits(results, compute(case, grad, **options))


def test_inductor(grad):
    case = BUILDERS["packed"](196)
    verify(case, compute(case, grad, attend=compiled(attend, "inductor"), causal=True), causal=True)


@pytest.mark.gpu
def test_inductor_with_cuda_graphs(grad):
    torch.compiler.reset()
    function = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):  # a warm-up, the capture and a replay
        torch.compiler.cudagraph_mark_step_begin()
        case = dense(2, 196)
        verify(case, compute(case, grad, attend=function, causal=True), causal=True)


@pytest.mark.parametrize("layout", ["dense", "packed"])
def test_opcheck(grad, layout):
    case = BUILDERS[layout](196).map(lambda x: x.transpose(-2, -3).contiguous().transpose(-2, -3))
    flat = ops.flatten(Lengths(**case.lengths), Options(None, True, (-1, -1), True, None))
    inputs = [x.detach().requires_grad_(grad) for x in case.qkv]
    reports = [torch.library.opcheck(ops.forward_op, (*inputs, *flat))]
    if grad:
        results = ops.forward_op(*case.qkv, *flat)
        arguments = case.dout, *case.qkv, *results, None, *flat, False, False
        reports.append(torch.library.opcheck(ops.backward_op, arguments))
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


def test_out_is_written():
    case = dense(2, 70)
    out = torch.zeros_like(case.dout)
    compiled(flash3.flash_attn_func)(*case.qkv, out=out)
    assert torch.equal(out, flash3.flash_attn_func(*case.qkv))


def test_autocast():
    case = dense(2, 70)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = compiled(flash3.flash_attn_func)(case.q.float(), case.k, case.v)
    assert torch.equal(out, flash3.flash_attn_func(*case.qkv))


@pytest.mark.backward
def test_the_low_level_pair():
    def step(q, k, v, dout):
        return flash3.backward(dout, q, k, v, *flash3.forward(q, k, v), deterministic=True)

    case = dense(2, 70)
    assert all(map(torch.equal, compiled(step)(*case.qkv, case.dout), step(*case.qkv, case.dout)))


def test_a_tiling_passes_through_the_graph(monkeypatch):
    seen, forward = [], dispatch.forward

    def spy(q, k, v, lengths, options, *rest):
        seen.append(options.tiling)
        return forward(q, k, v, lengths, options._replace(tiling=None), *rest)

    monkeypatch.setattr(dispatch, "forward", spy)
    compiled(flash3.flash_attn_func)(*dense(2, 70).qkv, tiling=flash3.Tiling())
    assert repr(seen) == repr([flash3.Tiling()])


def test_eager_calls_skip_the_operators(grad, monkeypatch):
    monkeypatch.delattr(ops, "forward_op")
    monkeypatch.delattr(ops, "backward_op")
    case = dense(1, 20)
    verify(case, compute(case, grad))
