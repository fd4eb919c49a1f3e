"""From a problem's sizes to how the forward kernel will cut it up. Pure arithmetic."""

from dataclasses import dataclass

import torch

from flash3.hopper.tiling import forward_tiling
from flash3.kernels.config import ROWS, Tiling, Variant
from flash3.problem import Problem

MAX_DIM = 256
MAX_ROWS = 2**29  # sums of two lengths and a window must fit in 32 bits
WAVES = 3  # of tiles in a section, when tiles differ in length


@dataclass(frozen=True)
class Plan:
    variant: Variant
    tiling: Tiling
    packed_heads: int  # query heads in a tile
    window: tuple[int, int]
    section_tiles: int
    grid: int

    @property
    def positions(self) -> int:
        return ROWS // self.packed_heads

    @property
    def tile_rows(self) -> int:
        return self.positions * self.tiling.warpgroups


def variant_of(dtype: torch.dtype, dim: int, dim_v: int) -> Variant:
    if max(dim, dim_v) > MAX_DIM:
        raise ValueError(f"the Hopper kernels take head dims up to {MAX_DIM}, got {dim} for q and {dim_v} for v")
    return Variant("bf16" if dtype == torch.bfloat16 else "f16", _ceil_div(dim, 16) * 16, _ceil_div(dim_v, 16) * 16)


def make_plan(problem: Problem, sms: int) -> Plan:
    if max(problem.rows_q, problem.rows_k) > MAX_ROWS:
        raise ValueError(f"the Hopper kernels take up to 2**29 rows, got {problem.rows_q} and {problem.rows_k}")
    variant = variant_of(problem.dtype, problem.dim, problem.dim_v)
    left, right = problem.window
    tiling = problem.tiling or forward_tiling(variant, masked=problem.window != (None, None))
    heads = _packed_heads(problem, tiling)
    tiles = _ceil_div(problem.rows_q, ROWS // heads * tiling.warpgroups)
    tiles = tiles + problem.batch + 1 if problem.packed_q else tiles * problem.batch
    return Plan(
        variant,
        tiling,
        heads,
        window=(problem.rows_k if left is None else left, problem.rows_q if right is None else right),
        section_tiles=WAVES * sms if left is None and right is not None else 1,
        grid=min(sms, tiles * (problem.heads // heads)),
    )


def _packed_heads(problem: Problem, tiling: Tiling) -> int:
    """The divisor of the group that takes the fewest tiles; of those the largest, which fits a mask best."""
    group = max(problem.heads // problem.heads_kv, 1)
    rows = _ceil_div(problem.rows_q, max(problem.batch, 1)) if problem.packed_q else problem.rows_q
    divisors = (heads for heads in range(min(group, ROWS), 0, -1) if group % heads == 0)
    return min(divisors, key=lambda heads: group // heads * _ceil_div(rows, ROWS // heads * tiling.warpgroups))


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
