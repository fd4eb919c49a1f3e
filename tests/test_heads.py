"""Head dims, and query heads that share a KV head. Each new size or dtype here costs a compile on a GPU."""

import pytest
import torch

from tests.cases import check, dense, packed, ragged

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype"),
    [
        (8, 8, BF16),
        (32, 32, FP16),
        (56, 56, BF16),
        (72, 72, BF16),
        (96, 96, FP16),
        (104, 104, BF16),
        (120, 120, BF16),
        (160, 160, BF16),
        (192, 192, BF16),
        (216, 216, FP16),
        (248, 248, BF16),
        (256, 256, BF16),
        (1, 1, BF16),
        (59, 59, BF16),
        (127, 127, BF16),
        (144, 128, BF16),
        (192, 128, BF16),
        (64, 256, BF16),
    ],
    ids=str,
)
def test_head_dims(grad, dim, dim_v, dtype):
    sizes = {"dim": dim, "dim_v": dim_v, "dtype": dtype}
    check(dense(1, 512, heads=2, **sizes), grad)
    check(
        ragged(packed([333, 5, 70]), packed([400, 90, 31]), heads=6, heads_kv=2, **sizes), grad, causal=True
    )


GROUPS = [(3, 3), (4, 2), (6, 2), (10, 2), (14, 2), (16, 2), (32, 2), (71, 1), (128, 1)]


@pytest.mark.parametrize(("heads", "heads_kv"), GROUPS)
def test_shared_kv_heads(grad, heads, heads_kv):
    check(dense(1, 75, 140, heads=heads, heads_kv=heads_kv, dim=128), grad, causal=True)


@pytest.mark.parametrize(("heads", "heads_kv"), GROUPS)
def test_shared_kv_heads_in_a_ragged_window(grad, heads, heads_kv):
    case = ragged(packed([1, 43, 0, 19], after=3), packed([200, 43, 5, 7]), heads=heads, heads_kv=heads_kv)
    check(case.with_dlse(), grad, window_size=(30, 2))


@pytest.mark.parametrize("rows_q", [1, 4])
def test_decoding(grad, rows_q):
    check(dense(3, rows_q, 1500, heads=16, heads_kv=2, dim=128), grad, causal=True)
