"""Lists the kernels that the paths load for a problem, at any lengths and under any window."""

from collections.abc import Iterable, Iterator

from flash3.cache_problem import CacheProblem
from flash3.hopper import append, backward, quantiser, tiling
from flash3.hopper.compiler import Kernel
from flash3.hopper.path import attention_variant, backward_variant
from flash3.hopper.serving_path import serving_variant
from flash3.kernels.forward.kernel import Forward
from flash3.kernels.serving.kernel import Serving
from flash3.kernels.summary import Summary
from flash3.problem import Problem


def kernels_for(
    problems: Iterable[Problem | CacheProblem], forward: bool = True, backward: bool = True
) -> list[Kernel]:
    """Each once. The passes do not apply to a cache. An 8-bit backward pass also needs the 16-bit one."""
    kernels: list[Kernel] = []
    for problem in problems:
        if isinstance(problem, CacheProblem):
            kernels += _serving(problem)
            continue
        kernels += _forward(problem) if forward else ()
        kernels += _backward(problem) if backward else ()
        kernels += [Summary()] if attention_variant(problem).features.mask == "bool" else ()
    return list(dict.fromkeys(kernels))


def _forward(problem: Problem) -> Iterator[Kernel]:
    variant = attention_variant(problem)
    if problem.is_8bit:
        yield from quantiser.kernels_of(variant, problem.recipe, restores=False)
    for sliding in (False, True):
        yield Forward(variant, tiling.forward_tiling(variant, sliding))


def _backward(problem: Problem) -> Iterator[Kernel]:
    variant = attention_variant(problem)
    if problem.recipe is not None:
        yield from quantiser.kernels_of(variant, problem.recipe, restores=True)
    if problem.is_8bit:
        return
    for need_dbias in (False, True) if variant.features.bias else (False,):
        for deterministic in (False, True):
            yield from backward.every_kernel(
                backward_variant(variant, need_dbias, deterministic), deterministic
            )


def _serving(problem: CacheProblem) -> list[Kernel]:
    variant = serving_variant(problem)
    return [
        append.kernel_of(problem),
        *(Serving(variant, x) for x in tiling.serving_tilings(variant).values()),
    ]
