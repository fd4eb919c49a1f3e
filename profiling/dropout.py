"""Finds the dropout mask that a contender draws, so that its results can be checked exactly."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.profiling.check import samples
from flash3.profiling.workloads import Case, Direction, Inputs

COARSE_STEP = 1 / 16  # a contender that rounds dropout_p to 4 bits is still timed
FINE_STEP = 1 / 256  # one that rounds it to 8 bits gets no remark


class Drawn(NamedTuple):
    """What dropout did in a case's samples."""

    factors: list[Tensor]  # on each sample's weights, (heads, rows, keys)
    rate: float  # the share of visible weights that it zeroed
    noise: float  # five standard deviations of that share

    def within(self, step: float, dropout_p: float) -> bool:
        return abs(self.rate - dropout_p) <= step + self.noise


def rewind(case: Case) -> None:
    """Makes the next forward pass draw the mask that `drawn_by` finds."""
    if case.terms.dropout_p:
        torch.manual_seed(0)


def drawn_by(attend: Callable[..., Tensor], case: Case, inputs: Inputs, direction: Direction) -> Drawn:
    """Reads the weights out, Dv keys a call: with q = 0 they are equal, and one-hot values copy them to out.

    The calls need a gradient if the timed ones do, because that may choose another kernel.
    """
    device, p = inputs.q.device, case.terms.dropout_p
    positions = torch.cat([torch.arange(length) for length in case.lengths]).to(device)
    positions = positions.view(*inputs.v.shape[:-2], 1, 1)
    q = torch.zeros_like(inputs.q).requires_grad_(direction == Direction.BACKWARD)
    picks = samples(case, direction)
    columns = []
    for keys in torch.arange(case.longest + -case.longest % case.dim_v, device=device).split(case.dim_v):
        v = torch.empty_like(inputs.v).copy_(positions == keys)
        rewind(case)
        out = attend(q, inputs.k, v)
        columns.append([sample.of(out) for sample in picks])

    factors, visible = [], []
    for parts in zip(*columns, strict=True):
        rows = torch.arange(parts[0].shape[1], device=device)
        seen = case.sees(rows[:, None], rows)
        factors.append(torch.cat(parts, -1)[..., : len(rows)] * seen.sum(-1, keepdim=True))
        visible.append(factors[-1][:, seen].flatten())
    found = torch.cat(visible)
    rate, mean = float((found == 0).double().mean()), float(found.mean())
    # Kept weights are divided by 1 - p, with p as given or as rounded. The check allows no other scale.
    divisor = min(1 - p, 1 - rate, key=lambda each: abs(each * mean - (1 - rate))) or 1 - p
    noise = 5 * math.sqrt(p * (1 - p) / len(found))
    return Drawn([(each != 0).double() / divisor for each in factors], rate, noise)
