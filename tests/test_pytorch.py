"""PyTorch's attention under `flash3.activate`. Without a GPU, the override runs on the portable path."""

import copy
import re
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils.checkpoint import checkpoint

import flash3
from flash3.integrations import pytorch_ops
from tests.cases import DEVICE, GPU, assert_same_bits, dense, int32, next_seed, packed, ragged, randn, verify
from tests.pytorch import BOTH_PASSES, aten, counted_passes, hopper_or_stand_in, needs_the_override
from tests.test_portable import Watcher

pytestmark = [needs_the_override, pytest.mark.backward]

LAYOUTS = {
    "tokens first": lambda x: x,
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "batch inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: torch.cat([x, x], 2)[:, :, : x.shape[2]],
}


@pytest.fixture
def passes():
    with hopper_or_stand_in(), flash3.activate(), counted_passes() as counts:
        yield counts


def sdpa(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def flash_op(q, k, v, dropout_p=0.0, debug=False, **options):
    sizes = q.shape[1], k.shape[1]
    return aten._flash_attention_forward(q, k, v, None, None, *sizes, dropout_p, False, debug, **options)


def train(attention, case, **options):
    inputs = [x.detach().requires_grad_() for x in case.qkv]
    out = attention(*inputs, **options)
    gradients = torch.autograd.grad(out, inputs, case.dout)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))


def assert_close(x, expected):
    assert (x.float() - expected.float()).norm() < 0.02 * expected.float().norm()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_sdpa(passes, layout, dim, causal):
    case = dense(2, 150, 150 if causal else 200, heads=4, heads_kv=2, dim=dim).map(LAYOUTS[layout])
    results = train(sdpa, case, is_causal=causal, scale=0.1, enable_gqa=True)
    assert passes == BOTH_PASSES
    verify(case, results, causal=causal, softmax_scale=0.1)
    for x, like in zip(results.values(), (case.q, *case.qkv), strict=True):
        assert x.stride() == torch.empty_like(like).stride()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropout_p", [0.0, 0.2])
def test_results_are_laid_out_as_the_compiler_expects(passes, layout, dropout_p):
    def layouts(device):
        inputs = [x.transpose(1, 2) for x in dense(2, 70).map(LAYOUTS[layout]).qkv]
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).zero_() for x in inputs
        ]
        results = aten._scaled_dot_product_flash_attention(*inputs, dropout_p)
        return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]

    assert layouts(DEVICE) == layouts("meta")
    assert passes == {"forward": 1}


def test_the_operator_aligns_bottom_right(passes):
    case = dense(2, 70, 200)
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*(x.transpose(1, 2) for x in case.qkv), 0.0, True)
    assert passes == {"forward": 1}
    verify(case, {"out": out.transpose(1, 2), "lse": lse}, causal=True)


def test_inference_mode(passes):
    case = dense(2, 70).map(LAYOUTS["heads first"])
    with torch.inference_mode():
        out = sdpa(*case.qkv)
    assert passes == {"forward": 1}
    verify(case, {"out": out})


@pytest.mark.parametrize("recomputed", [False, True])
def test_dropout_has_one_mask_for_both_passes(passes, recomputed):
    case, attention = dense(2, 150), partial(checkpoint, sdpa, use_reentrant=False) if recomputed else sdpa
    for _ in range(2):
        seed = next_seed()
        verify(case, train(attention, case, dropout_p=0.2), dropout_p=0.2, seed=seed)
    assert passes == {"forward": 2 + 2 * recomputed, "backward": 2}


def test_the_seed_survives_offloading(passes):
    case, seed = dense(2, 150), next_seed()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.to("cpu", copy=True), lambda x: x.to(DEVICE)):
        results = train(sdpa, case, dropout_p=0.2)
    assert passes == BOTH_PASSES
    verify(case, results, dropout_p=0.2, seed=seed)


def test_deactivating_before_the_backward_pass_of_dropout_warns():
    q = randn(1, 70, 2, 64).requires_grad_()
    with hopper_or_stand_in():
        with warnings.catch_warnings(action="error", category=RuntimeWarning), flash3.activate():
            out = sdpa(q, q, q, dropout_p=0.2)
            out.sum().backward()
        with flash3.activate() as activation:
            out = sdpa(q, q, q, dropout_p=0.2)
            with pytest.warns(RuntimeWarning, match=r"call backward\(\) first"):
                activation.deactivate()


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (30, 0), (20, 10)])
def test_varlen_attn(passes, window):
    case = ragged(packed([70, 1, 130]), packed([90, 40, 130]))
    lengths = dict(zip(("cu_seq_q", "cu_seq_k"), case.lengths.values(), strict=True))
    results = train(varlen.varlen_attn, case, **lengths, max_q=130, max_k=130, scale=0.1, window_size=window)
    assert passes == BOTH_PASSES
    verify(case, results, softmax_scale=0.1, window_size=window)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("heads_first", [False, True])
def test_varlen_attn_goes_round_aten_unless_its_queries_are_heads_first(passes, mode, heads_first):
    case = ragged(packed([70, 1, 130]))
    q, cu = LAYOUTS["batch inside"](case.q) if heads_first else case.q, case.lengths["cu_seqlens_q"]
    with mode(), patch.object(pytorch_ops, "_attend", wraps=pytorch_ops._attend) as through_aten:
        out, lse = varlen.varlen_attn(
            q, case.k, case.v, cu, cu, 130, 130, return_aux=varlen.AuxRequest(lse=True)
        )
    assert (passes, through_aten.called, out.stride()) == ({"forward": 1}, heads_first, q.stride())
    verify(case, {"out": out, "lse": lse})


def test_varlen_attn_is_not_autocast(passes):
    case = ragged(packed([70, 130]))
    cu = case.lengths["cu_seqlens_q"]
    with torch.autocast(DEVICE.type, torch.float16):
        out = varlen.varlen_attn(*case.qkv, cu, cu, 130, 130)
    assert passes == {"forward": 1}
    verify(case, {"out": out})


def test_varlen_attn_is_seen_by_a_dispatch_mode(passes):
    case = ragged(packed([70, 130]))
    cu = case.lengths["cu_seqlens_q"]
    with Watcher() as watcher:
        results = train(varlen.varlen_attn, case, cu_seq_q=cu, cu_seq_k=cu, max_q=130, max_k=130)
    assert passes == BOTH_PASSES
    assert any("_varlen_attn" in str(operator) for operator in watcher.operators)
    verify(case, results)


def test_the_operator_takes_used_lengths(passes):
    case = ragged(packed([70, 130]), packed([90, 130], used=[80, 100]))
    cu_q, cu_k, used = case.lengths.values()
    results = aten._flash_attention_forward(*case.qkv, cu_q, cu_k, 130, 130, 0.0, True, False, seqused_k=used)
    assert passes == {"forward": 1}
    verify(case, {"out": results[0], "lse": results[1]}, causal=True)


@pytest.mark.skipif(GPU, reason="would compile a kernel only to check that an argument is passed on")
def test_the_operator_takes_slopes(passes):
    case, slopes = dense(2, 70), torch.tensor([0.1, 0.5])
    verify(case, {"out": flash_op(*case.qkv, alibi_slopes=slopes)[0]}, alibi_slopes=slopes)


@pytest.mark.skipif(not hasattr(varlen, "varlen_attn_out"), reason="needs a newer torch")
def test_varlen_attn_out_on_pages(passes):
    q, k, v, cu_q = randn(5, 4, 64), randn(4, 256, 2, 64), randn(4, 256, 2, 64), int32([0, 1, 5])
    table, shared = int32([[3, 0], [1, 2]]), {"seqused_k": int32([300, 20]), "window_size": (-1, 0)}
    out = torch.zeros_like(q)
    varlen.varlen_attn_out(out, q, k, v, cu_q, None, 4, 300, enable_gqa=True, block_table=table, **shared)
    assert torch.equal(out, flash3.flash_attn_varlen_func(q, k, v, cu_q, page_table=table, **shared))


@pytest.mark.skipif(
    "grad_logsumexp" not in str(aten._flash_attention_backward.default._schema), reason="needs a newer torch"
)
def test_the_gradient_of_the_lse(passes):
    case = dense(2, 70).with_dlse()
    out, lse, state, unused, _ = flash_op(*case.qkv)
    arguments = case.dout, *case.qkv, out, lse, None, None, 70, 70, 0.0, False, state, unused
    gradients = aten._flash_attention_backward(*arguments, grad_logsumexp=case.dlse)
    assert passes["backward"] == 1
    verify(case, dict(zip(("dq", "dk", "dv"), gradients, strict=True)))


@pytest.mark.parametrize("causal", [False, True])
def test_multihead_attention(passes, causal):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=DEVICE, dtype=torch.bfloat16)
    exact, x, dout = copy.deepcopy(layer).double(), randn(2, 150, 128), randn(2, 150, 128)
    mask = torch.ones(150, 150, dtype=torch.bool, device=DEVICE).triu(1) if causal else None
    out, _ = layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=causal)
    expected, _ = exact(*[x.double()] * 3, attn_mask=mask)
    torch.autograd.backward((out, expected), (dout, dout.double()))
    assert passes == BOTH_PASSES
    assert_close(out, expected)
    assert_close(layer.in_proj_weight.grad, exact.in_proj_weight.grad)


@pytest.mark.gpu
def test_multihead_attention_on_its_fast_path_and_under_autocast(passes):
    layer = torch.nn.MultiheadAttention(128, 2, batch_first=True, device=DEVICE).eval()
    x = randn(2, 150, 128, dtype=torch.float32)
    expected, _ = layer(x, x, x)
    with torch.autocast("cuda", torch.bfloat16):
        assert_close(layer(x, x, x, need_weights=False)[0], expected)
    with torch.no_grad():
        assert_close(layer.bfloat16()(*[x.bfloat16()] * 3, need_weights=False)[0], expected)
    assert passes == {"forward": 2}


@pytest.mark.large
@pytest.mark.parametrize(("layout", "dropout_p"), [("heads first", 0.0), ("tokens first", 0.2)])
def test_torch_compile(passes, layout, dropout_p):
    torch.compiler.reset()
    case, seed = dense(2, 150).map(LAYOUTS[layout]), next_seed()
    results = train(torch.compile(sdpa, fullgraph=True), case, is_causal=True, dropout_p=dropout_p)
    assert passes == BOTH_PASSES
    verify(case, results, causal=True, dropout_p=dropout_p, seed=seed)


@pytest.mark.large
def test_torch_compile_of_varlen_attn(passes):
    torch.compiler.reset()
    case = ragged(packed([70, 130]))
    cu = case.lengths["cu_seqlens_q"]
    attention = torch.compile(varlen.varlen_attn, fullgraph=True, backend="aot_eager")
    results = train(attention, case, cu_seq_q=cu, cu_seq_k=cu, max_q=130, max_k=130)
    assert passes == BOTH_PASSES
    verify(case, results)


@pytest.mark.gpu
def test_a_cuda_graph_draws_a_new_mask_on_each_replay(passes):
    case, graph = dense(2, 150), torch.cuda.CUDAGraph()
    sdpa(*case.qkv, dropout_p=0.2)
    with torch.cuda.graph(graph):
        out = sdpa(*case.qkv, dropout_p=0.2)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert passes == {"forward": 2}
    assert not torch.equal(out, first)


@pytest.mark.gpu
def test_a_mask_or_another_backend_bypasses_flash3(passes):
    case = dense(2, 128)
    assert_close(
        sdpa(*case.qkv, attn_mask=torch.ones(128, 128, dtype=torch.bool, device=DEVICE)), sdpa(*case.qkv)
    )
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        sdpa(*case.qkv)
    assert passes == {"forward": 1}


def test_other_gpus_get_the_original_kernel():
    def results():
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return train(sdpa, case, dropout_p=0.2, scale=0.1)

    case = dense(2, 64)  # one block of keys, so that the original's dq has no sum to reorder
    with hopper_or_stand_in(), counted_passes() as passes, pytest.MonkeyPatch.context() as patches:
        expected = results()
        patches.setattr(pytorch_ops, "is_hopper", lambda device: False)
        with flash3.activate():
            assert_same_bits(results(), expected)
    assert not passes


def test_both_passes_of_a_call_for_the_debug_mask_get_the_original_kernel(passes):
    train(lambda *qkv: flash_op(*qkv, dropout_p=0.2, debug=True)[0], dense(2, 128))
    assert not passes


@pytest.mark.parametrize(
    ("sizes", "dropout_p", "keywords"),
    [
        ({"dim": 264}, 0.0, {}),
        ({"dim_v": 128}, 0.0, {}),
        ({"dtype": torch.float32}, 0.0, {}),
        ({}, 1.0, {}),
        ({}, 0.0, {"from_a_later_release": 1}),
    ],
)
def test_both_passes_decline_the_same_calls(passes, sizes, dropout_p, keywords):
    case, middle = dense(1, 8, **sizes), (None, None, 8, 8, dropout_p, False)
    assert pytorch_ops.forward(*case.qkv, *middle, False, **keywords) is None
    assert pytorch_ops.backward(case.dout, *case.qkv, None, None, *middle, None, None, **keywords) is None


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_a_device_that_is_not_current(passes):
    case = dense(2, 150).map(lambda x: x.to("cuda:1"))
    results = train(sdpa, case)
    assert passes == BOTH_PASSES
    assert torch.cuda.current_device() == 0
    verify(case, results)


def test_the_code_in_the_docs():
    page = (Path(__file__).parents[1] / "docs/pytorch.md").read_text()
    with hopper_or_stand_in(), counted_passes() as passes:
        code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
        exec(code.replace('"cuda"', repr(DEVICE.type)), {})
    assert passes == {"forward": 3, "backward": 1}
