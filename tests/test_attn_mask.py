"""A boolean attn_mask."""

import pytest
import torch

from tests.cases import DEVICE, assert_same_bits, check, dense, run
from tests.terms import PADDED_SHAPES, VIEWS, WINDOWS, boolean, build, patchy, sinks


@WINDOWS
@PADDED_SHAPES
def test_shapes(grad, shape, window):
    case = build(shape).with_dlse()
    check(case, grad, attn_mask=patchy(case), **window)


@pytest.mark.parametrize("axes", ["b11k", "1h1k", "b1qk", "1hqk", "bhq1", "b111", "hqk", "qk", "k", ""])
def test_broadcasting(grad, axes):
    case = build("odd")
    check(case, grad, attn_mask=boolean(case, axes))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", ["square", "odd"])
def test_strides(grad, shape, view):
    case = build(shape)
    check(case, grad, attn_mask=VIEWS[view](patchy(case)))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("causal", [False, True])
def test_key_padding(grad, dim, side, causal):
    case = dense(6, 300, heads=4, heads_kv=2, dim=dim)
    mask = torch.arange(300, device=DEVICE) < torch.tensor([300, 0, 1, 64, 129, 255], device=DEVICE)[:, None]
    check(case, grad, attn_mask=(mask if side == "right" else mask.flip(1))[:, None, None], causal=causal)


@pytest.mark.backward
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("shape", ["odd", "padded"])
def test_the_fused_sweep(fused, shape, dim):
    case = build(shape, dim=dim)
    check(case, True, attn_mask=patchy(case, cell=128))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("rows", "keys"), [(200, 4500), (4500, 200)])
def test_more_cells_than_a_word_has_bits(grad, rows, keys, deterministic):
    case = dense(1, rows, keys, dim=128)
    check(case, grad, attn_mask=patchy(case, cell=192), deterministic=deterministic)


@pytest.mark.parametrize("shown", [False, True])
def test_one_entry_unlike_all_the_rest(grad, shown):
    """In the corners of cells, where a summary would most easily miss it."""
    case = dense(5, 130, 200)
    mask = torch.full((5, 1, 130, 200), not shown, device=DEVICE)
    for sequence, (row, key) in enumerate([(0, 0), (63, 127), (64, 63), (127, 128), (129, 199)]):
        mask[sequence, 0, row, key] = shown
    check(case, grad, attn_mask=mask, slack=2)


def test_rows_that_see_no_key_keep_their_sink(grad):
    case = build("odd").with_dlse()
    check(case, grad, attn_mask=patchy(case, "bhq1"), sinks=sinks(4).requires_grad_())


def test_a_mask_may_change_between_calls(grad):
    case = build("odd")
    mask = patchy(case)
    check(case, grad, attn_mask=mask)
    check(case, grad, attn_mask=mask.logical_not_())


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)], ids=str)
def test_empty_inputs(grad, sizes):
    case = dense(*sizes)
    check(case, grad, attn_mask=boolean(case))


@pytest.mark.backward
def test_determinism():
    case = dense(2, 700, heads=4, heads_kv=1)
    options = {"attn_mask": patchy(case, cell=128), "deterministic": True}
    expected = check(case, True, **options)
    for _ in range(3):
        assert_same_bits(run(case, True, **options), expected)
