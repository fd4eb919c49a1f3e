"""Problems that stand for all calls with the same kernels. Of their sizes, only head dims count."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from flash3.cache_problem import CacheProblem, Rotary
from flash3.kernels.config import CELL, PANEL, STEP
from flash3.problem import E4M3, Problem
from flash3.recipe import RECIPES

OPTIONS: dict[str, dict[str, Any]] = {  # those that are compiled in, as fields of a Problem
    "softcap": {"softcap": 1.0},
    "alibi": {"alibi": True},
    "chunk": {"chunk": 1},
    "sinks": {"sinks": True},
    "dropout": {"dropout": 0.5},
    "mask": {"mask_dtype": torch.bool},
    "bias-bf16": {"mask_dtype": torch.bfloat16},
    "bias-fp16": {"mask_dtype": torch.float16},
    "bias-fp32": {"mask_dtype": torch.float32},
    "blocks": {"block_size": CELL},
}
ROTARIES = [
    Rotary(STEP, 1, dtype, interleaved, advances=True)
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    for interleaved in (False, True)
]


def attention(dtype: torch.dtype, dim: int, dim_v: int, options: Collection[str] = ()) -> Problem:
    fields: dict[str, Any] = {}
    for name in dict.fromkeys(options):
        if name not in OPTIONS:
            raise ValueError(f"an option is one of {', '.join(OPTIONS)}; got {name!r}")
        if fields.keys() & OPTIONS[name].keys():
            raise ValueError(f"a call has one attn_mask, so one mask or bias; got {','.join(options)}")
        fields |= OPTIONS[name]
    device = torch.device("meta")
    return Problem(device, dtype, 1, 1, 1, False, False, 1, 1, dim, dim_v, 1.0, (None, None), **fields)


def in_8_bits(wide: Problem, precision: str) -> list[Problem]:
    """With a recipe, or on "e4m3" inputs. There is none if such a call would be refused."""
    if wide.dropout or wide.mask_dtype or wide.block_size:
        return []
    return [replace(wide, dtype=E4M3) if precision == "e4m3" else replace(wide, recipe=RECIPES[precision])]


def on_a_cache(queries: Problem, dtype: torch.dtype, latent: bool = False) -> list[CacheProblem]:
    """One for each way to append. There is none if such a call would be refused."""
    if queries.dropout or queries.block_size or (queries.mask_dtype and queries.is_8bit):
        return []
    problem = CacheProblem(queries, dtype, 1, 1, 1, paged=True, rows_new=1, latent=latent)
    return [replace(problem, rotary=rotary) for rotary in (None, *ROTARIES)]


def on_a_latent_cache(queries: Problem, dim_v: int) -> list[CacheProblem]:
    return on_a_cache(replace(queries, dim=PANEL, dim_v=dim_v), queries.dtype, latent=True)
