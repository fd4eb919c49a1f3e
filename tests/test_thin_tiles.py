"""Decoding in tiles of 16 rows, whose warps each take a quarter of the keys."""

import math
from dataclasses import replace

import pytest
import torch

import flash3
from flash3.hopper import tiling
from flash3.kernels.config import Variant
from tests.serving import E4M3, LONG, MIXED, Request, build, check, decodes, scaled

CACHES = pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)


@pytest.mark.parametrize("cache", ["plain", "e4m3"])
def test_the_table_is_thin_for_few_rows_and_small_heads(cache):
    for dim in range(16, 257, 16):
        variant = Variant("bf16", dim, dim, cache=cache)
        for rows in (1, 16, 17, 64, 65, math.inf):
            chosen = tiling.serving_tiling(variant, rows)
            chosen.check(variant)
            assert chosen.thin == (rows <= 16 and dim <= 128)


@pytest.mark.hopper
@CACHES
@pytest.mark.parametrize(("queries", "heads"), [(1, 2), (1, 14), (1, 32), (2, 14), (3, 10), (16, 2)])
def test_every_number_of_rows_at_the_edges_of_each_warp(cache_dtype, queries, heads):
    lengths = [0, 1, 15, 16, 17, 31, 33, 48, 49, 64, 65, 96, 97, 128, 129, 700, LONG]
    call = scaled([Request(queries, x) for x in lengths], cache_dtype=cache_dtype, heads=heads)
    arguments = dict(call.arguments)
    q, k, v = map(arguments.pop, ("q", "k_cache", "v_cache"))
    assert "thin=True" in flash3.explain(q, k, v, **arguments)
    check(call)
    check(scaled(call.requests, cache_dtype=cache_dtype, heads=heads, window_size=(20, 0), page=None))


@pytest.mark.hopper
@CACHES
@pytest.mark.parametrize(("dim", "dim_v"), [(16, 16), (80, 112)])
def test_odd_head_dims(cache_dtype, dim, dim_v):
    check(scaled(decodes(1, 130, 0, LONG), cache_dtype=cache_dtype, dim=dim, dim_v=dim_v))


@pytest.mark.hopper
@pytest.mark.parametrize("heads", [6, 48])
@pytest.mark.parametrize("block_keys", [64, 128])
def test_any_batch_can_be_given_thin_tiles(heads, block_keys):
    chosen = replace(tiling.THIN, block_keys=block_keys, stages=2)
    check(build([*MIXED, Request(20, LONG)], heads=heads, causal=True, tiling=chosen))
