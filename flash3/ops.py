"""Attention as custom operators, which torch.compile calls without tracing. Eager calls skip this layer."""

from dataclasses import fields
from typing import Any, get_type_hints

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Options, check_options
from flash3.buffers import check_like, lse_dtype
from flash3.kernels.config import Tiling
from flash3.problem import Lengths

_TILING_TYPES = tuple(get_type_hints(Tiling).values())  # each is int or bool
_LENGTHS = "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqused_q, Tensor? seqused_k"
_OPTIONS = "float? scale, bool causal, SymInt? left, SymInt? right, bool deterministic, SymInt[]? tiling"
_FORWARD = f"(Tensor q, Tensor k, Tensor v, {_LENGTHS}, {_OPTIONS}) -> (Tensor, Tensor)"
_BACKWARD = (
    f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, {_LENGTHS},"
    f" {_OPTIONS}) -> (Tensor, Tensor, Tensor)"
)


def forward(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    result, lse = forward_op(q, k, v, *flatten(lengths, options))
    if out is None:
        return result, lse
    check_like("out", out, result.shape, result.dtype, result.device)
    return out.copy_(result), lse


def flatten(lengths: Lengths, options: Options) -> tuple[Any, ...]:
    """The operators' trailing arguments: a schema has no place for a tuple or a dataclass."""
    check_options(options)
    scale, causal, (left, right), deterministic, tiling = options
    numbers = None if tiling is None else [int(getattr(tiling, field.name)) for field in fields(tiling)]
    return *lengths, scale, bool(causal), left, right, bool(deterministic), numbers


def _unflatten(flat: tuple[Any, ...]) -> tuple[Lengths, Options]:
    *lengths, scale, causal, left, right, deterministic, numbers = flat
    tiling = None if numbers is None else Tiling(*(t(n) for t, n in zip(_TILING_TYPES, numbers, strict=True)))
    return Lengths(*lengths), Options(scale, causal, (left, right), deterministic, tiling)


@torch.library.custom_op("flash3::forward", mutates_args=(), schema=_FORWARD)
def forward_op(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor | None]:
    return dispatch.forward(q, k, v, *_unflatten(flat), None, True)


@torch.library.custom_op("flash3::backward", mutates_args=(), schema=_BACKWARD)
def backward_op(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return dispatch.backward(dout, q, k, v, out, lse, dlse, *_unflatten(flat))


@forward_op.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    *batch, rows, heads, _ = q.shape
    out = q.new_empty((*batch, rows, heads, v.shape[-1]))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


@backward_op.register_fake
def _backward_shapes(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *flat = inputs
    count = len(Lengths._fields)
    ctx.save_for_backward(q, k, v, *output, *flat[:count])
    ctx.options = flat[count:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *lengths = ctx.saved_tensors
    if dout is None:
        dout = torch.zeros_like(out)
    flat = (*lengths, *ctx.options)
    return *backward_op(dout, q, k, v, out, lse, dlse, *flat), *(None for _ in flat)


forward_op.register_autograd(_differentiate, setup_context=_save)
