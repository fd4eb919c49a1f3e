"""How the launches of a backward pass share the card. Pure arithmetic.

Each starts on whichever SMs the one before leaves free. So one that has a CTA for every SM overlaps the next
only in its tail, and one that has fewer runs beside it throughout.
"""

import math
from typing import NamedTuple

from flash3.hopper import plan
from flash3.hopper.plan import Cut, ceil_div
from flash3.kernels.config import OPENING_WARPS, PANEL, WARP_ROWS, Sweep, Variant
from flash3.problem import Problem

CLOSING_WARPS = 24  # an SM
LARGE = 2**22  # elements of Q, from which a pass's tensors outgrow L2
SIDE_BY_SIDE_KEYS = {2: 600, 3: 320}  # by the number of sweeps: the most keys a query sees where DRAM binds
TENSOR_KEYS = 150  # reading or writing a row takes as long as one product with this many keys
BOOKEND_KEYS = 80  # and both bookends take as long as the fused sweep does for this many
DV_COST = 0.85  # of a sweep for dV alone, for its work, as it has the widest steps
MAX_STRETCH = 1.1  # of the fused sweep, by the SMs that it leaves to the bookends


class Place(NamedTuple):
    """Field for field, the kernels' Place."""

    number: int
    joins: int
    rounds: int = 0
    stayers: int = 0


class Chain(NamedTuple):
    launches: list[tuple[Cut, Place]]
    parts: int  # of each tile of keys


def chain(problem: Problem, variant: Variant, sweeps: tuple[Sweep, ...], sms: int) -> Chain:
    keys = plan.cut_keys(problem, sweeps[-1].warpgroups, sms)
    if sweeps[0].shares_dq:
        return Chain(_around(problem, keys, sms), keys.packing[2])
    cuts = [plan.cut_queries(problem, sweeps[0].warpgroups, sms), *[keys] * (len(sweeps) - 1)]
    if _dram_binds(problem, variant, sweeps):
        *firsts, last = (_narrowed(*each) for each in zip(cuts, _shares(problem, sweeps), strict=True))
        cuts = [*firsts, last._replace(ctas=keys.ctas)]  # which takes over the SMs that the others leave
    else:  # each starts on what the one before has left in L2
        cuts = [cut.turned(i % 2 == 0) for i, cut in enumerate(cuts)]
    joins = not variant.features.bias  # a delta does not tell that the row's residue is ready
    return Chain([(cut, Place(i, int(joins and i > 0))) for i, cut in enumerate(cuts)], keys.packing[2])


def _dram_binds(problem: Problem, variant: Variant, sweeps: tuple[Sweep, ...]) -> bool:
    """Side by side, sweeps find in L2 what another has just read. At one panel that gains nothing."""
    short = plan.mean_keys_seen(problem) <= SIDE_BY_SIDE_KEYS[len(sweeps)]
    return short and _is_large(problem) and variant.dim > PANEL and not variant.features


def _shares(problem: Problem, sweeps: tuple[Sweep, ...]) -> list[float]:
    """Of the pass's time, from each sweep's products and the tensors that it reads and writes."""
    keys = problem.heads_kv * plan.mean_rows_k(problem) / (problem.heads * plan.mean_rows_q(problem))
    costs = []
    for sweep in sweeps:
        products = 1 + 2 * sweep.needs_ds + sweep.needs_p
        tensors = 2 + products * keys if sweep.owns_keys else 4 + 2 * keys  # in units of Q
        work = products * plan.mean_keys_seen(problem) + tensors * TENSOR_KEYS
        costs.append(work * (1 if sweep.needs_ds else DV_COST))
    return [cost / sum(costs) for cost in costs]


def _narrowed(cut: Cut, share: float) -> Cut:
    order = cut.order._replace(tail_tiles=math.ceil(share * cut.order.tail_tiles))
    return cut._replace(ctas=max(round(share * cut.ctas), 1), order=order)


def _around(problem: Problem, keys: Cut, sms: int) -> list[tuple[Cut, Place]]:
    """The fused sweep between its bookends."""
    spared = _spared(problem, keys, sms)
    rows = WARP_ROWS * (1 + _is_large(problem))  # a small pass needs more tickets to fill the card
    opening, closing = (plan.cut_rows(problem, rows, x * sms) for x in (OPENING_WARPS, CLOSING_WARPS))
    ctas = ceil_div(opening.ctas, OPENING_WARPS)
    rounds = problem.heads // problem.heads_kv  # enough for the sweep's first wave, which walks whole groups
    return [
        (opening._replace(ctas=ctas), Place(0, 0, rounds, min(spared or ctas, ctas))),
        (keys._replace(ctas=min(keys.ctas, sms - spared)), Place(1, 1)),
        (closing, Place(2, 1)),
    ]


def _spared(problem: Problem, keys: Cut, sms: int) -> int:
    """SMs on which the bookends run beside the sweep: all that it can do without in so many whole waves."""
    wanted = sms * BOOKEND_KEYS // (plan.mean_keys_seen(problem) + BOOKEND_KEYS)
    tiles = keys.order.units * plan.count_tiles(
        problem.batch, problem.rows_k, problem.packed_k, keys.order.tile_rows
    )
    waves = ceil_div(tiles, sms - wanted)
    pays = _is_large(problem) and wanted > sms // 32 and waves <= MAX_STRETCH * ceil_div(tiles, sms)
    return sms - ceil_div(tiles, waves) if pays else 0


def _is_large(problem: Problem) -> bool:
    return math.prod(problem.lse_shape) * problem.dim >= LARGE
