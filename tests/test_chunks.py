"""attention_chunk: a query sees only the keys of its own chunk."""

import pytest
import torch

import flash3
from tests.cases import DEVICE, check, dense
from tests.terms import EVERY_SHAPE, WINDOWS, build


@WINDOWS
@EVERY_SHAPE
def test_shapes(grad, shape, window):
    check(build(shape).with_dlse(), grad, attention_chunk=100, **window)


@pytest.mark.parametrize("shape", ["odd", "more queries"])
@pytest.mark.parametrize("chunk", [1, 7, 64, 128, 129, 333, 2**40])
def test_sizes(grad, shape, chunk):
    check(build(shape), grad, attention_chunk=chunk, slack=2)


@pytest.mark.backward
@pytest.mark.parametrize("shape", ["odd", "more queries", "packed"])
def test_the_fused_sweep(fused, shape):
    check(build(shape), True, attention_chunk=100, causal=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_chunks(grad, deterministic):
    check(dense(1, 1500, 1700, heads=1), grad, attention_chunk=384, deterministic=deterministic)


def test_chunks_count_from_the_first_key_and_earlier_queries_see_nothing():
    q, k, _ = dense(1, 7, 5).qkv
    v = torch.arange(1, 6, device=DEVICE).to(q.dtype)[None, :, None, None].expand_as(k)
    out = flash3.flash_attn_func(torch.zeros_like(q), k, v, attention_chunk=2)
    assert out[0, :, 0, 0].tolist() == [0, 0, 1.5, 1.5, 3.5, 3.5, 5]
