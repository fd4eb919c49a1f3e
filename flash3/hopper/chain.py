"""How the launches of a backward pass share the card. Pure arithmetic.

Each starts on whichever SMs the one before leaves free. So one that has a CTA for every SM overlaps the next
only in its tail, and one that has fewer runs beside it throughout.
"""

import math
from typing import NamedTuple

from flash3.hopper import plan
from flash3.hopper.plan import Cut, ceil_div
from flash3.kernels.config import (
    ALL_DEALT,
    FIRST_DEALT,
    FUSED_ROWS,
    OPENING_WARPS,
    PANEL,
    WARP_ROWS,
    Sweep,
    Variant,
)
from flash3.problem import Problem

CLOSING_WARPS = 24  # an SM
LARGE = 2**22  # elements of Q, from which a pass's tensors outgrow L2
SIDE_BY_SIDE_KEYS = 600  # the most keys a query sees where DRAM binds
TENSOR_KEYS = 150  # reading or writing a row takes as long as one product with this many keys
BOOKEND_KEYS = 125  # and on one SM, both bookends take as long as the fused sweep does for this many
EXPOSED_KEYS = 200  # or for this many, if they have the card to themselves and it waits
SWEEP_KEYS = 500  # and the sweep's own starts and ends, as long as for this many
BRISK_WARPS = 10  # of the first bookend on an SM. More take longer than the sweep does to start
MIN_SPARED = 3  # SMs. Bookends that need fewer are too brief to be worth any
CROWDED_COLUMNS = 128  # of a group's heads together, past which the dQ of a causal sweep's tail outgrows L2
CONVOY_COLUMNS = 16  # a convoy then has a tile for every so many columns of a head
BRIEF_WAVES = 2  # of pairs of tiles, up to which a fold balances better than any order
BRIEF_IDLE, LONG_IDLE = 1 / 10, 1 / 16  # the share of the SMs that a fold may leave idle
MAX_STRETCH = 1.15  # of the fused sweep, by the SMs that it leaves to the bookends


class Place(NamedTuple):
    """Field for field, the kernels' Place."""

    number: int
    joins: int
    warps: int = 0
    rounds: int = 0
    stayers: int = 0


class Chain(NamedTuple):
    launches: list[tuple[Cut, Place]]
    parts: int  # of each tile of keys


def chain(problem: Problem, variant: Variant, sweeps: tuple[Sweep, ...], sms: int) -> Chain:
    keys = plan.cut_keys(problem, sweeps[-1].row_groups, sms)
    if sweeps[0].shares_dq:
        return Chain(_around(problem, keys, sms), keys.packing[2])
    queries = plan.cut_queries(problem, sweeps[0].warpgroups, sms).dealt(FIRST_DEALT)
    if _dram_binds(problem, variant):  # the second also takes over the SMs that the first leaves
        share = _share_of_dq(problem)
        queries, keys = _narrowed(queries, share), _narrowed(keys, 1 - share)._replace(ctas=keys.ctas)
    else:  # the second starts on what the first has left in L2
        queries = queries.turned()
    joins = not variant.features.bias  # a delta does not tell that the row's residue is ready
    return Chain([(queries, Place(0, 0)), (keys, Place(1, int(joins)))], keys.packing[2])


def _dram_binds(problem: Problem, variant: Variant) -> bool:
    """Side by side, sweeps find in L2 what the other has just read. At one panel that gains nothing."""
    short = plan.mean_keys_seen(problem) <= SIDE_BY_SIDE_KEYS
    return short and _is_large(problem) and variant.dim > PANEL and not variant.features


def _share_of_dq(problem: Problem) -> float:
    """Of the pass's time, from each sweep's products and the tensors that it reads and writes, in Qs."""
    keys = problem.heads_kv * plan.mean_rows_k(problem) / (problem.heads * plan.mean_rows_q(problem))
    dq, dkv = (
        products * plan.mean_keys_seen(problem) + tensors * TENSOR_KEYS
        for products, tensors in ((3, 4 + 2 * keys), (4, 2 + 4 * keys))
    )
    return dq / (dq + dkv)


def _narrowed(cut: Cut, share: float) -> Cut:
    order = cut.order._replace(tail_tiles=math.ceil(share * cut.order.tail_tiles))
    return cut._replace(ctas=max(round(share * cut.ctas), 1), order=order)


def _around(problem: Problem, keys: Cut, sms: int) -> list[tuple[Cut, Place]]:
    """The fused sweep between its bookends."""
    keys, spared = _folded(problem, keys, sms) or (_convoyed(problem, keys, sms), _spared(problem, keys, sms))
    rows = WARP_ROWS * (1 + _is_large(problem))  # a small pass needs more tickets to fill the card
    opening, closing = (plan.cut_rows(problem, rows, x * sms) for x in (OPENING_WARPS, CLOSING_WARPS))
    warps = _opening_warps(opening.ctas, -_tickets(problem, keys) % sms, sms)
    ctas = ceil_div(opening.ctas, warps)
    rounds = problem.heads // problem.heads_kv  # enough for the sweep's first wave, which walks whole groups
    fits = closing.ctas < CLOSING_WARPS * sms and not problem.packed_q  # there is a warp for each ticket
    return [
        (opening._replace(ctas=ctas), Place(0, 0, warps, rounds, min(spared or ctas, ctas))),
        (keys._replace(ctas=min(keys.ctas, sms - spared)).dealt(FIRST_DEALT), Place(1, 1)),
        (closing.dealt(ALL_DEALT) if fits else closing, Place(2, 1)),
    ]


def _folded(problem: Problem, keys: Cut, sms: int) -> tuple[Cut, int] | None:
    """The sweep and the SMs that it spares, if its pairs of tiles are alike and make nearly whole waves."""
    if not plan.is_half_square(problem):
        return None
    pairs = problem.batch * keys.order.units * ceil_div(problem.rows_k, 2 * FUSED_ROWS)
    brief = pairs <= BRIEF_WAVES * sms
    if not (brief or _is_crowded(problem)):
        return None
    wanted = 0 if brief else round(_bookend_sms(problem, sms))
    idle = sms - ceil_div(pairs, ceil_div(pairs, sms - wanted))
    if idle > max((BRIEF_IDLE if brief else LONG_IDLE) * sms, wanted):
        return None
    order = keys.order._replace(convoy=1, tail_tiles=1, folded=1)
    return keys._replace(order=order, ctas=sms - idle), 0 if brief or idle < MIN_SPARED else idle


def _convoyed(problem: Problem, keys: Cut, sms: int) -> Cut:
    """A crowded sweep gets a short tail of few heads, unless it is all tail, when balance counts for more."""
    if not _is_crowded(problem) or _tickets(problem, keys) <= keys.order.tail_tiles:
        return keys
    convoy = max(keys.order.convoy, problem.dim // CONVOY_COLUMNS)
    return keys._replace(order=keys.order._replace(convoy=convoy, tail_tiles=sms))


def _is_crowded(problem: Problem) -> bool:
    return plan.is_triangular(problem) and problem.heads // problem.heads_kv * problem.dim > CROWDED_COLUMNS


def _bookend_sms(problem: Problem, sms: int) -> float:
    """On which they would take as long as the sweep does on the rest."""
    return sms * BOOKEND_KEYS / (plan.mean_keys_seen(problem) + SWEEP_KEYS + BOOKEND_KEYS)


def _opening_warps(items: int, idle: int, sms: int) -> int:
    """Of each CTA. A sweep's CTA must wait for an SM that holds one, so they keep to as many as its last
    wave leaves idle if they can do so briskly, and otherwise spread out to end soon."""
    return ceil_div(items, idle if items <= idle * BRISK_WARPS else sms)


def _spared(problem: Problem, keys: Cut, sms: int) -> int:
    """SMs on which the bookends run beside the sweep."""
    seen, tickets = plan.mean_keys_seen(problem), _tickets(problem, keys)
    wanted = math.ceil(_bookend_sms(problem, sms))
    if not (_is_large(problem) and MIN_SPARED <= wanted <= sms // 4 and tickets >= 2 * sms):
        return 0
    if plan.is_triangular(problem):
        return wanted
    waves = ceil_div(tickets, sms - wanted)  # tiles are alike: it spares all that so many whole waves allow
    pays = waves / ceil_div(tickets, sms) <= min(MAX_STRETCH, 1 + EXPOSED_KEYS / seen)
    return sms - ceil_div(tickets, waves) if pays else 0


def _tickets(problem: Problem, keys: Cut) -> int:
    return plan.count_key_tiles(problem, FUSED_ROWS) * keys.packing[2]


def _is_large(problem: Problem) -> bool:
    return math.prod(problem.lse_shape) * problem.dim >= LARGE
