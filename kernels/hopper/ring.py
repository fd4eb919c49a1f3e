"""Shared-memory buffers together with the barriers that guard them."""

from dataclasses import dataclass, fields, replace
from typing import Any

import cutlass
from cutlass import AddressSpace, Boolean, Constexpr, Int32, Int64, cute

from flash3.kernels.config import BARRIER_BYTES, tile_bytes
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import (
    ELECT,
    jit,
    load_shared,
    ptx,
    registers,
    select,
    store_shared,
    warp,
)
from flash3.kernels.hopper.tile import Tile

# Named barriers: 0 is the CTA's, and Turns has the next three.
PAIR_BARRIER = 4  # of two producer warps
OWN_BARRIERS = 5  # one for each consumer


@dataclass(frozen=True)
class Ring:
    """The barriers of a circular buffer: each stage has one that says "full" and one that says "empty".

    A writer acquires a stage, fills it and advances. Each reading warp waits for it and releases it.
    """

    barriers: Int32
    cursor: cute.Tensor  # this thread's position, counted over two laps: the lap is the barriers' phase
    stages: Constexpr[int]
    lanes: Constexpr[int]  # arrivals that a writer counts for: 32 if its lanes may publish their own copies

    @staticmethod
    def create(
        arena: Arena, stages: int, readers: int, writers: int = 1, copies: int = 1, lanes: int = 1
    ) -> "Ring":
        """`readers` and `writers` count warps. The CTA must synchronise before it uses the ring."""
        ring = Ring(arena.take(BARRIER_BYTES * stages * copies), registers(1, Int32, 0), stages, lanes)
        ring._initialise(stages * copies, readers, writers * lanes)
        return ring

    def copy(self, index: Int32 | int) -> "Ring":
        barriers = self.barriers + index * BARRIER_BYTES * self.stages
        return replace(self, barriers=barriers, cursor=registers(1, Int32, 0))

    @property
    def stage(self) -> Int32:
        if self._wraps_alone:
            return self.cursor[0] & (self.stages - 1)
        return self.cursor[0] - self._lap * self.stages

    @property
    def full(self) -> Int32:
        return self.barriers + BARRIER_BYTES * self.stage

    def acquire(self) -> None:
        cute.arch.mbarrier_wait(_barrier(self.full + 8), self._lap ^ 1)

    def expect(self, size: Int32 | int) -> None:
        """The acquired stage will not be full until copies of this many bytes have landed."""
        ptx(f"{{ {ELECT} mbarrier.expect_tx.shared::cta.b64 [$0], $1; }}", self.full, size)

    def publish(self) -> None:
        _arrive(self.full, self.lanes)
        self.advance()

    def publish_copies(self) -> None:
        """Each lane arrives once its own cp.async copies have landed."""
        ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.full)
        self.advance()

    def wait(self) -> None:
        cute.arch.mbarrier_wait(_barrier(self.full), self._lap)

    def is_full(self) -> Boolean:
        """Whether `wait` would return at once."""
        code = "mbarrier.test_wait.parity.shared::cta.b64 $0, [$1], $2;"
        return ptx(code, self.full, self._lap, returns=[Boolean])[0]

    def wait_behind(self, distance: Int32) -> None:
        """For a writer: waits until what it published this many stages ago is full. At most one lap."""
        cursor = self.cursor[0] - distance
        earlier = replace(self, cursor=registers(1, Int32))
        earlier.cursor[0] = select(cursor < 0, cursor + 2 * self.stages, cursor)
        earlier.wait()

    def release(self) -> None:
        _arrive(self.full + 8)
        self.advance()

    def advance(self) -> None:
        following = self.cursor[0] + 1
        self.cursor[0] = (
            following if self._wraps_alone else select(following == 2 * self.stages, 0, following)
        )

    @property
    def _wraps_alone(self) -> bool:
        return self.stages.bit_count() == 1

    @property
    def _lap(self) -> Int32:
        if self._wraps_alone:
            return (self.cursor[0] >> (self.stages.bit_length() - 1)) & 1
        return Int32(self.cursor[0] >= self.stages)

    @jit
    def _initialise(self, count: Constexpr[int], readers: Constexpr[int], writers: Constexpr[int]) -> None:
        """A warp to a stage, as one warp's lanes would take turns."""
        index, warps = warp(), cute.arch.block_dim()[0] >> 5
        for stage in cutlass.range(index, count, warps, unroll=1):
            for_stage = self.barriers + BARRIER_BYTES * stage
            ptx(f"{{ {ELECT} mbarrier.init.shared::cta.b64 [$0], {writers}; }}", for_stage)
            ptx(f"{{ {ELECT} mbarrier.init.shared::cta.b64 [$0+8], {readers}; }}", for_stage)


def _barrier(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Int64, address, AddressSpace.smem, assumed_align=8)


def _arrive(address: Int32, count: int = 1) -> None:
    """One lane does so for the whole warp."""
    ptx(f"{{ {ELECT} mbarrier.arrive.shared::cta.b64 _, [$0], {count}; }}", address)


@dataclass(frozen=True)
class TileRing:
    """A Ring whose stages are tiles."""

    ring: Ring
    first: Tile

    def copy(self, index: Int32 | int) -> "TileRing":
        """One of several rings that lie side by side."""
        return TileRing(self.ring.copy(index), self.first.nth(index * self.ring.stages))

    def acquire(self) -> Tile:
        self.ring.acquire()
        return self.current

    def wait(self) -> Tile:
        self.ring.wait()
        return self.current

    def release(self) -> None:
        self.ring.release()

    @property
    def current(self) -> Tile:
        return self.first.nth(self.ring.stage)

    @property
    def size(self) -> int:
        """In bytes."""
        return self.ring.stages * tile_bytes(self.first.rows, self.first.columns)


@dataclass(frozen=True)
class Queue:
    """A Ring whose stages are records: dataclasses of Int32 that one warp sends to the others.

    It has a slot for each cursor value, two laps' worth, so that a reader can still look at the record
    that it has taken and released.
    """

    ring: Ring
    slots: Int32
    record: Constexpr[type]

    @staticmethod
    def create(arena: Arena, record: type, readers: int, stages: int = 4) -> "Queue":
        return Queue(Ring.create(arena, stages, readers), arena.take(2 * stages * 4 * _words(record)), record)

    def put(self, record: Any) -> None:
        """Every lane passes the same record."""
        self.ring.acquire()
        words = [getattr(record, field.name) for field in fields(record)]
        store_shared(self._slot(0), words + [Int32(0)] * (_words(self.record) - len(words)))
        self.ring.publish()

    def peek(self) -> Any:
        self.ring.wait()
        return self._read(self._slot(0))

    def take(self) -> Any:
        record = self.peek()
        self.ring.release()
        return record

    def recall(self) -> Any:
        """The record last taken. Reading it again spares the registers."""
        return self._read(self._slot(-1))

    def _slot(self, offset: int) -> Int32:
        index = (self.ring.cursor[0] + offset) & (2 * self.ring.stages - 1)
        return self.slots + index * 4 * _words(self.record)

    def _read(self, slot: Int32) -> Any:
        words = load_shared(slot, [Int32] * _words(self.record))
        return self.record(*words[: len(fields(self.record))])


@dataclass(frozen=True)
class Verdict:
    """A Queue's record of one yes or no."""

    holds: Int32


def _words(record: type) -> int:
    return -(-len(fields(record)) // 4) * 4


@dataclass(frozen=True)
class Turns:
    """Ping-pong: warpgroups issue their GEMMs in rotation, so that one's softmax meets another's GEMMs."""

    index: Int32
    count: Constexpr[int]

    FIRST_BARRIER = 1

    def start(self) -> None:
        self.give(self.index == self.count - 1)

    def take(self, when: Boolean) -> None:
        self._signal("sync", self.index, when)

    def give(self, when: Boolean) -> None:
        self._signal("arrive", select(self.index == self.count - 1, 0, self.index + 1), when)

    def _signal(self, verb: str, owner: Int32, when: Boolean) -> None:
        if self.count > 1:
            ptx(f"@$1 bar.{verb} $0, 256;", owner + self.FIRST_BARRIER, when)


def sync_warpgroup(index: Int32) -> None:
    cute.arch.barrier(barrier_id=index + OWN_BARRIERS, number_of_threads=128)


def any_of_warpgroup(index: Int32, condition: Boolean) -> Boolean:
    """Synchronises it too."""
    return ptx("bar.red.or.pred $0, $1, 128, $2;", index + OWN_BARRIERS, condition, returns=[Boolean])[0]
