"""What only the portable path does. Wide floats select it on any device."""

from functools import partial

import pytest
import torch

import flash3
from flash3.portable.mask import Mask
from tests.cases import PoisonedMemory, attend, check, compute, dense, full, packed, padded, ragged

LAYOUTS = {
    "dense": (full(2, 3), full(2, 5)),
    "packed": (packed([3, 0, 4], before=1), packed([2, 2, 5], after=1)),
    "packed queries": (packed([3, 2]), padded([4, 1], 4)),
    "packed keys": (padded([3, 2], 3), packed([4, 3], [4, 2])),
}


class Watcher(PoisonedMemory):
    """Notes the operators that run, and their largest result that is not a view of `given`."""

    def __init__(self, given=None):
        super().__init__()
        self.operators, self.largest = set(), 0
        self.given = None if given is None else given.untyped_storage()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.operators.add(func.__name__)
        if isinstance(result, torch.Tensor) and result.untyped_storage() is not self.given:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.backward
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (1, 1)}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck(layout, mask):
    case = ragged(*LAYOUTS[layout], heads=2, heads_kv=1, dim=3, dim_v=2, dtype=torch.float64)

    def function(q, k, v):
        out, lse = attend(q, k, v, case.lengths, return_lse=True, **mask)
        return out, lse.exp()  # finite where the LSE is -inf

    inputs = [x.nan_to_num().requires_grad_() for x in case.qkv]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "rows", [partial(full, 1), lambda size: packed([size - 9, 9])], ids=["dense", "packed"]
)
def test_memory_is_linear_and_attention_is_its_own(grad, rows):
    def watch(size):
        case = ragged(rows(size), heads=1, dim=4, dtype=torch.float32)
        with Watcher() as watcher:
            compute(case, grad, window_size=(300, 0))
        return watcher

    short, long = watch(2048), watch(4096)
    assert long.largest <= 2 * short.largest
    assert not any("attention" in name for name in long.operators)


@pytest.mark.parametrize("keys", [packed([300, 9, 0, 280], before=3), padded([300, 9, 0, 280], 310)])
@pytest.mark.parametrize("queries", [packed([290, 0, 5, 30], after=7), padded([290, 0, 5, 30], 300)])
def test_ragged_batches_without_reading_the_lengths(grad, queries, keys, monkeypatch):
    """As on a GPU, where every block of keys is visited and masked."""
    monkeypatch.setattr(Mask, "_seen_by", lambda mask, rows: (range(mask.total_keys), range(0)))
    check(ragged(queries, keys, heads=4, heads_kv=2, dim=16, dtype=torch.float64), grad, causal=True)


def test_heads_wider_than_the_kernels_take(grad):
    check(dense(1, 40, dim=300, dim_v=520, dtype=torch.float64), grad)


def test_a_tiling_is_refused_rather_than_ignored():
    with pytest.raises(ValueError, match="tiling applies only to the Hopper kernels"):
        flash3.flash_attn_func(*dense(1, 9, dtype=torch.float32).qkv, tiling=flash3.Tiling())
