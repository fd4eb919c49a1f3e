"""How many warpgroups of a CTA get rows. Where tiles are few, narrower ones fill the card better.

A share is the 64 rows of one warpgroup. Times are in steps of one share over one key.
"""

import math
from typing import NamedTuple

LATENCY = 1.4  # a step takes as long as this many shares more, as fewer warpgroups hide less of it
START_KEYS = 150  # and starting and ending a tile, as long as walking this many keys
GAIN = 0.97  # of the time, which narrower tiles must beat


class Load(NamedTuple):
    units: int  # of the whole batch
    shares: int  # of each
    shortest: int  # keys that a tile walks
    longest: int


def best_width(load: Load, warpgroups: int, sms: int) -> int:
    widths = range(warpgroups, 0, -1)
    return min(widths, key=lambda width: _time(load, width, sms) * (GAIN if width == warpgroups else 1))


def even_width(shares: int, warpgroups: int) -> int:
    """The least that takes no more tiles."""
    return math.ceil(shares / math.ceil(shares / warpgroups))


def _time(load: Load, width: int, sms: int) -> float:
    width = min(width, load.shares)
    (whole, rest), step = divmod(load.shares, width), width + LATENCY
    shortest, longest = load.shortest + START_KEYS, load.longest + START_KEYS
    waves = math.ceil(load.units * whole / sms)
    balanced = load.units * (whole * step + (rest and rest + LATENCY)) * (shortest + longest) / 2 / sms
    uneven = step * shortest / 2 if rest and load.units * (whole + 1) > sms else 0
    return max(step * longest, step * shortest * waves, balanced + uneven)
