"""The Hopper path for 8 bits: the quantiser, then the forward kernel."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from flash3.hopper.path import HopperPath, nothing_seen
from flash3.problem import Descales, Lengths, RoundTrip, Terms

if TYPE_CHECKING:
    from flash3.hopper.quantiser import QuantiserPass


class HopperEightBit(HopperPath):
    def quantize(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, descales: Descales
    ) -> tuple[Any, ...]:
        return () if self.is_empty else self._quantiser.quantize(q, k, v, lengths, descales)

    def attend(
        self,
        operands: tuple[Any, ...],
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return nothing_seen(self.problem, lengths, terms, out, need_lse)
        q, k, v, *scales = operands
        return self._forward(q, k, v, lengths, out, need_lse, terms, scales)

    def round_trip(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> RoundTrip:
        return (
            RoundTrip(q, k, v, None, None) if self.is_empty else self._restorer.round_trip(q, k, v, lengths)
        )

    @cached_property
    def _quantiser(self) -> "QuantiserPass":
        return self._load_quantiser(restores=False)

    @cached_property
    def _restorer(self) -> "QuantiserPass":
        return self._load_quantiser(restores=True)

    def _load_quantiser(self, restores: bool) -> "QuantiserPass":
        from flash3.hopper.quantiser import QuantiserPass

        return QuantiserPass(self.problem, self.variant, restores)
