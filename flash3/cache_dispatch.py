"""Finds the path for a call on a cache and runs it. A signature seen before costs one dict lookup."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.cache_arguments import PER_REQUEST, CacheOptions, extras_of, to_cache_problem
from flash3.cache_problem import CacheOperands, CachePath, CacheProblem
from flash3.extras import Extras, to_terms
from flash3.hopper.serving_path import HopperCache
from flash3.portable.cache_path import PortableCache
from flash3.problem import Repeat

Conversion = Callable[[Tensor, torch.device], Tensor]


class CachePlan(NamedTuple):
    problem: CacheProblem
    path: CachePath
    conversions: dict[str, Conversion]  # of the operands that a path cannot take as they are
    inputs: dict[str, str]  # the operands that `out` must not overlap, under the caller's names

    def describe(self) -> str:
        return f"{dispatch.reason(self.problem.attention)}\n{self.path.describe()}"

    def ready(self, operands: CacheOperands) -> CacheOperands:
        """The operands as a path takes them."""
        attention = self.problem.attention
        if self.conversions:
            changes = self.conversions.items()
            operands = operands._replace(
                **{field: convert(getattr(operands, field), attention.device) for field, convert in changes}
            )
        if attention.alibi or attention.sinks or attention.mask_dtype:
            terms = to_terms(extras_of(operands), attention)
            assert terms is not None
            operands = operands._replace(
                alibi_slopes=terms.alibi_slopes, sinks=terms.sinks, attn_mask=terms.attn_mask
            )
        seqlens = operands.seqlens
        if isinstance(seqlens, Tensor) or (type(seqlens) is int and 0 <= seqlens <= attention.rows_k):
            return operands
        # One slot past the capacity is as faulty as any more, and fits in 32 bits.
        slots = attention.rows_k if seqlens is None else min(max(int(seqlens), 0), attention.rows_k + 1)
        return operands._replace(seqlens=slots)


_plans: dict[tuple[object, ...], CachePlan] = {}


def attend(
    operands: CacheOperands, options: CacheOptions, out: Tensor | None, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    problem, path, _, inputs = found = plan(operands, options)
    if out is not None:
        dispatch.claim(out, problem.attention, {name: getattr(operands, x) for name, x in inputs.items()})
    if problem.rows_new:  # autograd cannot see a kernel's writes
        torch.autograd.graph.increment_version((operands.k_cache, operands.v_cache))
    return path.attend(found.ready(operands), out, need_lse)


def repeater(operands: CacheOperands, options: CacheOptions, out: Tensor) -> Repeat | None:
    """A shortcut for calls like the one that has just returned `out`, if its path has one."""
    found = plan(operands, options)
    if not isinstance(found.path, HopperCache) or found.conversions:
        return None
    return found.path.repeater(found.ready(operands), out)


def plan(operands: CacheOperands, options: CacheOptions) -> CachePlan:
    try:
        return _plans[_signature(operands, options)]
    except (KeyError, RuntimeError, TypeError, ValueError):
        pass  # a new signature, or arguments too malformed to have one: the checks tell which
    problem = to_cache_problem(operands, options)
    inputs = {
        options.name(field): field
        for field, x in operands._asdict().items()
        if isinstance(x, Tensor) and x.is_floating_point() and field not in Extras._fields
    }
    new = CachePlan(problem, _choose_path(problem), _conversions(operands), inputs)
    return dispatch.remember(_plans, _signature(operands, options), new)


def _choose_path(problem: CacheProblem) -> CachePath:
    return HopperCache(problem) if dispatch.suits_kernels(problem.attention) else PortableCache(problem)


def _conversions(operands: CacheOperands) -> dict[str, Conversion]:
    device = operands.q.device
    conversions: dict[str, Conversion] = {}
    for field, x in operands._asdict().items():
        if not isinstance(x, Tensor):
            continue
        if field in (*PER_REQUEST, "page_table") and not dispatch.is_int32(x, device):
            conversions[field] = dispatch.to_int32
        elif x.device != device:  # a descale
            conversions[field] = Tensor.to
    return conversions


def _signature(operands: CacheOperands, options: CacheOptions) -> tuple[object, ...]:
    """Everything that a plan depends on. Of lengths given as an int, that is only the type."""
    (scale, causal, (left, right), *others), splits, interleaved, varlen = options
    tensors = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else type(x)
        for x in operands
    ]
    return (
        scale, causal, left, right, *others, splits, interleaved, varlen,
        torch.are_deterministic_algorithms_enabled(), *tensors,
    )  # fmt: skip
