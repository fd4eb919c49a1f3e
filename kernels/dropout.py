"""Draws dropout's mask for a block, as dropout_format.py defines it."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Uint32, cute

from flash3.kernels.dropout_format import MIX_FACTORS, MIX_SHIFTS, PAIR_FACTORS
from flash3.kernels.hopper.dsl import load_global, select
from flash3.kernels.hopper.fragment import HALVES, Accumulator
from flash3.kernels.terms import Site, Terms


def _mix(x: Uint32) -> Uint32:
    for shift, factor in zip(MIX_SHIFTS, MIX_FACTORS, strict=False):
        x = (x ^ (x >> shift)) * Uint32(factor)
    return x ^ (x >> MIX_SHIFTS[-1])


@dataclass(frozen=True)
class Dropout:
    seed: list[Int32]
    threshold: Int32

    @staticmethod
    def create(terms: Terms) -> "Dropout":
        return Dropout([load_global(terms.at.seed + 4 * i, 1)[0] for i in (0, 1)], terms.settings.threshold)

    def apply(self, site: Site, block: Int32, *matrices: Accumulator) -> None:
        """Zeroes the dropped entries of a block that starts at an even column."""
        lane, width = cute.arch.lane_idx(), matrices[0].columns
        # Each lane hashes a pair of columns, and hands it to the lanes that hold that pair.
        hashed = [self._key(site, 0, block + i + 2 * lane, not site.transposed) for i in range(0, width, 64)]
        walked = [
            cute.arch.shuffle_sync(hashed[i // 64], i % 64 // 2 + (lane & 3)) for i in range(0, width, 8)
        ]
        for half in HALVES:
            kept = self._draw(site, half, walked)
            for matrix in matrices:
                matrix.set_row(
                    half, [select(keep, x, 0.0) for keep, x in zip(kept, matrix.row(half), strict=True)]
                )

    def _draw(self, site: Site, half: int, walked: list[Uint32]) -> list[Boolean]:
        own, odd = self._key(site, half, site.rows[half], site.transposed), site.rows[half] & 1 != 0
        cells = (
            PAIR_FACTORS if site.transposed else tuple(zip(*PAIR_FACTORS, strict=True))
        )  # by the column's parity, then the row's
        factors = [own * select(odd, Uint32(if_odd), Uint32(if_even)) for if_even, if_odd in cells]
        return [factor * key >= Uint32(self.threshold) for key in walked for factor in factors]

    def _key(self, site: Site, half: int, position: Int32, of_key: bool) -> Uint32:
        stream = _mix(Uint32(self.seed[of_key] + site.sequence))
        if not of_key:
            stream = _mix(stream + Uint32(site.heads[half]))
        return _mix(stream ^ Uint32(position >> 1)) | 1
