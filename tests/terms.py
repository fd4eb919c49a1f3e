"""Builds masks, biases, slopes and sinks for a case, and names the shapes that every feature is tried on.

On Hopper each combination of dtype, head dims and options compiles its own kernels, so tests share a few.
"""

import math
from dataclasses import replace

import pytest
import torch

import flash3
from tests.cases import DEVICE, dense, full, packed, padded, ragged, randn

# Each is (queries, keys, heads, heads_kv).
PADDED = {
    "square": (full(2, 256), full(2, 256), 2, 2),
    "odd": (full(2, 197), full(2, 333), 4, 2),
    "more queries": (full(1, 400), full(1, 131), 3, 1),
    "one query": (full(3, 1), full(3, 700), 8, 1),
    "tiny": (full(8, 5), full(8, 3), 2, 2),  # with fewer sequences, plain PyTorch's error is small by luck
    "padded": (padded([290, 0, 65, 9, 30], 300), padded([310, 9, 64, 0, 3], 310), 4, 2),
}
PACKED = {
    "packed": (
        packed([0, 1, 301, 65, 9, 130], used=[0, 1, 277, 65, 9, 130], before=3, after=5),
        packed([5, 300, 411, 0, 3, 130], after=11),
        6,
        2,
    ),
    "packed queries": (packed([71, 1, 130]), padded([200, 77, 129], 200), 2, 1),
    "packed keys": (padded([71, 1, 130], 140), packed([201, 77, 129], before=1), 2, 2),
}
SHAPES = PADDED | PACKED
EVERY_SHAPE = pytest.mark.parametrize("shape", SHAPES)
PADDED_SHAPES = pytest.mark.parametrize("shape", PADDED)
WINDOWS = pytest.mark.parametrize("window", [{}, {"causal": True}, {"window_size": (70, 20)}], ids=str)


def build(shape, **sizes):
    queries, keys, heads, heads_kv = SHAPES[shape]
    return ragged(queries, keys, heads=heads, heads_kv=heads_kv, **sizes)


def sharpened(case, factor=4):
    """With scores large enough for a cap to bend them."""
    return replace(case, q=case.q * factor)


def slopes(*shape):
    """From far below 1 / Sk to where only near keys count."""
    return 2 ** (-1 - 9 * torch.rand(shape, device=DEVICE))


def sinks(heads, dtype=torch.float32):
    """Of a size that competes with a few hundred keys."""
    return (3 + 2 * randn(heads, dtype=torch.float32)).to(dtype)


def by_head(case):
    heads = case.q.shape[-2]
    return {"alibi_slopes": slopes(len(case.spans_q), heads), "sinks": sinks(heads).requires_grad_()}


def shape_of(case, axes, block=1):
    """`axes` is the end of "bhqk", with a 1 for each that is broadcast."""
    (batch, rows, heads, _), keys = case.q.shape, case.k.shape[1]
    sizes = {"b": batch, "h": heads, "q": -(-rows // block), "k": -(-keys // block), "1": 1}
    return [sizes[axis] for axis in axes]


def chance(shape, density):
    return torch.rand(shape, device=DEVICE) < density


def boolean(case, axes="bhqk", density=0.6):
    return chance(shape_of(case, axes), density)


def patchy(case, axes="bhqk", cell=64):
    """A third each of cells that are hidden, whole and mixed."""
    mixed = boolean(case, axes)
    kind = torch.randint(3, shape_of(case, axes, cell), device=DEVICE)
    kind = kind.repeat_interleave(cell, -2).repeat_interleave(cell, -1)[
        ..., : mixed.shape[-2], : mixed.shape[-1]
    ]
    return torch.where(kind == 2, mixed, kind == 1)


def bias(case, axes="bhqk", dtype=torch.bfloat16):
    return 2 * randn(*shape_of(case, axes), dtype=dtype)


def blocks(case, axes="bhqk", size=128, density=0.5):
    return flash3.BlockMask(chance(shape_of(case, axes, size), density), size)


def _misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def _within(x):
    """Surrounded by what would show if it were read."""
    around = x.new_full(
        (*x.shape[:-2], x.shape[-2] + 3, x.shape[-1] + 5), math.nan if x.is_floating_point() else 1
    )
    return around[..., 1:-2, 3:-2].copy_(x)


VIEWS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "heads last": lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "every other key": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "misaligned": _misaligned,
    "sliced": _within,
    "expanded rows": lambda x: x[:, :1, :1].expand_as(x),
    "expanded keys": lambda x: x[:1, :, :, :1].expand_as(x),
}


def _of_any_batch(case):
    return {"softcap": 8.0, "attention_chunk": 200, "dropout_p": 0.2} | by_head(case)


def _with_a_bias(case):
    holes = bias(case, "1hqk").masked_fill(boolean(case, "1hqk", 0.1), -math.inf)
    return _of_any_batch(case) | {
        "attn_mask": holes.requires_grad_(),
        "block_mask": blocks(case, density=0.8),
    }


def _with_a_boolean(case):
    return _of_any_batch(case) | {
        "attn_mask": patchy(case, "b1qk"),
        "block_mask": blocks(case, "1hqk", 64, 0.8),
    }


# Everything at once: the sizes of a case, and the options for it.
COMBINATIONS = {
    "ragged": ({"dim": 128}, _of_any_batch),
    "bias-256": ({"dim": 256}, _with_a_bias),
    "boolean-f16-72": ({"dim": 72, "dtype": torch.float16}, _with_a_boolean),
}


def layouts(combination, **sizes):
    return [
        dense(2, 197, 333, heads=3, **sizes),
        build("packed" if combination == "ragged" else "padded", **sizes),
    ]


def on_a_cache(batch, rows, keys, heads=8):
    """Every option that a cache takes but chunks, which a cache must be built for."""
    holes = randn(batch, heads, rows, keys).masked_fill(chance((batch, heads, rows, keys), 0.2), -math.inf)
    return {"softcap": 2.0, "alibi_slopes": slopes(batch, heads), "sinks": sinks(heads), "attn_mask": holes}
