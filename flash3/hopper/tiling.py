"""The table of measured tilings, and the choice among its rows."""

import math
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from flash3.hopper.plan import ceil_div, count_key_tiles, is_triangular, mean_keys_seen
from flash3.kernels.config import FUSED_ROWS, PANEL, ROWS, SHARED_BYTES, WARP_ROWS, Sweep, Tiling, Variant
from flash3.problem import Problem

# Where all tiles of keys run at once, it is the longest that counts, and not the work.
ONE_WAVE_KEYS = 640  # the most that `fused_from` then is
ONE_WAVE_CAUSAL_FACTOR = 1.4  # on `fused_from`, if the mask is causal
DENSITY = 1 / 6  # of a block mask, which the host does not read. Low, as a sparser one costs that sweep more


class Row(NamedTuple):
    """The tilings for head dims up to `dim` and `dim_v`."""

    dim: int
    dim_v: int
    forward: Tiling
    split: tuple[Sweep, Sweep]  # deterministic, and with no workspace
    fused: Sweep | None = None  # five GEMMs in place of seven, but two more passes over memory
    fused_from: float = 1000  # keys that a query must see for that to pay
    sliding: Tiling | None = None  # the forward pass under a sliding window, where it differs
    cached: Tiling | None = None  # and on a cache, whose loads cost more
    alibi: Sweep | None = None  # the sweep for dK and dV, if the usual one has no registers for slopes
    softcap: Sweep | None = None  # or for a cap's derivative
    fused_alibi: Sweep | None = None  # the fused sweep, if slopes take the registers that would hold V


PAIR = Sweep("kv", 2, 64, paired=True, pingpong=False, greedy=True)

# A fused sweep is faster within 196 KiB of shared memory, which leaves twice as much L1 to its reductions.
# fmt: off
TABLE = (
    Row(
        64, 64,
        forward=Tiling(
            3, 128, 64, stages=4, q_stages=2, stage_output=True, pingpong=False, paced=True, tensor_sums=True,
        ),
        sliding=Tiling(3, 96, 32, stages=4, q_in_registers=True, stage_output=True),
        split=(
            Sweep("q", 3, 80, 48, stages=4, owned_stages=2, stage_output=True, pingpong=False),
            Sweep(
                "kv", 2, 128, 80, stages=3, owned_stages=2, stage_output=True, pingpong=False, greedy=True,
                tensor_deltas=True,
            ),
        ),
        alibi=Sweep("kv", 2, 128, 80, stages=3, owned_stages=2, stage_output=True, pingpong=False),
        fused=Sweep("qkv", 2, 96, 32, owned_stages=2, held=(64, 64), greedy=True, tensor_deltas=True),
        fused_from=600,
    ),
    Row(
        96, 96,
        forward=Tiling(
            3, 64, 0, stages=4, q_in_registers=True, stage_output=True, pingpong=False, paced=True,
        ),
        split=(
            Sweep("q", 3, 64, stage_output=True),
            Sweep("kv", 2, 96, 48, stage_output=True),
        ),
        fused=Sweep("qkv", 2, 64, held=(96, 96), greedy=True, preload=True, tensor_deltas=True),
        fused_alibi=Sweep("qkv", 2, 64, held=(96, 0), greedy=True, preload=True, tensor_deltas=True),
        fused_from=700,
    ),
    Row(
        128, 128,
        forward=Tiling(3, 64, 0, stages=4, stage_output=True, paced=True),
        cached=Tiling(3, 80, 48),
        split=(
            Sweep("q", 2, 128, 64, stage_output=True),
            Sweep(
                "kv", 2, 64, 32, held=(32, 0), stage_output=True, pingpong=False, greedy=True, preload=True,
                tensor_deltas=True,
            ),
        ),
        fused=Sweep("qkv", 2, 64, held=(32, 32), greedy=True, preload=True, tensor_deltas=True),
        fused_alibi=Sweep("qkv", 2, 64, held=(32, 0), greedy=True, preload=True, tensor_deltas=True),
        fused_from=900,
    ),
    Row(
        192, 128,
        forward=Tiling(2, 128, 64, paced=True),
        split=(
            Sweep("q", 2, 80, 48),
            Sweep("kv", 2, 48, stages=4, greedy=True, preload=True, tensor_deltas=True),
        ),
        softcap=Sweep("kv", 2, 32, stages=4, greedy=True, preload=True, tensor_deltas=True),
    ),
    Row(
        256, 256,
        forward=Tiling(2, 64, 0, stage_output=True, streaming=True, ascending=True),
        cached=Tiling(2, 80, 48),
        split=(
            Sweep("q", 2, 48),
            replace(PAIR, held=(64, 64), preload=True, tensor_deltas=True),
        ),
    ),
)
# Dropout and attn_mask need more registers. The other options of the score do not. The split sweeps do
# their arithmetic twice, so fusing pays sooner.
CROWDED = (
    Row(
        64, 64,
        forward=Tiling(
            3, 64, 0, stages=4, q_stages=2, q_in_registers=True, stage_output=True, pingpong=False,
        ),
        split=(
            Sweep("q", 3, 64, stages=4, stage_output=True, pingpong=False),
            Sweep("kv", 2, 96, 48, stages=3, owned_stages=2, stage_output=True, pingpong=False),
        ),
        fused=Sweep(
            "qkv", 2, 64, stages=4, owned_stages=2, held=(64, 64), stage_output=True, greedy=True,
            preload=True,
        ),
        fused_from=450,
    ),
    Row(
        128, 128,
        forward=Tiling(2, 96, 48, stages=3, stage_output=True),
        split=(
            Sweep("q", 2, 80, 48, stage_output=True),
            Sweep("kv", 2, 48, stages=3, stage_output=True, pingpong=False),
        ),
        fused=Sweep("qkv", 2, 48, stages=3, greedy=True, preload=True),
        fused_from=500,
    ),
    Row(256, 256, forward=Tiling(2, 64, 0), split=(Sweep("q", 2, 32), PAIR)),
)
# Under a boolean or block mask, steps are whole cells, or halves of one.
SPARSE = (
    Row(
        64, 64,
        forward=Tiling(2, 128, 0, stages=4, q_stages=2, stage_output=True),
        split=(
            Sweep("q", 3, 64, stages=4, stage_output=True, pingpong=False),
            Sweep("kv", 2, 64, stages=4, owned_stages=2, stage_output=True, pingpong=False),
        ),
    ),
    Row(
        128, 128,
        forward=Tiling(2, 128, 0, q_stages=2, stage_output=True, pingpong=False),
        split=(
            Sweep("q", 2, 64, stages=4, stage_output=True),
            Sweep("kv", 2, 64, stages=3, stage_output=True, pingpong=False, preload=True),
        ),
    ),
    CROWDED[-1],
)
# A block mask alone tests no element, which leaves registers for wider steps and the fused sweep.
BLOCKS = (
    SPARSE[0],
    SPARSE[1]._replace(
        forward=Tiling(2, 128, 0, q_stages=2, stage_output=True, paced=True),
        split=(Sweep("q", 2, 128, stage_output=True), SPARSE[1].split[1]),
        fused=Sweep("qkv", 2, 64, greedy=True, preload=True),
    ),
    SPARSE[2],
)
EIGHT_BIT = {  # the forward pass, for head dims up to these
    (64, 64): Tiling(
        3, stages=4, q_stages=2, q_in_registers=True, stage_output=True, pingpong=False, overlap=False,
    ),
    (128, 128): Tiling(3, stages=4, stage_output=True, overlap=False),
    (256, 256): Tiling(2, q_stages=2, overlap=False),
}
E4M3_CACHE = {
    (64, 64): Tiling(2, 128, 64, e4m3_stages=4),
    (128, 128): Tiling(2, 128, 64),
    (256, 256): Tiling(1, 64, 0),
}
# With one consumer, a launch is shorter. Its blocks are about 32 KiB of the cache.
ALONE = Tiling(1, 64, 0, prefetch=True)
DECODE = {
    (64, 64): replace(ALONE, block_keys=128, stages=3),
    (128, 128): replace(ALONE, stages=3, q_in_registers=True),
    (256, 256): replace(ALONE, stages=3),
}
E4M3_DECODE = {
    (64, 64): replace(ALONE, block_keys=128, q_in_registers=True, paced=True, e4m3_stages=4),
    (128, 128): replace(ALONE, block_keys=128, q_in_registers=True, paced=True),
    (256, 256): ALONE,
}
# Larger head dims gain nothing by a thin tile, and lack the registers.
THIN = replace(ALONE, stages=3, q_in_registers=True, thin=True)
THIN_DECODE = DECODE | {(64, 64): replace(THIN, block_keys=128), (128, 128): THIN}
E4M3_THIN_DECODE = {
    (96, 96): replace(THIN, block_keys=128),
    (128, 128): replace(THIN, block_keys=128, stages=2),
    (256, 256): ALONE,
}
LATENT = Tiling(2, 64, 0, pingpong=False, overlap=False, prefetch=True)
# fmt: on


def forward_tiling(variant: Variant, sliding: bool) -> Tiling:
    """No length has a say, so that a new shape never compiles."""
    if variant.format:
        return _look_up(EIGHT_BIT, variant)
    row = _row(variant)
    chosen = row.sliding if sliding and row.sliding else row.forward
    # The sums pay only where they ride on the PV product, which takes a V of exactly one panel.
    return chosen if variant.dim_v == PANEL else replace(chosen, tensor_sums=False)


@cache
def serving_tilings(variant: Variant) -> dict[float, Tiling]:
    """By the rows that a request may have, fewest first."""
    if variant.cache == "latent":
        return {math.inf: LATENT}
    thin, decode = (E4M3_THIN_DECODE, E4M3_DECODE) if variant.cache == "e4m3" else (THIN_DECODE, DECODE)
    return {
        WARP_ROWS: _look_up(thin, variant),
        ROWS: _look_up(decode, variant),
        math.inf: _for_any_mix(variant),
    }


def serving_tiling(variant: Variant, rows: float = math.inf) -> Tiling:
    return next(x for most, x in serving_tilings(variant).items() if rows <= most)


def _for_any_mix(variant: Variant) -> Tiling:
    """The forward pass's, with all spare memory given to its rings."""
    if variant.cache == "e4m3":
        return _look_up(E4M3_CACHE, variant)
    in_panels = replace(variant, dim=ceil_div(variant.dim, PANEL) * PANEL)  # as shared memory holds it
    row = _row(in_panels)
    base = replace(row.cached or row.forward, q_stages=1, stage_output=False, tensor_sums=False)
    deeper = (replace(base, stages=stages) for stages in range(8, 1, -1))
    return next(x for x in deeper if x.shared_bytes(variant) <= SHARED_BYTES)


def backward_choices(variant: Variant, deterministic: bool) -> list[tuple[Sweep, ...]]:
    """Every sequence of sweeps that some shape would get."""
    row, features = _backward_row(variant), variant.features
    queries, keys = row.split
    if features.alibi and row.alibi:
        keys = row.alibi
    if features.softcap and row.softcap:
        keys = row.softcap
    if deterministic or features.bias or not row.fused:  # a bias has its residues from the sweep for dQ
        return [(queries, keys)]
    fused = row.fused_alibi if features.alibi and row.fused_alibi else row.fused
    return [(queries, keys), (fused,)]


def backward_sweeps(variant: Variant, problem: Problem, sms: int) -> tuple[Sweep, ...]:
    least = _backward_row(variant).fused_from
    if count_key_tiles(problem, FUSED_ROWS) <= sms:
        least = least * ONE_WAVE_CAUSAL_FACTOR if is_triangular(problem) else min(least, ONE_WAVE_KEYS)
    seen = mean_keys_seen(problem) * (DENSITY if problem.block_size else 1)
    return backward_choices(variant, problem.deterministic)[-1 if seen >= least else 0]


def _backward_row(variant: Variant) -> Row:
    """Softcap's derivative takes registers that only the sweeps of the largest head dims have to spare."""
    return _row(variant, crowded=variant.features.softcap and variant.dim <= 2 * PANEL)


def _look_up(table: dict[tuple[int, int], Tiling], variant: Variant) -> Tiling:
    return next(x for (dim, dim_v), x in table.items() if variant.dim <= dim and variant.dim_v <= dim_v)


def _row(variant: Variant, crowded: bool = False) -> Row:
    features = variant.features
    table = CROWDED if crowded or features.dropout or features.mask else TABLE
    if features.sparse:
        table = BLOCKS if table is TABLE else SPARSE
    return next(row for row in table if variant.dim <= row.dim and variant.dim_v <= row.dim_v)
