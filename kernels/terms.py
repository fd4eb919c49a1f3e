"""The arguments of masks, biases and dropout, and where in the score matrix a warpgroup's block lies."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64

from flash3.kernels.hopper.fragment import own_column


class Strides(NamedTuple):
    """In bytes, of a (batch, head, query, key) tensor. An axis that is broadcast has 0."""

    batch: Int64
    head: Int64
    query: Int64
    key: Int64

    def offset(self, batch: Int32, head: Int32, query: Int32 | int = 0, key: Int32 | int = 0) -> Int64:
        return sum(
            (stride * Int64(i) for stride, i in zip(self, (batch, head, query, key), strict=True)), Int64(0)
        )


class Settings(NamedTuple):
    """All that is the same for calls of one shape."""

    cap: Float32
    chunk: Int32
    threshold: Int32  # of dropout, as unsigned
    keep_scale: Float32
    slopes: Strides
    sink_bytes: Int32
    mask: Strides
    mask_keys: Int32  # keys that the mask has an entry for
    mask_runs: Int32  # whether its keys come in aligned runs
    tree: Int32  # whether the mask covers only the keys at the queries' own positions
    summary: Strides  # of the boolean mask, by cell
    blocks: Strides
    block_shift: Int32  # log2 of the cells along a block's side
    dbias: Strides


class Addresses(NamedTuple):
    slopes: Int64
    sinks: Int64
    mask: Int64
    summary: Int64
    blocks: Int64
    seed: Int64
    dbias: Int64
    dbias_unit: Int64  # a float32: what 1 is in fixed point


class Terms(NamedTuple):
    settings: Settings
    at: Addresses


@dataclass(frozen=True)
class Site:
    """This thread's two rows of a sequence's score matrix, or of its transpose."""

    sequence: Int32
    heads: list[Int32]  # of the queries
    rows: list[Int32]  # positions; an unused row stands in for the last used one
    live: list[Boolean]  # whether each row is in use
    slopes: list[Float32]
    lag: Int32  # keys less queries
    columns: Int32  # in use
    first_key: Int32  # where the mask has key 0
    transposed: Constexpr[bool]

    def column(self, block: Int32) -> Int32:
        """The first of this thread's columns, in a block from there."""
        return block + own_column()

    def locate(self, strides: Strides, half: int, block: Int32) -> tuple[Int64, Int64]:
        """The offset of a row's first element, and the stride from column to column."""
        own, walked = self.rows[half], self.column(block)
        query, key = (walked, own) if self.transposed else (own, walked)
        offset = strides.offset(self.sequence, self.heads[half], query, key + self.first_key)
        return offset, strides.query if self.transposed else strides.key


def own_columns(width: int) -> list[int]:
    """A thread's columns of a block, from its first."""
    return [first + i for first in range(0, width, 8) for i in (0, 1)]


def nearest_used(index: Int32, used: Int32) -> Int32:
    return cutlass.max(cutlass.min(index, used - 1), 0)
