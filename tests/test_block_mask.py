"""block_mask: block-sparse attention."""

import pytest
import torch

from flash3 import BlockMask
from flash3.portable import path
from tests.cases import DEVICE, GPU, assert_same_bits, check, dense, run
from tests.terms import PADDED_SHAPES, VIEWS, WINDOWS, blocks, build, sinks

SIZES = pytest.mark.parametrize("size", [64, 128])


@SIZES
@WINDOWS
@PADDED_SHAPES
def test_shapes(grad, shape, window, size):
    case = build(shape, dim=128).with_dlse()
    check(case, grad, block_mask=blocks(case, size=size), **window)


@SIZES
@pytest.mark.parametrize("axes", ["b1qk", "1hqk", "bh1k", "bhq1", "hqk", "qk", "k"])
def test_broadcasting(grad, axes, size):
    case = build("odd", dim=128)
    check(case, grad, block_mask=blocks(case, axes, size))


@pytest.mark.parametrize("view", VIEWS)
def test_strides(grad, view):
    case = build("odd", dim=128)
    check(case, grad, block_mask=BlockMask(VIEWS[view](blocks(case, size=64).layout), 64))


@pytest.mark.backward
@SIZES
@WINDOWS
@PADDED_SHAPES
def test_the_fused_sweep(fused, shape, window, size):
    case = build(shape, dim=128).with_dlse()
    check(case, True, block_mask=blocks(case, size=size), **window)


@pytest.mark.backward
@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_the_fused_sweep_over_many_blocks(fused, density):
    case = dense(1, 4500, 300, heads=4, heads_kv=2, dim=128)
    check(case, True, block_mask=blocks(case, size=64, density=density))


@pytest.mark.parametrize("density", [0, 0.1, 1])
@pytest.mark.parametrize(("rows", "keys"), [(200, 4500), (4500, 200)])
def test_densities_over_many_blocks(grad, rows, keys, density):
    case = dense(1, rows, keys, dim=128)
    check(case, grad, block_mask=blocks(case, size=64, density=density))


def test_rows_with_no_block_keep_their_sink(grad):
    case = build("odd", dim=128).with_dlse()
    check(case, grad, block_mask=blocks(case, size=64, density=0.15), sinks=sinks(4).requires_grad_())


def test_a_layout_may_change_between_calls(grad):
    case = build("odd", dim=128)
    mask = blocks(case)
    check(case, grad, block_mask=mask)
    mask.layout.logical_not_()
    check(case, grad, block_mask=mask)


@pytest.mark.backward
@SIZES
def test_determinism(size):
    case = dense(2, 700, heads=4, heads_kv=1, dim=128)
    options = {"block_mask": blocks(case, size=size, density=0.3), "deterministic": True}
    expected = check(case, True, **options)
    for _ in range(3):
        assert_same_bits(run(case, True, **options), expected)


@pytest.mark.skipif(GPU, reason="on a GPU the portable path cannot read the layout")
def test_a_cpu_skips_hidden_tiles(monkeypatch):
    visited, block = [], path.Block
    monkeypatch.setattr(path, "Block", lambda *parts: visited.append(None) or block(*parts))
    check(dense(1, 1024, heads=1), False, block_mask=BlockMask(torch.eye(8, dtype=torch.bool, device=DEVICE)))
    assert len(visited) == 4  # of 16
