"""Attention as custom operators, which torch.compile calls without tracing. Eager calls skip this layer."""

from dataclasses import fields
from itertools import compress
from typing import Any, get_type_hints

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Options, check_options
from flash3.buffers import check_like, empty_results
from flash3.extras import Extras
from flash3.kernels.config import Tiling
from flash3.problem import Lengths
from flash3.recipe import Recipe, to_recipe

_TILING_TYPES = tuple(get_type_hints(Tiling).values())  # each is int or bool
_OPTIONAL = Lengths._fields + Extras._fields[:-1]
_LEARNED = _OPTIONAL.index("attn_mask"), _OPTIONAL.index("sinks")
_TENSORS = ", ".join(f"Tensor? {name}" for name in _OPTIONAL) + ", SymInt block_size"
OPTIONS = (
    "float? scale, bool causal, SymInt? left, SymInt? right, bool deterministic, SymInt[]? tiling,"
    " str? recipe, SymInt chunk, float softcap, float dropout_p"
)
_FORWARD = f"(Tensor q, Tensor k, Tensor v, {_TENSORS}, {OPTIONS}) -> (Tensor, Tensor)"
_BACKWARD = (
    f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, {_TENSORS},"
    f" {OPTIONS}, bool need_dbias, bool need_dsinks) -> Tensor[]"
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
    scale, causal, (left, right), deterministic, tiling, precision, *of_scores = options
    numbers = None if tiling is None else [int(getattr(tiling, field.name)) for field in fields(tiling)]
    words = _spell(to_recipe(precision))
    return scale, bool(causal), left, right, bool(deterministic), numbers, words, *of_scores


def unflatten_options(flat: tuple[Any, ...]) -> tuple[list[Any], Options]:
    """The arguments before the options, and the options."""
    *others, scale, causal, left, right, deterministic, numbers, words, chunk, softcap, dropout_p = flat
    tiling = None if numbers is None else Tiling(*(t(n) for t, n in zip(_TILING_TYPES, numbers, strict=True)))
    window, recipe = (left, right), _read(words)
    return others, Options(scale, causal, window, deterministic, tiling, recipe, chunk, softcap, dropout_p)


def _unflatten(flat: tuple[Any, ...]) -> tuple[Lengths, Options, Extras | None]:
    tensors, options = unflatten_options(flat)
    count = len(Lengths._fields)
    extras = Extras(*tensors[count:])
    return Lengths(*tensors[:count]), options, extras if any(x is not None for x in extras.tensors) else None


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
) -> list[Tensor]:
    """dq, dk and dv, then those of dbias and dsinks that the last two arguments ask for."""
    gradients = dispatch.backward(dout, q, k, v, out, lse, dlse, *_unflatten(flat[:-2]), *flat[-2:])
    return [x for x in gradients if x is not None]


@forward_op.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v.shape[-1])


@backward_op.register_fake
def _backward_shapes(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *flat: Any
) -> list[Tensor]:
    learned = [flat[index] for index in compress(_LEARNED, flat[-2:])]
    return [x.new_empty(x.shape) for x in (q, k, v, *learned)]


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
    needed = [ctx.needs_input_grad[3 + index] for index in _LEARNED]
    dq, dk, dv, *others = backward_op(dout, q, k, v, out, lse, dlse, *flat, *needed)
    by_index = dict(zip(compress(_LEARNED, needed), others, strict=True))
    return dq, dk, dv, *(by_index.get(index) for index in range(len(flat)))


forward_op.register_autograd(_differentiate, setup_context=_save)
