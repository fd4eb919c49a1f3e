"""Training through 8-bit attention, on either path.

The gradient is straight-through: that of exact attention at the values that the forward pass saw, so
the P that the backward pass recomputes matches the forward pass's LSE.
"""

import torch
from torch import Tensor

from flash3.portable.sequences import Sequences
from flash3.problem import Descales, EightBitPath, Gradients, Lengths, Path, Problem, Terms


class EightBit:
    """A Path whose forward pass is that of `rounded`, and whose backward pass runs on `exact`."""

    def __init__(self, problem: Problem, rounded: EightBitPath, exact: Path | None) -> None:
        self.problem, self.rounded, self.exact = problem, rounded, exact

    def describe(self) -> str:
        return f"{self.problem.recipe or 'Inputs in e4m3, with a descale a head'}\n{self.rounded.describe()}"

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
        descales: Descales = Descales(),  # noqa: B008
    ) -> tuple[Tensor, Tensor | None]:
        return self.rounded.attend(self.rounded.quantize(q, k, v, lengths, descales), lengths, out, need_lse)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        lengths: Lengths,
        terms: Terms | None = None,
        need_dbias: bool = False,
    ) -> Gradients:
        assert self.exact is not None
        problem = self.problem
        q, k, v, centre, shift = self.rounded.round_trip(q, k, v, lengths)
        if centre is None or shift is None:
            return self.exact.backward(dout, q, k, v, out, lse, dlse, lengths)
        blind = lse.isneginf()
        lse = lse.where(blind, lse - problem.scale * shift)
        dq, dk, dv, _, delta = self.exact.backward(dout, q, k, v, out, lse, dlse, lengths)
        if dlse is not None:  # the shift is part of the LSE, and cancels in the output
            centres = Sequences.of_queries(problem, lengths).spread_heads(centre, problem.heads)
            dshift = (problem.scale * dlse).mT[..., None]
            dq += (dshift * centres.view(dq.shape)).masked_fill_(blind.mT[..., None], 0)
        return Gradients(dq, dk, dv, None, delta)


def own_share(
    dout: Tensor, dlse: Tensor | None, whole: tuple[Tensor, Tensor], own: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Carries the gradients of (out, lse) over many keys back to those of (out, lse) over some of them.

    K's centre drops out of dq only where a row's weights sum to one, as they do in a call's own results.
    """
    (out, lse), (own_out, own_lse) = whole, own
    blind = own_lse.isneginf()
    weight = (own_lse - lse).exp().masked_fill(blind, 0)
    pull = (dout * (own_out.to(lse.dtype) - out)).sum(-1).mT
    own_dlse = weight * (pull if dlse is None else pull + dlse)
    return torch.mul(dout, weight.mT[..., None]).to(dout.dtype), own_dlse
