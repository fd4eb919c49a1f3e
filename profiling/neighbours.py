"""The forward tilings near a given one, nearest first."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

from flash3.kernels.config import STEP, Tiling, Variant

# The switches that serve the ablation are left alone, and so is lazy_rescale, which always wins.
SWITCHES = (
    "pingpong", "stage_output", "q_in_registers", "paced", "tensor_sums", "streaming", "overlap", "ascending",
)  # fmt: skip


def neighbourhood(start: Tiling, variant: Variant) -> Iterator[Tiling]:
    """The start, all that is one move away, then two, and so on. Each passes Tiling.check and comes once."""
    seen, level = {start}, [start]
    yield start
    while level:
        # In turns, so that a search that stops early has not spent itself around one tiling.
        turns = chain.from_iterable(zip_longest(*map(_moves, level)))
        level = []
        for moved in filter(None, turns):
            if (tiling := _fitted(moved, variant)) and tiling not in seen:
                seen.add(tiling)
                level.append(tiling)
                yield tiling


def _moves(tiling: Tiling) -> Iterator[Tiling]:
    """Those that tend to matter most come first."""
    keys = tiling.block_keys
    for change in (STEP, -STEP):
        yield replace(tiling, block_keys=keys + change)
    for change in (-1, 1):  # fewer warpgroups have more registers each, and so room for wider steps
        for block in (keys - 3 * STEP * change, keys):
            yield replace(tiling, warpgroups=tiling.warpgroups + change, block_keys=block)
    for name in SWITCHES:
        yield replace(tiling, **{name: not getattr(tiling, name)})
    for change in (1, -1):
        yield replace(tiling, stages=tiling.stages + change)
        yield replace(tiling, q_stages=tiling.q_stages + change)
        yield replace(tiling, block_keys=keys + 2 * STEP * change)
    yield replace(tiling, polynomial_exps=tiling.polynomial_exps + 1)
    for narrow in (0, 2 * STEP, 4 * STEP):
        yield replace(tiling, narrow_keys=narrow)


def _fitted(tiling: Tiling, variant: Variant) -> Tiling | None:
    """With rings as much shallower as shared memory demands, or None if it still fails the check."""
    narrow = tiling.narrow_keys if tiling.narrow_keys < tiling.block_keys else 0  # the same kernel
    for stages in range(tiling.stages, 1, -1):
        fitted = replace(tiling, stages=stages, narrow_keys=narrow)
        try:
            fitted.check(variant)
        except ValueError:
            continue
        return fitted
    return None
