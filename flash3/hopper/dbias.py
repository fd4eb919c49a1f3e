"""The buffer in which the backward pass sums a bias's gradient over the axes that the bias is broadcast along."""

import torch
from torch import Tensor

from flash3.hopper.plan import ceil_div
from flash3.problem import Problem

FIXED_TOP = 2.0**62


def terms_of_each_sum(problem: Problem, bias: Tensor) -> int:
    return problem.batch * problem.heads * problem.rows_q * problem.rows_k // bias.numel()


class BiasGradient:
    """Keys go in pairs. Atomic sums of floats depend on their order, so deterministic ones are in fixed point."""

    def __init__(self, bias: Tensor, unit: Tensor | None) -> None:
        self.bias, self.unit = bias, unit
        shape = (*bias.shape[:-1], ceil_div(bias.shape[-1], 2), 2)
        self.buffer = bias.new_zeros(shape, dtype=torch.float32 if unit is None else torch.int64)

    def result(self) -> Tensor:
        keys = self.bias.shape[-1]
        total = self.buffer.sum(-1) if keys == 1 else self.buffer.flatten(-2)[..., :keys]
        total = total if self.unit is None else total / self.unit
        return total.to(self.bias.dtype).contiguous()


def fixed_point_unit(problem: Problem, bias: Tensor, dout: Tensor, v: Tensor, out: Tensor, dlse: Tensor | None) -> Tensor:
    """What 1 becomes, so that no sum overflows: |dS| <= |dO . V| / (1 - p) + |dO . O| + |dLSE|."""

    def largest(x: Tensor) -> Tensor:
        """Padding may hold NaN, and is never summed."""
        return torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).nan_to_num_(0, 0).amax()

    bound = largest(dout) * (largest(v) / (1 - problem.dropout) + largest(out))
    if dlse is not None:
        bound += largest(dlse[..., None])
    return (FIXED_TOP / terms_of_each_sum(problem, bias) / bound).clamp_(max=2.0**126)
