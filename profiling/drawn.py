"""The group `drawn`: realistic shapes at random. A seed and an index, which its name holds, decide a case."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch

from flash3.profiling.architectures import BIDIRECTIONAL, CROSS, LANGUAGE, Layer, Span
from flash3.profiling.serving.workloads import CacheCase
from flash3.profiling.workloads import Case, Direction

DRAWN = "drawn"
SEED, COUNT = 0, 40  # unless others are given

FLOORS_US = (5, 1500)  # a case whose floor is outside is drawn again
BATCHES, DECODE_BATCHES = (2, 64), (2, 256)
ROUND_LENGTH = 128

# Chances, before the floor sorts cases out. It takes the most from those of batch 1.
BATCH_ONE = 1 / 2
ROUNDED = 1 / 4
FP16 = 1 / 3
HEADS_FIRST = 1 / 2


class Ticket(NamedTuple):
    """All that decides a case."""

    seed: int
    place: int

    @property
    def name(self) -> str:
        return f"{DRAWN}-{self.seed}-{self.place}"


def ticket_of(name: str) -> Ticket | None:
    found = re.fullmatch(rf"{DRAWN}-(\d+)-(\d+)", name)
    return Ticket(*map(int, found.groups())) if found else None


def draw(seed: int = SEED, count: int = COUNT) -> list[Case | CacheCase]:
    return [drawn_case(Ticket(seed, place)) for place in range(count)]


def drawn_case(ticket: Ticket) -> Case | CacheCase:
    """Forward, backward and decode take turns."""
    rng, (least, most) = Random(ticket.name), FLOORS_US
    propose = _PASSES[ticket.place % len(_PASSES)]
    while True:
        case, floor_us = propose(rng)
        if least <= floor_us <= most:
            return replace(case, name=ticket.name)


def _dense(direction: Direction, rng: Random) -> tuple[Case, float]:
    family = rng.choice((LANGUAGE, LANGUAGE, BIDIRECTIONAL, CROSS))
    layer = rng.choice(family)
    keys = _log_uniform(rng, layer.cross_keys) if layer.cross_keys else None
    case = Case(**_common(rng, layer, BATCHES), causal=family is LANGUAGE, cross_keys=keys, only=direction)
    return case, case.floor_us(direction)


def _decode(rng: Random) -> tuple[CacheCase, float]:
    """Equal lengths and no pages, as otherwise most peers could not enter."""
    case = CacheCase(**_common(rng, rng.choice(LANGUAGE), DECODE_BATCHES))
    return case, case.floor_us()


_PASSES: list[Callable[[Random], tuple[Case | CacheCase, float]]] = [
    *(partial(_dense, direction) for direction in Direction),
    _decode,
]


def _common(rng: Random, layer: Layer, batches: Span) -> dict[str, Any]:
    """The fields that every kind of case has, for one GPU's share of the layer."""
    gpus = 2 ** rng.randrange(layer.gpus.bit_length())
    batch = 1 if rng.random() < BATCH_ONE else _log_uniform(rng, batches)
    return {
        "name": layer.model,
        "group": DRAWN,
        "lengths": (_length(rng, layer.lengths),) * batch,
        "heads": layer.heads // gpus,
        "heads_kv": max(layer.heads_kv // gpus, 1),  # too few to go round are replicated
        "dim": layer.dim,
        "dim_v": layer.dim,
        "dtype": torch.float16 if rng.random() < FP16 else torch.bfloat16,
        "heads_first": rng.random() < HEADS_FIRST,
    }


def _length(rng: Random, span: Span) -> int:
    length = _log_uniform(rng, span)
    padded = min(length + -length % ROUND_LENGTH, span[1])
    return padded if rng.random() < ROUNDED else length


def _log_uniform(rng: Random, span: Span) -> int:
    return round(math.exp(rng.uniform(*map(math.log, span))))
