"""Attention as custom operators, which torch.compile calls without tracing. Eager calls skip this layer."""

from dataclasses import fields
from typing import Any, get_type_hints

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Extras, Options, check_options, to_extras
from flash3.buffers import check_like, empty_results
from flash3.kernels.config import Tiling
from flash3.problem import Lengths
from flash3.recipe import Recipe, to_recipe

_TILING_TYPES = tuple(get_type_hints(Tiling).values())  # each is int or bool
_OPTIONAL = Lengths._fields + Extras._fields
_TENSORS = ", ".join(f"Tensor? {name}" for name in _OPTIONAL)
OPTIONS = (
    "float? scale, bool causal, SymInt? left, SymInt? right, bool deterministic, SymInt[]? tiling,"
    " str? recipe"
)
_FORWARD = f"(Tensor q, Tensor k, Tensor v, {_TENSORS}, {OPTIONS}) -> (Tensor, Tensor)"
_BACKWARD = (
    f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, {_TENSORS},"
    f" {OPTIONS}) -> (Tensor, Tensor, Tensor)"
)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    extras: Extras | None,
) -> tuple[Tensor, Tensor]:
    return deliver(forward_op(q, k, v, *flatten(lengths, options, extras)), out)


def deliver(results: tuple[Tensor, Tensor], out: Tensor | None) -> tuple[Tensor, Tensor]:
    """Moves an operator's output to the caller's `out`, if there is one."""
    result, lse = results
    if out is None:
        return result, lse
    check_like("out", out, result.shape, result.dtype, result.device)
    return out.copy_(result), lse


def flatten(lengths: Lengths, options: Options, extras: Extras | None = None) -> tuple[Any, ...]:
    """The operators' trailing arguments: a schema has no place for a tuple or a dataclass."""
    return *lengths, *(Extras() if extras is None else extras), *flatten_options(options)


def flatten_options(options: Options) -> tuple[Any, ...]:
    check_options(options)
    scale, causal, (left, right), deterministic, tiling, precision = options
    numbers = None if tiling is None else [int(getattr(tiling, field.name)) for field in fields(tiling)]
    return scale, bool(causal), left, right, bool(deterministic), numbers, _spell(to_recipe(precision))


def unflatten_options(flat: tuple[Any, ...]) -> tuple[list[Any], Options]:
    """The arguments before the options, and the options."""
    *others, scale, causal, left, right, deterministic, numbers, words = flat
    tiling = None if numbers is None else Tiling(*(t(n) for t, n in zip(_TILING_TYPES, numbers, strict=True)))
    return others, Options(scale, causal, (left, right), deterministic, tiling, _read(words))


def _unflatten(flat: tuple[Any, ...]) -> tuple[Lengths, Options, Extras | None]:
    tensors, options = unflatten_options(flat)
    count = len(Lengths._fields)
    return Lengths(*tensors[:count]), options, to_extras(*tensors[count:])


def _spell(recipe: Recipe | None) -> str | None:
    return None if recipe is None else f"{recipe.format} {recipe.scales} {recipe.rotate} {recipe.centre}"


def _read(words: Any) -> Recipe | None:
    if words is None:
        return None
    format, scales, rotate, centre = words.split()
    return Recipe(format, scales, rotate == "True", centre == "True")


@torch.library.custom_op("flash3::forward", mutates_args=(), schema=_FORWARD)
def forward_op(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor | None]:
    lengths, options, extras = _unflatten(flat)
    return dispatch.forward(q, k, v, lengths, options, None, True, extras)


@torch.library.custom_op("flash3::backward", mutates_args=(), schema=_BACKWARD)
def backward_op(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *flat: Any
) -> tuple[Tensor, Tensor, Tensor]:
    lengths, options, _ = _unflatten(flat)
    return dispatch.backward(dout, q, k, v, out, lse, dlse, lengths, options)


@forward_op.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v.shape[-1])


@backward_op.register_fake
def _backward_shapes(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, *flat = inputs
    count = len(_OPTIONAL)
    ctx.save_for_backward(q, k, v, *output, *flat[:count])
    ctx.options = flat[count:]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *optional = ctx.saved_tensors
    if dout is None:
        dout = torch.zeros_like(out)
    flat = (*optional, *ctx.options)
    return *backward_op(dout, q, k, v, out, lse, dlse, *flat), *(None for _ in flat)


forward_op.register_autograd(_differentiate, setup_context=_save)
