"""The Hopper path for a KV cache."""

from torch import Tensor

from flash3.cache_problem import CacheOperands, CacheProblem


class HopperCache:
    def __init__(self, problem: CacheProblem) -> None:
        self.problem = problem

    def describe(self) -> str:
        raise NotImplementedError

    def attend(
        self, operands: CacheOperands, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError
