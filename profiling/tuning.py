"""Compiles, checks and times forward tilings on cases that share a kernel."""

import os
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from statistics import geometric_mean
from typing import TYPE_CHECKING, Any, NamedTuple

from flash3 import dispatch
from flash3.arguments import Options
from flash3.extras import to_extras
from flash3.hopper import store
from flash3.hopper import tiling as table
from flash3.hopper.path import attention_variant
from flash3.kernels.config import Tiling, Variant
from flash3.problem import DENSE
from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT, Output, Reference
from flash3.profiling.contest import audit, bind, refusal
from flash3.profiling.peers import ours, ours_quantized
from flash3.profiling.results import Run
from flash3.profiling.timing import time_interleaved
from flash3.profiling.workloads import Case, Direction, Inputs

if TYPE_CHECKING:
    from flash3.hopper.compiler import Kernel

WORKERS = min(os.cpu_count() or 1, 16)
FINALISTS = 4
HEAT, FINAL = (3, 5), (11, 20)  # samples, and the milliseconds of one


class Entry(NamedTuple):
    us: list[float]  # on each case
    error: float  # the largest


Standings = dict[Tiling, Entry]  # fastest first, by the geometric mean
Call = Callable[[], Output]


def default_of(case: Case, precision: str | None = None) -> tuple[Variant, Tiling]:
    """The kernel that the case gets with no `tiling=`. Needs no GPU."""
    q, k, v, *_, terms = replace(case, lengths=(1,) * len(case.lengths), ragged=False).inputs("cpu")
    softcap, dropout_p = terms.pop("softcap", 0.0), terms.pop("dropout_p", 0.0)
    options = Options(None, case.causal, case.window, False, None, precision, 0, softcap, dropout_p)
    problem = dispatch.plan(q, k, v, DENSE, options, to_extras(**terms)).problem
    variant = attention_variant(problem)
    return variant, table.forward_tiling(variant, problem.sliding)


def common_default(cases: Sequence[Case], precision: str | None) -> tuple[Variant, Tiling]:
    first, *others = (default_of(case, precision) for case in cases)
    for case, other in zip(cases[1:], others, strict=True):
        if other != first:
            raise ValueError(
                f"{cases[0].name} and {case.name} take different kernels; "
                "cases must agree in head dims, options and whether a window slides"
            )
    return first


def changed(tiling: Tiling, changes: str) -> Tiling:
    """With the fields that a text such as "pingpong=False,stages=2" gives."""
    for change in filter(None, changes.split(",")):
        name, _, text = (word.strip() for word in change.partition("="))
        if name not in vars(tiling):
            raise ValueError(f"a Tiling has no field {name!r}; choose from {', '.join(vars(tiling))}")
        switch = isinstance(getattr(tiling, name), bool)
        if not (text.lower() in ("true", "false") if switch else text.isdecimal()):
            raise ValueError(f"{name} takes {'True or False' if switch else 'an integer'}, got {text!r}")
        field: dict[str, Any] = {name: text.lower() == "true" if switch else int(text)}
        tiling = replace(tiling, **field)
    return tiling


def call_of(case: Case, inputs: Inputs, tiling: Tiling | None, precision: str | None = None) -> Call:
    """The public forward call. In 8 bits its operands are quantised beforehand."""
    attend = (
        ours_quantized(case, inputs, precision, tiling=tiling)
        if precision
        else ours(case, inputs, tiling=tiling)
    )
    return bind(attend, case, inputs, Direction.FORWARD)


def spelled(tiling: Tiling) -> str:
    """As source code, without the fields that have their default."""
    given = ((field, getattr(tiling, field.name)) for field in fields(tiling))
    return f"flash3.Tiling({', '.join(f'{field.name}={x}' for field, x in given if x != field.default)})"


def compile_all(kernels: Sequence[tuple[Variant, Tiling]], workers: int) -> dict[Tiling, Run]:
    """Fills the disk cache with forward kernels, and returns a note for each tiling that did not compile."""
    from flash3.hopper import pool
    from flash3.kernels.forward.kernel import Forward

    store.check_writable()
    with pool.filling((Forward(*kernel) for kernel in kernels), _compile, workers) as (missing, notes):
        return {kernel.tiling: Run(note=note) for kernel, note in zip(missing, notes, strict=True) if note}


def race(
    cases: Sequence[Case], tilings: Sequence[Tiling], default: Tiling, precision: str | None
) -> tuple[Standings, Standings, dict[Tiling, Run]]:
    """A heat, a longer final between its fastest and the default, and a note for each tiling that failed.

    The fastest of many noisy times is likely a lucky one, so the final's are measured afresh.
    """
    inputs = [case.inputs() for case in cases]
    calls = {  # the default goes unnamed, as a call then may narrow its tiles
        x: [
            call_of(*each, None if x == default else x, precision) for each in zip(cases, inputs, strict=True)
        ]
        for x in tilings
    }
    references = [Reference(*each, Direction.FORWARD) for each in zip(cases, inputs, strict=True)]
    audits = {x: _worst_audit(calls[x], cases, references, precision) for x in tilings}

    def timed(entrants: Sequence[Tiling], samples: int, sample_ms: float) -> Standings:
        by_case = [
            time_interleaved({spelled(x): calls[x][i] for x in entrants}, samples, sample_ms)
            for i in range(len(cases))
        ]
        entries = {x: Entry([times[spelled(x)] for times in by_case], audits[x].error or 0) for x in entrants}
        return dict(sorted(entries.items(), key=lambda item: geometric_mean(item[1].us)))

    heat = timed([x for x in tilings if not audits[x].note], *HEAT)
    final = timed([x for place, x in enumerate(heat) if place < FINALISTS or x == default], *FINAL)
    return heat, final, {x: run for x, run in audits.items() if run.note}


def _worst_audit(
    calls: Sequence[Call], cases: Sequence[Case], references: Sequence[Reference], precision: str | None
) -> Run:
    tolerance = TOLERANCE_8BIT if precision else TOLERANCE
    try:
        runs = [audit(*each, tolerance) for each in zip(calls, cases, references, strict=True)]
    except Exception as error:
        return refusal(error)
    return max(runs, key=lambda run: (run.wrong, run.error or 0))


def _compile(kernel: "Kernel") -> str:
    """A failure comes back as text, because the DSL's exceptions need not survive pickling."""
    from flash3.hopper import cache

    try:
        cache.add(kernel)
    except Exception as error:
        return f"did not compile: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return ""
