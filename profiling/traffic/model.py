"""The bytes that one head's forward pass should move and hold, from the count of its passes over memory."""

from dataclasses import dataclass
from typing import NamedTuple

from flash3.hopper.plan import ceil_div

STANDARD, FLASH3 = CONTENDERS = ("standard", "flash3")


class Bytes(NamedTuple):
    dram: int
    l2: int
    peak: int


QUANTITIES = ("DRAM traffic", "L2 traffic", "Peak memory")  # the titles of those fields


@dataclass(frozen=True)
class Model:
    dim: int
    itemsize: int
    tile_rows: int  # the queries that one SM holds while it walks the keys
    sms: int

    def __post_init__(self) -> None:
        if min(vars(self).values()) < 1:
            raise ValueError(f"a model's sizes are positive, got {self}")

    @property
    def held(self) -> tuple[int, int]:
        """M, the elements of Q that share a pass over K and V: one through DRAM, and one through L2."""
        return self.sms * self.tile_rows * self.dim, self.tile_rows * self.dim

    def predict(self, contender: str, tokens: int) -> Bytes:
        operand, scores = tokens * self.dim, tokens**2
        if contender == STANDARD:
            dram = l2 = 4 * scores + 6 * operand
            peak = 2 * scores + 2 * operand
        else:
            dram, l2 = (2 * operand * (1 + ceil_div(operand, held)) for held in self.held)
            peak = operand
        return Bytes(*(self.itemsize * elements for elements in (dram, l2, peak)))

    def formulas(self, contender: str) -> tuple[str, str, str]:
        """What `predict` computes for each quantity, in elements."""
        if contender == STANDARD:
            return "4N² + 6Nd", "4N² + 6Nd", "2N² + 2Nd"
        dram, l2 = (f"2Nd + 2Nd ceil(Nd / M), M = {held:,}" for held in self.held)
        return dram, l2, "Nd"
