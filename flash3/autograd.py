"""Attention as an autograd function, for eager calls that need a gradient."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Options
from flash3.extras import Extras
from flash3.problem import Lengths


def attend(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, extras: Extras | None) -> Any:
    learned = () if extras is None else (extras.attn_mask, extras.sinks)  # autograd does not look into tuples
    return _Attention.apply(q, k, v, lengths, options, extras, *learned)  # type: ignore[no-untyped-call, unused-ignore]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        options: Options,
        extras: Extras | None,
        *learned: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = dispatch.forward(q, k, v, lengths, options, None, True, extras)
        if extras is None:
            ctx.save_for_backward(q, k, v, out, lse, *lengths)
        else:
            ctx.save_for_backward(q, k, v, out, lse, *lengths, *extras.tensors)
            ctx.block_size = extras.block_size
        ctx.options = options
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, cu_q, cu_k, used_q, used_k, *tensors = ctx.saved_tensors
        if dout is None:
            dout = torch.zeros_like(out)
        lengths = Lengths(cu_q, cu_k, used_q, used_k)
        extras = Extras._make((*tensors, ctx.block_size)) if tensors else None
        run = _Gradients.apply if torch.is_grad_enabled() else dispatch.backward
        needed = ctx.needs_input_grad[6:]
        dq, dk, dv, dbias, dsinks = run(dout, q, k, v, out, lse, dlse, lengths, ctx.options, extras, *needed)
        return (
            dq,
            dk,
            dv,
            None,
            None,
            None,
            dbias,
            dsinks,
        )  # autograd drops trailing Nones that it has no use for


class _Gradients(torch.autograd.Function):
    """The backward pass under create_graph=True.

    `once_differentiable` would let a second derivative count as zero whenever dout needs no gradient.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        return dispatch.backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError("flash3 has no double backward: its gradients cannot be differentiated again")
