"""What the groups that set flash3 beside one baseline have in common."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from flash3.profiling.contest import judge, refusal
from flash3.profiling.results import Comparison, Run


def attempt(group: str, case: str, trial: Callable[[], Comparison]) -> Comparison:
    """The trial's result, or the reason that it raised."""
    try:
        return trial()
    except Exception as error:  # the other cases go on
        return Comparison(group, case, refusal(error))


def judged(us: float, results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> Run:
    """A run whose error is the largest relative RMS difference. It keeps its time even if it is wrong."""
    return replace(judge(Run(), max(map(_difference, results, expected)), tolerance), us=us)


def _difference(result: Tensor, expected: Tensor) -> float:
    if result.shape != expected.shape:
        return math.inf
    error = float((result.float() - expected.float()).norm() / expected.float().norm())
    return error if math.isfinite(error) else math.inf
