"""Training through 8-bit attention, on either path.

The gradient is straight-through: that of exact attention at the values that the forward pass saw, so
the P that the backward pass recomputes matches the forward pass's LSE. Softcap over centred keys is
the exception: no 16-bit q and k give its scores, so its gradient is that of exact attention at the inputs.
"""

import torch
from torch import Tensor

from flash3.portable.sequences import Sequences
from flash3.problem import Descales, EightBitPath, Gradients, Lengths, Path, Problem, Terms
from flash3.sinks import sink_gradient_by_row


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
        operands = self.rounded.quantize(q, k, v, lengths, descales)
        return self.rounded.attend(operands, lengths, out, need_lse, terms)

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
        problem, exact = self.problem, self.exact
        assert exact is not None
        assert problem.recipe is not None
        if problem.softcap and problem.recipe.centre:
            out, exact_lse = exact.forward(q, k, v, lengths, None, True, terms)
            assert exact_lse is not None
            return exact.backward(dout, q, k, v, out, exact_lse, dlse, lengths, terms)
        q, k, v, centre, shift = self.rounded.round_trip(q, k, v, lengths)
        if centre is None or shift is None:
            return exact.backward(dout, q, k, v, out, lse, dlse, lengths, terms)
        blind = lse.isneginf()
        centred_lse = lse.where(blind, lse - problem.scale * shift)
        gradients = exact.backward(dout, q, k, v, out, centred_lse, dlse, lengths, terms)
        if (dshift := _shift_gradient(lse, dlse, gradients.delta, terms)) is not None:
            centres = Sequences.of_queries(problem, lengths).spread_heads(centre, problem.heads)
            dq = (problem.scale * dshift).mT[..., None] * centres.view(q.shape)
            gradients.dq.add_(dq.masked_fill_(blind.mT[..., None], 0))
        return gradients


def _shift_gradient(lse: Tensor, dlse: Tensor | None, delta: Tensor, terms: Terms | None) -> Tensor | None:
    """Raising all of a row's scores and its sink alike raises the LSE, and leaves the output as it is."""
    if terms is None or terms.sinks is None:
        return dlse
    dsinks = sink_gradient_by_row(terms.sinks, lse, delta, dlse)
    return -dsinks if dlse is None else dlse - dsinks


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
