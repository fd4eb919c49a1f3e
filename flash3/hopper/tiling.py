"""The table of measured tilings, and the choice among its rows."""

from dataclasses import replace
from typing import NamedTuple

from flash3.hopper.plan import mean_keys_seen
from flash3.kernels.config import SHARED_BYTES, Sweep, Tiling, Variant
from flash3.problem import Problem

FUSED_FROM = 2048  # keys that a query must see for the fused sweep to pay for its passes over memory


class Row(NamedTuple):
    """The tilings for head dims up to `dim` and `dim_v`."""

    dim: int
    dim_v: int
    forward: Tiling
    split: tuple[Sweep, ...]  # deterministic, and with no workspace
    fused: Sweep | None = None  # five GEMMs in place of seven, but two more passes over memory
    sliding: Tiling | None = None  # the forward pass under a sliding window, where it differs


# fmt: off
TABLE = (
    Row(
        64, 64,
        forward=Tiling(3, 128, 64, stages=4, q_stages=2, stage_output=True, pingpong=False, paced=True),
        sliding=Tiling(3, 96, 32, stages=4, q_in_registers=True, stage_output=True, pingpong=False),
        split=(
            Sweep("q", 3, 64, stages=6, owned_in_registers=True, stage_output=True, pingpong=False),
            Sweep("kv", 2, 128, 64, stages=3, owned_stages=2, stage_output=True, pingpong=False),
        ),
        fused=Sweep("qkv", 2, 96, stages=4, owned_in_registers=True, greedy=True),
    ),
    Row(
        96, 96,
        forward=Tiling(3, 96, 32, stages=3),
        split=(
            Sweep("q", 3, 64, stage_output=True),
            Sweep("kv", 2, 96, 48, stage_output=True),
        ),
        fused=Sweep("qkv", 2, 80, greedy=True, preload=True),
    ),
    Row(
        128, 128,
        forward=Tiling(3, 80, 48, stages=3, stage_output=True),
        split=(
            Sweep("q", 2, 128, 64, stage_output=True),
            Sweep("kv", 2, 64, 32, stages=3, stage_output=True, pingpong=False, preload=True),
        ),
        fused=Sweep("qkv", 2, 64, stages=3, greedy=True, preload=True),
    ),
    Row(
        192, 128,
        forward=Tiling(2, 128, 64),
        split=(Sweep("q", 2, 80, 48), Sweep("kv", 2, 48, stages=4, greedy=True)),
    ),
    Row(
        256, 256,
        forward=Tiling(2, 80, 48),
        split=(
            Sweep("q", 2, 48),
            Sweep("k", 2, 48, pingpong=False, preload=True),
            Sweep("v", 2, 80, 48, preload=True),
        ),
    ),
)
# Dropout and attn_mask need more registers. The other options of the score do not.
CROWDED = (
    Row(
        64, 64,
        forward=Tiling(3, 64, 0, stages=4, q_stages=2, stage_output=True, pingpong=False),
        split=(
            Sweep("q", 3, 64, stages=4, stage_output=True, pingpong=False),
            Sweep("kv", 2, 96, 48, stages=3, owned_stages=2, stage_output=True, pingpong=False),
        ),
    ),
    Row(
        128, 128,
        forward=Tiling(2, 96, 48, stages=3, stage_output=True),
        split=(
            Sweep("q", 2, 96, 48, stage_output=True),
            Sweep("kv", 2, 48, stages=3, stage_output=True, pingpong=False),
        ),
    ),
    Row(256, 256, forward=Tiling(2, 64, 0), split=(Sweep("q", 2, 32), Sweep("k", 2, 32), Sweep("v", 2, 64))),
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
        forward=Tiling(2, 128, 0, q_stages=2, stage_output=True),
        split=(
            Sweep("q", 2, 64, stages=4, stage_output=True),
            Sweep("kv", 2, 64, stages=3, stage_output=True, pingpong=False, preload=True),
        ),
    ),
    CROWDED[-1],
)
# A block mask alone tests no element, which leaves registers for wider steps.
BLOCKS = (
    SPARSE[0],
    SPARSE[1]._replace(split=(Sweep("q", 2, 128, stage_output=True), SPARSE[1].split[1])),
    SPARSE[2],
)
EIGHT_BIT = {  # the forward pass, for head dims up to these
    (64, 64): Tiling(3, stages=4, q_stages=2, stage_output=True, pingpong=False, overlap=False, carry=False),
    (128, 128): Tiling(3, stages=4, stage_output=True, overlap=False, carry=False),
    (256, 256): Tiling(2, q_stages=2, overlap=False, carry=False),
}
E4M3_CACHE = {
    (64, 64): Tiling(2, 128, 64, carry=False, e4m3_stages=4),
    (128, 128): Tiling(2, 96, 32, carry=False, e4m3_stages=4),
    (256, 256): Tiling(1, 64, 0, carry=False),
}
LATENT = Tiling(2, 64, 0, pingpong=False, overlap=False, carry=False)
# fmt: on


def forward_tiling(variant: Variant, sliding: bool) -> Tiling:
    """No length has a say, so that a new shape never compiles."""
    if variant.format:
        return _look_up(EIGHT_BIT, variant)
    row = _row(variant)
    return row.sliding if sliding and row.sliding else row.forward


def serving_tiling(variant: Variant) -> Tiling:
    """One for prefill and decode alike: the forward pass's, with all spare memory given to its rings."""
    if variant.cache != "plain":
        return LATENT if variant.cache == "latent" else _look_up(E4M3_CACHE, variant)
    base = replace(_row(variant).forward, q_stages=1, stage_output=False, carry=False)
    deeper = (replace(base, stages=stages) for stages in range(8, 1, -1))
    return next(x for x in deeper if x.shared_bytes(variant) <= SHARED_BYTES)


def backward_choices(variant: Variant, deterministic: bool) -> list[tuple[Sweep, ...]]:
    """Every sequence of sweeps that some shape would get."""
    row = _row(variant)
    return [row.split] if deterministic or row.fused is None else [row.split, (row.fused,)]


def backward_sweeps(variant: Variant, problem: Problem) -> tuple[Sweep, ...]:
    choices = backward_choices(variant, problem.deterministic)
    return choices[-1] if mean_keys_seen(problem) >= FUSED_FROM else choices[0]


def _look_up(table: dict[tuple[int, int], Tiling], variant: Variant) -> Tiling:
    return next(x for (dim, dim_v), x in table.items() if variant.dim <= dim and variant.dim_v <= dim_v)


def _row(variant: Variant) -> Row:
    features = variant.features
    table = CROWDED if features.dropout or features.mask else TABLE
    if features.sparse:
        table = BLOCKS if table is TABLE else SPARSE
    return next(row for row in table if variant.dim <= row.dim and variant.dim_v <= row.dim_v)
