"""The running totals by which a ticket finds its sequence."""

import random
from bisect import bisect_right
from itertools import accumulate

import cutlass
import pytest
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from flash3.hopper import compiler
from flash3.kernels.hopper.dsl import global_array, jit
from flash3.kernels.schedule import MOST_TICKETS, WARP, Tally
from tests.cases import int32


class Finder:
    """One warp, which replaces each ticket with the number of its sequence."""

    @jit
    def launch(self, sizes: Int64, sequences: Int32, tickets: Int64, count: Int32, stream: CUstream):
        self.flash3_finder(sizes, sequences, tickets, count).launch(grid=[1], block=[WARP], stream=stream)

    @cute.kernel
    def flash3_finder(self, sizes: Int64, sequences: Int32, tickets: Int64, count: Int32):
        tally, amounts, slots = Tally.create(1), global_array(sizes, Int32), global_array(tickets, Int32)
        for i in cutlass.range(count, unroll=1):
            slots[i] = tally.find(slots[i], sequences, lambda n: ([amounts[n]], Int32(0)))[0]


@pytest.fixture(scope="module")
def finder():
    return compiler.load(compiler.build(Finder()))


@pytest.mark.hopper
@pytest.mark.parametrize("largest", [3, MOST_TICKETS // 20, MOST_TICKETS])
def test_totals_stop_short_of_overflowing(finder, largest):
    """Only lengths that overlap reach the limit, and to walk so many tiles would take minutes."""
    draw = random.Random(largest)
    sizes = [draw.randint(0, largest) for _ in range(200)]
    totals = list(accumulate(sizes))
    tickets = sorted(draw.randrange(min(totals[-1], MOST_TICKETS)) for _ in range(300))
    amounts, found, stream = int32(sizes), int32(tickets), torch.cuda.current_stream().cuda_stream
    finder(amounts.data_ptr(), len(sizes), found.data_ptr(), len(tickets), stream)
    assert found.tolist() == [bisect_right(totals, ticket) for ticket in tickets]
