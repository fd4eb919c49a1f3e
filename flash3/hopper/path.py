"""The Hopper path. The compiler is imported by the first launch, and no sooner."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flash3.hopper import plan, tiling
from flash3.kernels.config import Variant
from flash3.portable.sequences import Sequences
from flash3.problem import Gradients, Lengths, Problem, Repeat, Terms

if TYPE_CHECKING:
    from flash3.hopper.forward import ForwardPass


def nothing_seen(
    problem: Problem, lengths: Lengths, terms: Terms | None, out: Tensor | None, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """The results of a call with no queries or no keys."""
    if out is None:
        out = torch.empty(problem.out_shape, dtype=problem.out_dtype, device=problem.device)
    lse = out.new_full(problem.lse_shape, -math.inf, dtype=torch.float32) if need_lse else None
    if lse is not None and terms is not None and terms.sinks is not None:
        used = Sequences.of_queries(problem, lengths).is_used.view(problem.out_shape[:-2])
        lse.copy_(terms.sinks[:, None].where(used[..., None, :], lse))
    return out.zero_(), lse


def attention_variant(problem: Problem) -> Variant:
    plain = plan.variant_of(problem.dtype, problem.dim, problem.dim_v, problem.recipe)
    return replace(plain, features=plan.features_of(problem))


def backward_variant(forward: Variant, need_dbias: bool, deterministic: bool) -> Variant:
    dbias = "" if not need_dbias else "fixed" if deterministic else "float"
    return replace(forward, features=replace(forward.features, sinks=False, dbias=dbias))


class HopperPath:
    def __init__(self, problem: Problem) -> None:
        plan.check_rows(problem)
        self.problem = problem
        self.sms = torch.cuda.get_device_properties(problem.device).multi_processor_count
        self.variant = attention_variant(problem)
        self.tiling = problem.tiling or tiling.forward_tiling(self.variant, problem.sliding)
        self.tiling.check(self.variant)
        self.is_empty = 0 in (problem.batch, problem.rows_q, problem.rows_k)
        self._backwards: dict[bool, Callable[..., Gradients]] = {}  # without a bias's gradient, and with it

    def describe(self) -> str:
        cut = plan.cut_forward(self.problem, self.tiling, self.sms)
        source = "as given" if self.problem.tiling else "from the table, by head dim and mask"
        sweeps = tiling.backward_sweeps(self.variant, self.problem, self.sms)
        return (
            f"Forward: {self.tiling}, {source}\n"
            f"  {cut.ctas} CTAs; a tile is {cut.order[1]} rows of {cut.packing[0]} query head(s)\n"
            "Backward: " + ", then ".join(map(str, sweeps))
        )

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.is_empty:
            return nothing_seen(self.problem, lengths, terms, out, need_lse)
        return self._forward(q, k, v, lengths, out, need_lse, terms)

    def repeater(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Repeat | None:
        return None if self.is_empty else self._forward.repeater(q, k, v, out)

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        lengths: Lengths,
        terms: Terms | None = None,
        need_dbias: bool = False,
    ) -> Gradients:
        if self.is_empty:
            dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
            bias = terms.attn_mask if terms and need_dbias else None
            dbias = None if bias is None else bias.new_zeros(bias.shape)
            return Gradients(dq, dk, dv, dbias, torch.empty_like(lse))
        if need_dbias not in self._backwards:
            self._backwards[need_dbias] = self._load_backward(need_dbias)
        return self._backwards[need_dbias](dout, q, k, v, out, lse, dlse, lengths, terms)

    @cached_property
    def _forward(self) -> "ForwardPass":
        from flash3.hopper.forward import ForwardPass

        return ForwardPass(self.problem, self.variant, self.tiling, self.sms)

    def _load_backward(self, need_dbias: bool) -> Callable[..., Gradients]:
        from flash3.hopper import cache
        from flash3.hopper.backward import BackwardPass, every_kernel

        problem = self.problem
        variant = backward_variant(self.variant, need_dbias, problem.deterministic)
        # Those that other lengths would take are loaded too, so that a new shape never compiles.
        for kernel in every_kernel(variant, problem.deterministic):
            cache.launcher(kernel)
        sweeps = tiling.backward_sweeps(variant, problem, self.sms)
        return BackwardPass(problem, variant, sweeps, self.sms)
