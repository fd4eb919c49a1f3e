"""Compiles, checks and times forward tilings on one case."""

import multiprocessing
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import fields, replace

import torch

from flash3.arguments import Options, to_lengths, to_problem
from flash3.hopper import tiling as table
from flash3.hopper.path import attention_variant
from flash3.kernels.config import Tiling, Variant
from flash3.profiling.check import TOLERANCE, Reference
from flash3.profiling.contest import audit, bind, refusal
from flash3.profiling.peers import ours
from flash3.profiling.results import Run
from flash3.profiling.timing import time_interleaved
from flash3.profiling.workloads import Case, Direction

FINALISTS = 4
FINAL_SAMPLES = 11


def default_of(case: Case) -> tuple[Variant, Tiling]:
    """The kernel that the case gets with no `tiling=`. Needs no GPU."""
    q, k, v = (
        torch.empty(len(case.lengths), case.longest, *head, dtype=case.dtype, device="meta")
        for head in ((case.heads, case.dim), (case.heads_kv, case.dim), (case.heads_kv, case.dim_v))
    )
    options = Options(None, case.causal, case.window, deterministic=False, tiling=None)
    problem = to_problem(q, k, v, to_lengths(k, None, None, None, None), options)
    variant = attention_variant(problem)
    return variant, table.forward_tiling(variant, problem.sliding)


def spelled(tiling: Tiling) -> str:
    """As source code, without the fields that have their default."""
    given = ((field, getattr(tiling, field.name)) for field in fields(tiling))
    return f"flash3.Tiling({', '.join(f'{field.name}={x}' for field, x in given if x != field.default)})"


def compile_all(variant: Variant, tilings: Sequence[Tiling], workers: int) -> dict[Tiling, Run]:
    """Fills the disk cache, and returns a note for each tiling that did not compile."""
    from flash3.hopper import cache
    from flash3.kernels.forward.kernel import Forward

    missing = [tiling for tiling in tilings if not cache.holds(Forward(variant, tiling))]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = {tiling: pool.submit(_compile, variant, tiling) for tiling in missing}
    return {tiling: Run(note=note) for tiling, future in futures.items() if (note := future.result())}


def race(case: Case, tilings: Sequence[Tiling], default: Tiling) -> tuple[dict[str, Run], dict[str, Run]]:
    """All tilings' runs by spelling, and those of a longer final between the fastest and the default.

    The fastest of many noisy times is likely a lucky one, so the final's are measured afresh.
    """
    inputs = case.inputs()
    reference = Reference(case, inputs, Direction.FORWARD)
    calls = {spelled(x): bind(ours(case, inputs, tiling=x), case, inputs, Direction.FORWARD) for x in tilings}
    runs: dict[str, Run] = {}
    for name, call in calls.items():
        try:
            runs[name] = audit(call, case, reference, TOLERANCE)
        except Exception as error:
            runs[name] = refusal(error)

    def timed(names: Sequence[str], samples: int) -> dict[str, Run]:
        times = time_interleaved({name: calls[name] for name in names}, samples)
        return ranked({name: replace(runs[name], us=us) for name, us in times.items()})

    heat = timed([name for name, run in runs.items() if not run.note], samples=3)
    finalists = [name for place, name in enumerate(heat) if place < FINALISTS or name == spelled(default)]
    return ranked(runs | heat), timed(finalists, FINAL_SAMPLES)


def ranked(runs: Mapping[str, Run]) -> dict[str, Run]:
    return dict(sorted(runs.items(), key=lambda entry: (entry[1].us is None, entry[1].us or 0)))


def _compile(variant: Variant, tiling: Tiling) -> str:
    """A failure comes back as text, because the DSL's exceptions need not survive pickling."""
    from flash3.hopper import cache
    from flash3.kernels.forward.kernel import Forward

    try:
        cache.add(Forward(variant, tiling))
    except Exception as error:
        return f"did not compile: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return ""
