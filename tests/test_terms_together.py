"""Masks, biases, sinks and dropout all at once: results, memory, and the ways of calling."""

import pytest
import torch

import flash3
from flash3 import ops
from flash3.arguments import Options
from flash3.extras import to_extras
from flash3.portable.mask import Mask
from flash3.problem import Lengths
from tests import terms
from tests.cases import (
    assert_same_bits,
    attend,
    check,
    compute,
    dense,
    full,
    next_seed,
    packed,
    padded,
    ragged,
    verify,
)
from tests.terms import COMBINATIONS, WINDOWS, build, sharpened
from tests.test_portable import Watcher
from tests.test_torch_compile import compiled

EACH = pytest.mark.parametrize("combination", COMBINATIONS)
SHAPES = [
    (combination, shape)
    for combination in COMBINATIONS
    for shape in (["odd", *terms.PACKED] if combination == "ragged" else ["odd", "more queries", "padded"])
]


def prepare(combination, shape="odd", **changes):
    sizes, options = COMBINATIONS[combination]
    case = sharpened(build(shape, **sizes | changes), 2).with_dlse()
    return case, options(case)


@WINDOWS
@pytest.mark.parametrize(("combination", "shape"), SHAPES)
def test_shapes(grad, combination, shape, window):
    case, options = prepare(combination, shape)
    check(case, grad, **options, **window)


@pytest.mark.backward
@EACH
def test_the_fused_sweep(fused, combination):
    case, options = prepare(combination)
    check(case, True, **options)


@pytest.mark.parametrize(("combination", "shape"), SHAPES)
def test_float64_without_reading_the_lengths(combination, shape, monkeypatch):
    """As on a GPU, where the portable path visits every block of keys."""
    monkeypatch.setattr(Mask, "_seen_by", lambda mask, rows: (range(mask.total_keys), range(0)))
    case, options = prepare(combination, shape, dim=8, dtype=torch.float64)
    for name in {"sinks", "attn_mask"} & options.keys():
        if options[name].requires_grad:
            options[name] = options[name].double()
    check(case, True, **options)


@pytest.mark.backward
@pytest.mark.parametrize(
    ("layout", "axes"),
    [
        *(((full(2, 3), full(2, 5)), axes) for axes in ("bhqk", "1h1k", "q1", "")),
        ((padded([3, 2], 3), padded([1, 4], 4)), "hqk"),
        ((packed([3, 0, 4], before=1), packed([2, 2, 5], after=1)), None),
    ],
)
def test_gradcheck(layout, axes):
    case = ragged(*layout, heads=2, heads_kv=1, dim=3, dim_v=2, dtype=torch.float64)
    options = {"softcap": 1.5, "attention_chunk": 3, "dropout_p": 0.3, "alibi_slopes": terms.slopes(2)}

    def function(q, k, v, sinks, mask=None):
        torch.manual_seed(0)
        out, lse = attend(q, k, v, case.lengths, sinks=sinks, attn_mask=mask, return_lse=True, **options)
        return out, lse.exp()  # finite where the LSE is -inf

    learned = [terms.sinks(2, torch.float64) - 3]
    if axes is not None:
        learned.append(torch.randn(terms.shape_of(case, axes), dtype=torch.float64, device=case.q.device))
    inputs = [x.nan_to_num().requires_grad_() for x in (*case.qkv, *learned)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.large
@pytest.mark.parametrize("mask", ["key padding", "boolean", "bias by key", "bias", "blocks", "dropout"])
def test_nothing_as_large_as_the_scores_is_allocated(grad, mask):
    """Nor is a mask copied, expanded or converted. A bias's gradient is allocated once, at its own size."""
    side = 4096
    case = dense(2, side, heads=1, dim=128 if mask == "blocks" else 64)
    options = {
        "key padding": lambda: {"attn_mask": terms.boolean(case, "b11k").expand(2, 1, side, side)},
        "boolean": lambda: {"attn_mask": terms.boolean(case, "qk").T},
        "bias by key": lambda: {"attn_mask": terms.bias(case, "b11k").requires_grad_()},
        "bias": lambda: {"attn_mask": terms.bias(case, "qk")},
        "blocks": lambda: {"block_mask": terms.blocks(case)},
        "dropout": lambda: {"dropout_p": 0.1},
    }[mask]()
    with Watcher(options.get("attn_mask")) as watcher:
        compute(case, grad, window_size=(200, 0), **options)
    assert watcher.largest <= side * side // 4


@pytest.mark.large
@pytest.mark.backward
def test_a_broadcast_bias_gets_a_gradient_of_its_own_size():
    case = dense(4, 2048)
    mask = terms.bias(case, "qk").requires_grad_()
    with Watcher(mask) as watcher:
        compute(case, True, window_size=(200, 0), attn_mask=mask)
    assert watcher.largest < 2 * mask.numel()


@pytest.mark.backward
@EACH
def test_the_low_level_pair_matches_autograd(combination):
    case, options = prepare(combination, "padded")
    options |= {"deterministic": True}
    low_level = options | case.lengths | {"dropout_seed": next_seed()}
    expected = check(case, True, **options)
    out, lse = flash3.forward(*case.qkv, **low_level)
    wanted = {"return_dbias": "dbias" in expected, "return_dsinks": True}
    gradients = flash3.backward(case.dout, *case.qkv, out, lse, dlse=case.dlse, **low_level, **wanted)
    results = dict(zip(expected, (out, lse, *gradients), strict=True))
    torch.testing.assert_close(results.pop("dsinks"), expected.pop("dsinks"), rtol=1e-4, atol=1e-4)
    assert_same_bits(results, expected)


@EACH
def test_explain_takes_every_option_and_draws_nothing(combination):
    case, options = prepare(combination)
    with Watcher() as watcher:
        assert "path" in flash3.explain(*case.qkv, **options)
    assert not watcher.operators


@pytest.mark.gpu
@EACH
def test_a_graph_replays_on_new_masks(grad, combination):
    (case, options), graph = prepare(combination, "padded"), torch.cuda.CUDAGraph()
    compute(case, grad, **options)
    with torch.cuda.graph(graph):
        results = compute(case, grad, **options)
    for name, new in COMBINATIONS[combination][1](case).items():
        if name == "block_mask":
            options[name].layout.copy_(new.layout)
        elif isinstance(new, torch.Tensor):
            options[name].detach().copy_(new.detach())
    seed = next_seed()
    graph.replay()
    verify(case, results, seed=seed, **options)


@pytest.mark.large
@EACH
def test_one_compiled_graph_serves_every_length(grad, combination):
    function, (sizes, make) = compiled(attend), COMBINATIONS[combination]
    for rows, stance in ((300, "default"), (437, "fail_on_recompile")):
        case = dense(7, rows, rows + 400, heads=2, **sizes).with_dlse()
        options = make(case) | {"deterministic": True}
        torch.manual_seed(1)
        with torch.compiler.set_stance(stance):
            results = compute(case, grad, attend=function, **options)
        torch.manual_seed(1)
        assert_same_bits(results, compute(case, grad, **options))


@pytest.mark.large
def test_opcheck(grad):
    case, given = prepare("bias-256")
    bias, sinks = given["attn_mask"].detach()[0].mT.contiguous().mT, given["sinks"].detach().half()
    options = Options(None, True, (-1, -1), True, None, None, 200, 8.0, 0.2)

    def flat(bias, sinks):
        extras = to_extras(None, None, None, given["alibi_slopes"], sinks, bias, given["block_mask"], seed)
        return ops.flatten(Lengths(), options, extras)

    seed, inputs = next_seed(), [x.detach().requires_grad_(grad) for x in (*case.qkv, bias, sinks)]
    reports = [torch.library.opcheck(ops.forward_op, (*inputs[:3], *flat(*inputs[3:])))]
    if grad:
        results = ops.forward_op(*case.qkv, *flat(bias, sinks))
        arguments = case.dout, *case.qkv, *results, case.dlse, *flat(bias, sinks), True, True
        reports.append(torch.library.opcheck(ops.backward_op, arguments))
    assert {verdict for report in reports for verdict in report.values()} == {"SUCCESS"}


@pytest.mark.backward
def test_a_mask_that_changes_before_the_backward_pass_is_noticed():
    case = build("odd")
    mask = terms.boolean(case)
    out = flash3.flash_attn_func(case.q.requires_grad_(), case.k, case.v, attn_mask=mask)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.dout)
