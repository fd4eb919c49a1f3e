"""The gradient of attention sinks, on every path. A sink is a key whose value is zero."""

import torch
from torch import Tensor

ROUNDINGS = 32  # by which the LSE of a row that sees no key may miss its sink


def sink_gradient(sinks: Tensor, lse: Tensor, delta: Tensor, dlse: Tensor | None) -> Tensor:
    by_head = sink_gradient_by_row(sinks, lse, delta, dlse).sum((0, 2) if lse.ndim == 3 else 1)
    return by_head.to(sinks.dtype)


def sink_gradient_by_row(sinks: Tensor, lse: Tensor, delta: Tensor, dlse: Tensor | None) -> Tensor:
    """Minus the sink's weight times delta.

    Where the sink has all the weight, the output is zero and so delta is -dlse, whatever a path left there.
    """
    log_weight = sinks[:, None] - lse
    alone = log_weight >= (sinks[:, None].to(lse.dtype).abs() + 1) * (-ROUNDINGS * torch.finfo(lse.dtype).eps)
    gradient = torch.where(alone, 0 if dlse is None else dlse, -log_weight.exp() * delta)
    return gradient.masked_fill_(lse.isneginf(), 0)
