"""From a problem's sizes to how a kernel will cut it up. Pure arithmetic."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from flash3.cache_problem import CacheProblem
from flash3.hopper import waves
from flash3.kernels.config import (
    ALL_DEALT,
    DRAWN,
    FIRST_DEALT,
    MARGINS,
    PANEL,
    PIECE,
    ROWS,
    STEP,
    Features,
    Tiling,
    Variant,
)
from flash3.kernels.quant.format import padded
from flash3.problem import E4M3, Problem, out_dtype
from flash3.recipe import Recipe

DTYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    E4M3: "e4m3",
    torch.bool: "bool",
}
MAX_DIM = 256
MAX_LATENT_DIM = 512
MAX_ROWS = 2**29  # sums of two lengths and a window must fit in 32 bits
TAIL_WAVES = 2  # of tiles that go out longest first, where tiles differ in length
SHORT_KEYS = 320  # that a query sees, up to which DRAM binds
SHORT_TAIL_WAVES = 1.5  # there, as the heads of a longer tail outgrow L2
CONVOYS = 8  # of a unit's tiles of keys in the tail. Alone, each would find none of its queries in L2
SLACK = 0.2  # by which a tile of keys may outlast an SM's share of the work, and not be split
MIN_PART_ROWS = 512  # a tile of keys is not split into parts that walk fewer query rows than this
FULL_WAVES = 4  # of tiles of keys, from which no split pays for its memory
TILE_ROWS = 400  # starting and ending such a tile takes as long as walking this many query rows


class Order(NamedTuple):
    """Field for field, the kernels' Order."""

    units: int
    tile_rows: int
    convoy: int = 1
    tail_tiles: int = 1
    across: int = 0
    backwards: int = 0
    dealing: int = DRAWN
    folded: int = 0


class Cut(NamedTuple):
    """Field for field, the kernels' Partition."""

    batch: int
    packing: tuple[int, int, int]  # heads and positions of a warpgroup, and heads to an input head
    window: tuple[int, int]
    order: Order
    ctas: int

    def turned(self) -> "Cut":
        return self._replace(order=self.order._replace(backwards=1))

    def dealt(self, dealing: int) -> "Cut":
        return self._replace(order=self.order._replace(dealing=dealing))


def variant_of(dtype: torch.dtype, dim: int, dim_v: int, recipe: Recipe | None = None) -> Variant:
    if max(dim, dim_v) > MAX_DIM:
        raise ValueError(
            f"the Hopper kernels take head dims up to {MAX_DIM}, got {dim} for q and {dim_v} for v"
        )
    name, dim_v = DTYPES[out_dtype(dtype)], ceil_div(dim_v, STEP) * STEP
    if recipe is not None or dtype == E4M3:
        return Variant(name, padded(dim), dim_v, recipe.format if recipe else "e4m3")
    return Variant(name, ceil_div(dim, STEP) * STEP, dim_v)


def cache_variant(
    dtype: torch.dtype, dim: int, dim_v: int, cache_dtype: torch.dtype, latent: bool
) -> Variant:
    if not latent:
        kind = "e4m3" if cache_dtype == E4M3 else "plain"
        return replace(variant_of(out_dtype(dtype), dim, dim_v), cache=kind, e4m3_queries=dtype == E4M3)
    if cache_dtype == E4M3 or dim > PANEL or dim_v > MAX_LATENT_DIM:
        raise ValueError(
            f"on Hopper, qv takes a 16-bit cache with head dims up to {PANEL} for k and {MAX_LATENT_DIM} "
            f"for v, got {cache_dtype}, {dim} and {dim_v}"
        )
    return Variant(DTYPES[dtype], PANEL, ceil_div(dim_v, 2 * PANEL) * 2 * PANEL, cache="latent")


def features_of(problem: Problem, cached: bool = False) -> Features:
    """Of the forward pass."""
    return Features(
        softcap=problem.softcap > 0,
        alibi=problem.alibi,
        chunk=problem.chunk > 0,
        sinks=problem.sinks,
        dropout=problem.dropout > 0,
        mask=DTYPES[problem.mask_dtype] if problem.mask_dtype else "",
        blocks=problem.block_size > 0,
        sparse=_is_sparse(problem) and not cached,
    )


def check_rows(problem: Problem) -> None:
    if max(problem.rows_q, problem.rows_k) > MAX_ROWS:
        raise ValueError(
            f"the Hopper kernels take up to 2**29 rows, got {problem.rows_q} and {problem.rows_k}"
        )


def cut_queries(problem: Problem, warpgroups: int, sms: int) -> Cut:
    """For a sweep. The next one takes the SMs that it leaves, so its tiles are narrowed only to even them."""
    heads = _packed_heads(problem, warpgroups)
    width = warpgroups if problem.packed_q else waves.even_width(_load(problem, heads).shares, warpgroups)
    return _cut_queries(problem, heads, width, sms)


def _cut_queries(problem: Problem, heads: int, warpgroups: int, sms: int) -> Cut:
    group = max(problem.heads // problem.heads_kv, 1)
    units, tile_rows = problem.heads // heads, ROWS // heads * warpgroups
    tiles = units * count_tiles(problem.batch, problem.rows_q, problem.packed_q, tile_rows)
    order = Order(units, tile_rows, 1, _tail(problem, sms), _across(problem))
    return Cut(problem.batch, (heads, ROWS // heads, group), _window(problem), order, min(sms, tiles))


def cut_forward(problem: Problem, tiling: Tiling, sms: int) -> Cut:
    """A tiling that the caller gave has all its warpgroups at work."""
    heads, width = _packed_heads(problem, tiling.warpgroups), tiling.warpgroups
    if problem.tiling is None:
        width = waves.best_width(_load(problem, heads), width, sms)
    cut = _cut_queries(problem, heads, width, sms)
    if tiling.persistent:
        return cut.dealt(FIRST_DEALT)
    (units, tile_rows, *_), sequences = cut.order, problem.batch + MARGINS * problem.packed_q
    tiles = count_tiles(sequences, problem.rows_q, problem.packed_q, tile_rows)
    return cut._replace(ctas=units * (tiles if tiling.across_sequence else sequences)).dealt(ALL_DEALT)


def cut_requests(problem: Problem, rows: int, row_groups: int, sms: int) -> Cut:
    """Packs all the heads that fit, as any request may be one token. Splits then fill the card."""
    group = problem.heads // problem.heads_kv
    heads = next(x for x in _divisors(group) if x <= rows)
    order = Order(problem.heads // heads, rows // heads * row_groups, 1, _tail(problem, sms))
    return Cut(problem.batch, (heads, rows // heads, group), _window(problem), order, sms)


def request_rows(problem: Problem) -> int:
    """The most that any request has of a pack of heads, if no request of a packed batch is empty."""
    longest = max(problem.rows_q - (problem.batch - 1) * problem.packed_q, 1)
    return longest * next(_divisors(problem.heads // problem.heads_kv))


def pieces(problem: CacheProblem, block_keys: int) -> tuple[int, int]:
    """The keys that one TMA copy takes, and the multiple of slots at which it may start: 0 if at none."""
    if not problem.paged:
        return block_keys, 1
    return PIECE, 0 if problem.page_size % PIECE else PIECE


def cut_keys(problem: Problem, warpgroups: int, sms: int) -> Cut:
    tile_rows = ROWS * warpgroups
    tiles = count_key_tiles(problem, tile_rows)
    parts = _parts(problem, tiles, tile_rows, sms)
    convoy = ceil_div(mean_rows_k(problem), tile_rows * CONVOYS) or 1
    order = Order(problem.heads_kv * parts, tile_rows, convoy, _tail(problem, sms), _across(problem))
    left, right = _window(problem)
    return Cut(problem.batch, (1, ROWS, parts), (right, left), order, min(sms, tiles * parts))


def cut_rows(problem: Problem, rows: int, warps: int) -> Cut:
    """For a pass over q's rows with no keys in it, in which a warp takes so many at a time."""
    tiles = problem.heads * count_tiles(problem.batch, problem.rows_q, problem.packed_q, rows)
    return Cut(problem.batch, (1, ROWS, 1), (0, 0), Order(problem.heads, rows), min(warps, tiles))


def slots(batch: int, rows: int, packed: bool, size: int) -> tuple[int, int]:
    """The kernels' Slots, for blocks of `size` rows."""
    blocks = ceil_div(rows, size)
    return (blocks + batch, 1) if packed else (blocks * batch, blocks)


def mean_rows_q(problem: Problem) -> int:
    return _mean_rows(problem.batch, problem.rows_q, problem.packed_q)


def mean_rows_k(problem: Problem) -> int:
    return _mean_rows(problem.batch, problem.rows_k, problem.packed_k)


def mean_keys_seen(problem: Problem) -> int:
    """Roughly how many keys a query sees. Packed lengths are on the device, and are taken to be cuts at
    random: most queries then lie in the longer sequences."""
    keys = ceil_div(2 * problem.rows_k, problem.batch + 1) if problem.packed_k else problem.rows_k
    left, right = (keys // 2 if side is None else side for side in problem.window)
    return min(left + right + 1, keys, problem.chunk or keys)


def is_triangular(problem: Problem) -> bool:
    return problem.window[0] is None and problem.window[1] is not None


def is_half_square(problem: Problem) -> bool:
    """Whether the work is that of plain causal self-attention on a padded batch."""
    uneven = problem.packed_q or problem.packed_k or problem.chunk or problem.block_size
    return problem.window == (None, 0) and problem.rows_q == problem.rows_k and not uneven


def count_key_tiles(problem: Problem, tile_rows: int) -> int:
    return problem.heads_kv * count_tiles(problem.batch, problem.rows_k, problem.packed_k, tile_rows)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def _divisors(group: int) -> Iterator[int]:
    """The numbers of heads that can share a warpgroup, largest first."""
    return (heads for heads in range(min(group, ROWS), 0, -1) if group % heads == 0)


def _packed_heads(problem: Problem, warpgroups: int) -> int:
    """The divisor of the group that takes the fewest tiles. Of equals, the largest fits a mask best."""
    group, rows = max(problem.heads // problem.heads_kv, 1), mean_rows_q(problem)
    divisors = list(_divisors(group))
    if _is_sparse(problem):  # a warpgroup's rows must lie in one cell of the masks
        divisors = [1] if problem.masks_by_head else [heads for heads in divisors if ROWS % heads == 0]
    return min(divisors, key=lambda heads: group // heads * ceil_div(rows, ROWS // heads * warpgroups))


def _load(problem: Problem, heads: int) -> waves.Load:
    rows, keys = mean_rows_q(problem), mean_rows_k(problem)
    walks = (max(keys - rows, 0) + ROWS, keys) if is_triangular(problem) else (mean_keys_seen(problem),) * 2
    return waves.Load(problem.batch * problem.heads // heads, ceil_div(rows, ROWS // heads) or 1, *walks)


def _parts(problem: Problem, tiles: int, tile_rows: int, sms: int) -> int:
    """Into how many each tile of keys is split, where whole ones would leave SMs idle."""
    reach = min(sum(_window(problem)), problem.chunk or MAX_ROWS) + tile_rows
    rows = min(mean_rows_q(problem), reach) * (problem.heads // problem.heads_kv)  # that a tile walks
    most = max(min(rows // MIN_PART_ROWS, ceil_div(FULL_WAVES * sms, tiles)), 1)
    if is_triangular(problem):  # the longest tile is twice the mean
        return max(min(math.ceil(2 * sms / tiles - SLACK), most), 1)
    return min(range(1, most + 1), key=lambda x: ceil_div(tiles * x, sms) * (rows / x + TILE_ROWS))


def _mean_rows(batch: int, rows: int, packed: bool) -> int:
    return ceil_div(rows, max(batch, 1)) if packed else rows


def count_tiles(batch: int, rows: int, packed: bool, tile_rows: int) -> int:
    """Of one head; an upper bound if packed."""
    return ceil_div(rows, tile_rows) + batch - 1 if packed else ceil_div(rows, tile_rows) * batch


def _window(problem: Problem) -> tuple[int, int]:
    left, right = problem.window
    return problem.rows_k if left is None else left, problem.rows_q if right is None else right


def _is_sparse(problem: Problem) -> bool:
    return problem.mask_dtype == torch.bool or problem.block_size > 0


def _across(problem: Problem) -> int:
    return int(problem.masks_by_head and not _is_sparse(problem))


def _tail(problem: Problem, sms: int) -> int:
    waves = TAIL_WAVES if mean_keys_seen(problem) > SHORT_KEYS else SHORT_TAIL_WAVES
    return int(waves * sms) if is_triangular(problem) else 1
