"""Takes a call by the cheapest route that serves it: each layer costs more than a small kernel does."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flash3 import autograd, dispatch, ops, quantized, repeats
from flash3.arguments import Options, autocast
from flash3.dropout import dropout_seed
from flash3.extras import Extras
from flash3.problem import DENSE, E4M3, Lengths
from flash3.quantized import Quantized, any_quantized

_Function = TypeVar("_Function", bound=Callable[..., Any])


def attend(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    return_lse: bool,
    extras: Extras | None,
) -> Any:
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast_operands(q, k, v)
    if options.dropout_p:
        extras = Extras() if extras is None else extras
        check(q, k, v, lengths, options, extras)  # a call that is refused leaves the generator as it was
        extras = Extras(*extras[:-2], dropout_seed(q.device), extras.block_size)
    plain = not is_compiling() and lengths is DENSE and out is None and extras is None and not return_lse
    if plain and (result := repeats.attempt(q, k, v, options)) is not None:
        return result
    results = recorded_if_needed(q, k, v, lengths, options, out, return_lse, extras)
    if plain:
        repeats.learn(q, k, v, options, results[0])
    return results if return_lse else results[0]


def recorded_if_needed(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    need_lse: bool,
    extras: Extras | None,
) -> Any:
    """(out, lse). Goes through autograd only if a gradient is wanted."""
    if torch.is_grad_enabled() and _any_requires_grad(q, k, v, out, extras):
        return _differentiable(q, k, v, lengths, options, out, extras)
    return forward(q, k, v, lengths, options, out, need_lse, extras)


def forward(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    need_lse: bool,
    extras: Extras | None,
) -> tuple[Tensor, Tensor | None]:
    if any_quantized(q, k, v):
        return untraced(quantized.attend)(q, k, v, lengths, options, out, need_lse, extras)
    if is_compiling():
        return ops.forward(q, k, v, lengths, options, out, extras)
    return dispatch.forward(q, k, v, lengths, options, out, need_lse, extras)


def plan(q: Any, k: Any, v: Any, lengths: Lengths, options: Options, extras: Extras | None) -> dispatch.Plan:
    find = quantized.plan if any_quantized(q, k, v) else dispatch.plan
    return find(q, k, v, lengths, options, extras)


def check(q: Any, k: Any, v: Any, lengths: Lengths, options: Options, extras: Extras | None) -> None:
    """For what relies on good arguments before the call itself. An operator checks its own when it runs."""
    if any_quantized(q, k, v) or not is_compiling():
        untraced(plan)(q, k, v, lengths, options, extras)


def check_differentiable(q: Any, k: Any, v: Any) -> None:
    if getattr(q, "dtype", None) == E4M3 or any_quantized(q, k, v):
        raise ValueError(
            f"calls on {E4M3} or Quantized inputs have no gradient; detach their tensors or use "
            "torch.no_grad(), or train with 16-bit inputs and precision="
        )


def untraced(function: _Function) -> _Function:
    """Keeps torch.compile out. As a decorator, `disable` would import the compiler along with flash3."""
    return cast(_Function, torch.compiler.disable(function)) if is_compiling() else function


def autocast_operands(q: Any, k: Any, v: Any) -> tuple[Any, Any, Any]:
    return _autocast("q", q), _autocast("k", k), _autocast("v", v)


def _autocast(name: str, x: Any) -> Any:
    return x if isinstance(x, Quantized) else autocast(name, x)


def _differentiable(
    q: Any, k: Any, v: Any, lengths: Lengths, options: Options, out: Tensor | None, extras: Extras | None
) -> Any:
    if out is not None:
        raise ValueError(
            "out= records no gradient, but a tensor requires one; drop out= or use torch.no_grad()"
        )
    check_differentiable(q, k, v)
    if extras is not None and getattr(extras.alibi_slopes, "requires_grad", False):
        raise ValueError(
            "alibi_slopes has no gradient, but requires one; detach it, or pass a learned bias as attn_mask"
        )
    if is_compiling():
        return ops.forward(q, k, v, lengths, options, None, extras)
    return autograd.attend(q, k, v, lengths, options, extras)


def _any_requires_grad(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, extras: Extras | None) -> bool:
    try:
        if extras is not None and any(x is not None and x.requires_grad for x in extras.tensors):
            return True
        return (
            q.requires_grad or k.requires_grad or v.requires_grad or (out is not None and out.requires_grad)
        )
    except AttributeError:
        return False  # not a tensor, which the checks will say
