"""Attention as an autograd function, for eager calls that need a gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Extras, Options
from flash3.problem import Lengths


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, extras: Extras | None
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = dispatch.forward(q, k, v, lengths, options, None, True, extras)
        ctx.save_for_backward(q, k, v, out, lse, *lengths)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *lengths = ctx.saved_tensors
        if dout is None:
            dout = torch.zeros_like(out)
        run = _Gradients.apply if torch.is_grad_enabled() else dispatch.backward
        return *run(dout, q, k, v, out, lse, dlse, Lengths(*lengths), ctx.options), None, None, None


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph=True.

    `once_differentiable` would let a second derivative count as zero whenever dout needs no gradient.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        return dispatch.backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("flash3 has no double backward: its gradients cannot be differentiated again")
