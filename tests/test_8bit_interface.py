"""`quantize`, bad 8-bit arguments, and 8 bits under the rest of PyTorch."""

import pytest
import torch

import flash3
from flash3 import Recipe, ops
from flash3.arguments import Options
from flash3.extras import to_extras
from flash3.problem import E4M3, Lengths
from tests.cases import (
    DEVICE,
    HOPPER,
    assert_same_bits,
    attend,
    compute,
    dense,
    full,
    int32,
    packed,
    padded,
    ragged,
)
from tests.eight_bit import MODES, PRECISIONS, prepare, verify
from tests.test_8bit import LAYOUTS
from tests.test_arguments import call, operands
from tests.test_runtime import capture, overwrite
from tests.test_torch_compile import BUILDERS, compiled


def ones(*shape):
    return torch.ones(shape, device=DEVICE)


@PRECISIONS
@pytest.mark.parametrize("rows", [(full(2, 70), full(2, 200)), *LAYOUTS.values()])
def test_quantized_operands_serve_any_scale_and_mask(mode, rows):
    case = ragged(*rows, heads=4, heads_kv=2)
    copies = [x.clone().requires_grad_() for x in case.qkv]
    quantized = flash3.quantize(*copies, mode, **{name: x.long() for name, x in case.lengths.items()})
    assert [x.shape for x in quantized] == [x.shape for x in copies]
    for x in copies:
        x.detach().fill_(torch.nan)
    for options in ({}, {"causal": True, "softmax_scale": -0.2}, {"window_size": (30, 5)}):
        out, lse = attend(*quantized, case.lengths, return_lse=True, **options)
        assert not out.requires_grad
        assert_same_bits({"out": out, "lse": lse}, compute(case, False, precision=mode, **options))


def test_quantized_operands_go_wherever_tensors_do():
    case = ragged(packed([70, 30]))
    cu_seqlens = case.lengths["cu_seqlens_q"]
    quantized, out = flash3.quantize(*case.qkv, "fp8", cu_seqlens_q=cu_seqlens), case.dout
    assert flash3.flash_attn_varlen_func(*quantized, cu_seqlens, precision=Recipe(), out=out) is out
    assert torch.equal(flash3.forward(*quantized, **case.lengths)[0], out)
    assert flash3.explain(*quantized, **case.lengths) == flash3.explain(
        *case.qkv, **case.lengths, precision="fp8"
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda good, case: {"q": case.q}, TypeError, "all tensors or all Quantized"),
        (lambda good, case: {"q": case.q, "k": case.k}, TypeError, "all tensors or all Quantized"),
        (lambda good, case: {"k": good["v"], "v": good["k"]}, ValueError, "order q, k, v, got q, v, k"),
        (
            lambda good, case: {"v": flash3.quantize(*case.qkv, "fp8", **case.lengths)[2]},
            ValueError,
            "one call",
        ),
        (lambda good, case: dict.fromkeys(case.lengths, int32([0, 9])), ValueError, "as 2 sequences"),
        (lambda good, case: dict.fromkeys(case.lengths), ValueError, "quantised with the lengths"),
        (lambda good, case: {"seqused_k": int32([1, 1])}, ValueError, "quantised with the lengths"),
        (lambda good, case: {"precision": "int8"}, ValueError, "drop precision"),
        (lambda good, case: {"k_descale": ones(2, 2)}, ValueError, "k_descale applies only"),
        (lambda good, case: {"out": case.dout[:3]}, ValueError, "out must have shape"),
    ],
)
def test_misused_quantized_operands(change, error, message):
    case = ragged(packed([5, 4]))
    good = dict(zip("qkv", flash3.quantize(*case.qkv, "fp8", **case.lengths), strict=True)) | case.lengths
    with pytest.raises(error, match=message):
        call(flash3.flash_attn_varlen_func, good, **change(good, case))


def test_quantize_needs_wide_tensors_and_a_precision():
    qkv = dense(1, 9).qkv
    with pytest.raises(TypeError, match="needs a precision"):
        flash3.quantize(*qkv, None)
    with pytest.raises(ValueError, match="already"):
        flash3.quantize(*(x.to(E4M3) for x in qkv), "fp8")
    with pytest.raises(TypeError, match="got Quantized"):
        flash3.quantize(*flash3.quantize(*qkv, "fp8"), "fp8")


@pytest.mark.parametrize(
    "field", [{"format": "e5m2"}, {"scales": "token"}, {"rotate": 1}, {"centre": None}], ids=str
)
def test_bad_recipes(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        Recipe(**field)


@pytest.mark.parametrize(
    ("mode", "name", "value", "error", "message"),
    [
        ("fp8", "precision", lambda: "fp4", ValueError, "precision must be"),
        ("fp8", "precision", lambda: E4M3, TypeError, "precision must be"),
        ("fp8", "precision", lambda: ["fp8"], TypeError, "precision must be"),
        ("fp8", "q_descale", lambda: ones(2, 2), ValueError, "q_descale applies only"),
        (None, "v_descale", lambda: ones(2, 2), ValueError, "v_descale applies only"),
        (None, "v_descale", lambda: ones(2, 2).requires_grad_(), ValueError, "v_descale applies only"),
        ("e4m3", "precision", lambda: "int8", ValueError, "already"),
        ("e4m3", "q_descale", lambda: 0.5, TypeError, "q_descale must be a torch.Tensor"),
        ("e4m3", "q_descale", lambda: ones(2, 4), ValueError, r"\(batch, heads_kv\) = \(2, 2\)"),
        ("e4m3", "k_descale", lambda: ones(1, 2, 2), ValueError, "k_descale must broadcast"),
        ("e4m3", "k_descale", lambda: ones(2, 2).half(), TypeError, "k_descale must be torch.float32"),
        ("e4m3", "v_descale", lambda: ones(2, 2).requires_grad_(), ValueError, "no gradient"),
        ("e4m3", "k", lambda: ones(2, 9, 2, 64).requires_grad_().to(E4M3), ValueError, "no gradient"),
        ("e4m3", "k", lambda: ones(2, 9, 2, 64).bfloat16(), TypeError, "one dtype"),
        ("e4m3", "q", lambda: ones(2, 9, 4, 64).to(torch.float8_e5m2), TypeError, "float8_e4m3fn, got"),
        ("e4m3", "out", lambda: ones(2, 9, 4, 64).to(E4M3), TypeError, "out must be torch.bfloat16"),
    ],
)
def test_bad_arguments(mode, name, value, error, message):
    case, selection, _ = prepare(dense(2, 9, heads=4, heads_kv=2), mode)
    with pytest.raises(error, match=message):
        call(flash3.flash_attn_func, operands(case) | selection, **{name: value()})


def test_e4m3_inputs_have_no_backward_pass():
    case, _, _ = prepare(dense(1, 9), "e4m3")
    with pytest.raises(ValueError, match="no gradient"):
        flash3.backward(case.dout, *case.qkv, *flash3.forward(*case.qkv))


@MODES
def test_explain_and_out(mode):
    case, selection, _ = prepare(dense(2, 70), mode)
    assert flash3.explain(*case.qkv, **selection).startswith("Hopper" if HOPPER else "Portable")
    out = torch.zeros(2, 2, 70, 65, dtype=torch.bfloat16, device=DEVICE)[..., 1:].transpose(1, 2)
    assert flash3.flash_attn_func(*case.qkv, **selection, out=out) is out
    assert torch.equal(out, flash3.flash_attn_func(*case.qkv, **selection))


@MODES
def test_autocast(mode):
    case, selection, _ = prepare(dense(2, 70), mode)
    inputs = case.qkv if mode == "e4m3" else [x.float() for x in case.qkv]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        outs = [flash3.flash_attn_func(*inputs, **selection)]
        if mode != "e4m3":
            outs.append(flash3.flash_attn_func(*flash3.quantize(*inputs, mode)))
    assert all(torch.equal(out, flash3.flash_attn_func(*case.qkv, **selection)) for out in outs)


@pytest.mark.backward
@PRECISIONS
def test_the_low_level_pair_matches_autograd(mode):
    case = ragged(*LAYOUTS["packed"]).with_dlse()
    options = case.lengths | {"precision": mode, "deterministic": True}
    out, lse = flash3.forward(*case.qkv, **options)
    dq, dk, dv = flash3.backward(case.dout, *case.qkv, out, lse, dlse=case.dlse, **options)
    expected = compute(case, True, precision=mode, deterministic=True)
    assert_same_bits({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, expected)


@pytest.mark.large
@pytest.mark.parametrize(
    ("mode", "layout"),
    [("int8", "packed"), (Recipe(scales="head", rotate=False), "dense"), ("e4m3", "mixed")],
    ids=str,
)
def test_one_compiled_graph_serves_every_length(mode, layout, grad):
    function, grad = compiled(attend), grad and mode != "e4m3"
    for rows, stance in ((128, "default"), (196, "fail_on_recompile")):
        case, selection, _ = prepare(BUILDERS[layout](rows).with_dlse(), mode)
        with torch.compiler.set_stance(stance):
            results = compute(case, grad, attend=function, deterministic=True, **selection)
        assert_same_bits(results, compute(case, grad, deterministic=True, **selection))


@pytest.mark.large
def test_the_operator_describes_its_e4m3_results():
    case, descales, _ = prepare(dense(2, 70), "e4m3")
    flat = ops.flatten(Lengths(), Options(None, True, (-1, -1), False, None), to_extras(**descales))
    torch.library.opcheck(ops.forward_op, (*case.qkv, *flat), test_utils="test_faketensor")


@pytest.mark.large
@pytest.mark.backward
def test_the_low_level_pair_compiles():
    def step(q, k, v, dout):
        options = {"precision": Recipe("int8", centre=True), "deterministic": True}
        return flash3.backward(dout, q, k, v, *flash3.forward(q, k, v, **options), **options)

    case = dense(2, 70)
    assert all(map(torch.equal, compiled(step)(*case.qkv, case.dout), step(*case.qkv, case.dout)))


@pytest.mark.large
def test_quantize_runs_between_compiled_graphs():
    def function(q, k, v):
        return flash3.flash_attn_func(*flash3.quantize(2 * q, k, v, "int8"), causal=True) + 1

    qkv = dense(2, 70).qkv
    assert torch.equal(torch.compile(function, backend="aot_eager")(*qkv), function(*qkv))


@pytest.mark.gpu
@MODES
@pytest.mark.parametrize(
    "layouts",
    [
        [(full(2, 3), padded(used, 1000)) for used in ([16, 16], [900, 0], [1, 1000])],
        [(packed(sizes, after=900 - sum(sizes)),) for sizes in ([9, 9, 9], [0, 900, 0], [300, 1, 450])],
    ],
    ids=["cache", "packed"],
)
def test_a_graph_replays_on_new_values_and_lengths(mode, layouts, grad):
    (case, selection, _), *others = (
        prepare(ragged(*rows, heads=8, dim=128).with_dlse(), mode) for rows in layouts
    )
    graph, results = capture(case, grad and mode != "e4m3", causal=True, **selection)
    for new, new_selection, meaning in others:
        overwrite(case, new)
        case.dlse.copy_(new.dlse)
        for name in selection.keys() - {"precision"}:
            selection[name].copy_(new_selection[name])
        graph.replay()
        verify(meaning, results, mode, causal=True)
