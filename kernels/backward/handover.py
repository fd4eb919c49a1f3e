"""How the launches of a backward pass, which run side by side, hand their results to one another.

They form a chain of programmatic dependent launches, in which one starts only once every CTA of the one
before has. A CTA waits for nothing but what an earlier launch writes, so it cannot deadlock: not when other
work holds some SMs, and not when a profiler runs the launches one by one.

Each pass has a buffer of its own, as another thread's launches may come between its links. It holds each
query's delta, which is PENDING until written and so its own flag; a counter of tickets for each launch; and
one of finished tiles for each sequence and KV head.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from flash3.kernels.hopper.dsl import jit, ptx

PENDING = -1  # as a float, a NaN that no arithmetic gives
LINKS = 4  # room for so many counters of tickets
PAUSE = "nanosleep.u32 200;"


class Place(NamedTuple):
    """Of a launch in the chain."""

    number: Int32
    joins: Int32  # whether it starts beside the launch before it
    warps: Int32  # of the first bookend: those of a CTA that take tickets,
    rounds: Int32  # the tickets that each of them takes,
    stayers: Int32  # and the CTAs that then take the rest, while the others make room for the sweep


@jit
def start(place: Place) -> None:
    """A launch that waits does so before it lets the next one start, which then finds the inputs complete."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if place.joins == 0:
        cute.arch.griddepcontrol_wait()
    else:
        acquire()
    cute.arch.griddepcontrol_launch_dependents()


@jit
def finish() -> None:
    """What follows the chain waits for its last launch alone, so none may end before the one before it."""
    if cute.arch.block_idx()[0] == 0:
        cute.arch.griddepcontrol_wait()


def settled(address: Int64, value: Float32) -> Float32:
    """A delta that was read from this address, read again until it has been written."""
    return _poll(address, value, f"setp.eq.b32 waits, $0, {PENDING};")


def count_one(address: Int64) -> None:
    """After all that this thread has written or waited for."""
    ptx("@$1 red.release.gpu.global.add.s32 [$0], 1;", address, cute.arch.lane_idx() == 0)


def wait_for_count(address: Int64, count: Int32, wanted: Boolean) -> None:
    _poll(address, Int32(0), "setp.lt.and.s32 waits, $0, $2, $3;", count, wanted)


def release(when: Boolean) -> None:
    """A warp's writes so far reach whoever sees a later one of any lane."""
    ptx("@$0 fence.release.gpu;", when)
    cute.arch.sync_warp()


def acquire() -> None:
    ptx("fence.acquire.gpu;")
    cute.arch.sync_warp()


def _poll(address: Int64, value: Float32 | Int32, test: str, *operands: object) -> Float32 | Int32:
    load = f"ld.relaxed.gpu.global.b32 $0, [$1]; {test} @waits {PAUSE} @waits bra again;"
    code = f"{{ .reg .pred waits; {test} @!waits bra done; again: {load} done: }}"
    return ptx(code, address, *operands, updates=[value])[0]
