"""Operands that are quantised once, and attended to later."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Options
from flash3.eight_bit import EightBit
from flash3.extras import Extras, to_terms
from flash3.problem import Descales, Lengths, Problem
from flash3.recipe import Precision, Recipe, to_recipe


class _Source(NamedTuple):
    """What the three results of one call share."""

    problem: Problem
    operands: tuple[Tensor, ...]
    stand_ins: tuple[Tensor, ...]  # q, k and v without their values, which is all that a plan needs
    given: list[str]  # the names of the length arguments


@dataclass(frozen=True, eq=False)
class Quantized:
    """One of the three results of `flash3.quantize`. Its contents are private, and not a storage format."""

    role: str
    shape: torch.Size
    recipe: Recipe
    _source: _Source = field(repr=False)

    requires_grad = False

    @property
    def ndim(self) -> int:
        return len(self.shape)


Operand = Tensor | Quantized


def any_quantized(q: object, k: object, v: object) -> bool:
    return type(q) is Quantized or type(k) is Quantized or type(v) is Quantized


def quantize(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, precision: Precision
) -> tuple[Quantized, Quantized, Quantized]:
    recipe = to_recipe(precision)
    if recipe is None:
        raise TypeError("quantize needs a precision: 'fp8', 'int8' or a flash3.Recipe, got None")
    plan = dispatch.plan(q, k, v, lengths, Options(None, False, (-1, -1), False, None, recipe))
    assert isinstance(plan.path, EightBit)
    with torch.no_grad():
        operands = plan.path.rounded.quantize(q, k, v, plan.ready(lengths), Descales())
        blank = q.new_empty(())
    source = _Source(plan.problem, operands, tuple(blank.expand(x.shape) for x in (q, k, v)), _given(lengths))
    return (
        Quantized("q", q.shape, recipe, source),
        Quantized("k", k.shape, recipe, source),
        Quantized("v", v.shape, recipe, source),
    )


def attend(
    q: Any,
    k: Any,
    v: Any,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    need_lse: bool,
    extras: Extras | None,
) -> tuple[Tensor, Tensor | None]:
    found = plan(q, k, v, lengths, options, extras)
    assert isinstance(found.path, EightBit)
    if out is not None:
        dispatch.claim(out, found.problem, {})
    terms = to_terms(extras, found.problem)
    return found.path.rounded.attend(q._source.operands, found.ready(lengths), out, need_lse, terms)


def plan(q: Any, k: Any, v: Any, lengths: Lengths, options: Options, extras: Extras | None) -> dispatch.Plan:
    """The plan of the same call on the tensors that were quantised."""
    source = _common_source(q, k, v)
    if to_recipe(options.precision) not in (None, q.recipe):
        raise ValueError(f"q, k and v were quantised as {q.recipe}; drop precision={options.precision!r}")
    if _given(lengths) != source.given:
        raise ValueError(
            f"q, k and v were quantised with the lengths {source.given}, and this call has "
            f"{_given(lengths)}; pass the same to both"
        )
    like_q, like_k, like_v = source.stand_ins
    found = dispatch.plan(like_q, like_k, like_v, lengths, options._replace(precision=q.recipe), extras)
    if found.problem.batch != source.problem.batch:
        raise ValueError(
            f"q, k and v were quantised as {source.problem.batch} sequences, and this call has "
            f"{found.problem.batch}; pass the same lengths to both"
        )
    return found


def _common_source(q: object, k: object, v: object) -> _Source:
    if not (isinstance(q, Quantized) and isinstance(k, Quantized) and isinstance(v, Quantized)):
        kinds = ", ".join(type(x).__name__ for x in (q, k, v))
        raise TypeError(f"q, k and v must be all tensors or all Quantized, got {kinds}")
    if not q._source is k._source is v._source:
        raise ValueError("q, k and v must come from one call of flash3.quantize")
    if (q.role, k.role, v.role) != ("q", "k", "v"):
        raise ValueError(f"Quantized operands must be in the order q, k, v, got {q.role}, {k.role}, {v.role}")
    return q._source


def _given(lengths: Lengths) -> list[str]:
    return [name for name, x in zip(Lengths._fields, lengths, strict=True) if x is not None]
