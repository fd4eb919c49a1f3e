"""The buffer in which the backward pass sums a bias's gradient over its broadcast axes."""

import torch
from torch import Tensor

from flash3.hopper.plan import ceil_div
from flash3.portable.sequences import Sequences
from flash3.problem import Lengths, Problem

FIXED_TOP = 2.0**62


class BiasGradient:
    """Keys go in pairs. Sums of floats depend on their order, so deterministic ones are in fixed point."""

    def __init__(self, bias: Tensor, unit: Tensor | None) -> None:
        self.bias, self.unit = bias, unit
        shape = (*bias.shape[:-1], ceil_div(bias.shape[-1], 2), 2)
        self.buffer = bias.new_zeros(shape, dtype=torch.float32 if unit is None else torch.int64)

    def result(self, dq: Tensor) -> Tensor:
        keys = self.bias.shape[-1]
        total: Tensor = self.buffer.sum(-1) if keys == 1 else self.buffer.flatten(-2)[..., :keys]
        if self.unit is not None:  # integers have no NaN, but dq has one if any dS was
            total = total / self.unit.masked_fill(dq.isnan().any(), torch.nan)
        return total.to(self.bias.dtype).contiguous()


def fixed_point_unit(
    problem: Problem,
    lengths: Lengths,
    bias: Tensor,
    dout: Tensor,
    v: Tensor,
    out: Tensor,
    dlse: Tensor | None,
) -> Tensor:
    """What 1 becomes, so that no sum overflows: |dS| <= |dO . V| / (1 - p) + |dO . O| + |dLSE|."""

    def largest(x: Tensor, used: Tensor | None) -> Tensor:
        """Padding may hold anything, and is never summed."""
        norms = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).nan_to_num_(0, 0)
        return torch.amax(norms if used is None else norms.flatten(0, -2) * used[:, None])

    all_queries = lengths.cu_seqlens_q is None and lengths.seqused_q is None
    all_keys = lengths.cu_seqlens_k is None and lengths.seqused_k is None
    queries = None if all_queries else Sequences.of_queries(problem, lengths).is_used
    keys = None if all_keys else Sequences.of_keys(problem, lengths).is_used
    bound = largest(dout, queries) * (largest(v, keys) / (1 - problem.dropout) + largest(out, queries))
    if dlse is not None:
        bound += largest(dlse.mT[..., None], queries)
    terms_of_a_sum = problem.batch * problem.heads * problem.rows_q * problem.rows_k // bias.numel()
    return torch.clamp(FIXED_TOP / terms_of_a_sum / bound, max=2.0**126)
