"""The ablation without warp specialisation: a consumer's warp loads K and V between its steps."""

from dataclasses import dataclass

from cutlass import Constexpr, Int32

from flash3.kernels.forward.sources import Blocks
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.work import Work


@dataclass(frozen=True)
class Feeder:
    k: Blocks
    v: Blocks
    size: Constexpr[int]

    @jit
    def feed(self, work: Work, block: Int32) -> None:
        """Before the step on this block: starts the loads that the step after it needs. Blocks count down."""
        key = work.begin + block * self.size
        if key + self.size >= work.end:
            self.k.load(work, key)
        self.v.load(work, key)
        if block > 0:
            self.k.load(work, key - self.size)
