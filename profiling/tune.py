"""The `flash3 tune` command."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import geometric_mean
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from flash3.hopper import store
from flash3.kernels.config import Tiling
from flash3.profiling import tuning
from flash3.profiling.command import need_hopper
from flash3.profiling.neighbours import neighbourhood
from flash3.profiling.selection import parse_shape, select
from flash3.profiling.sheet import Sheet, show_sheets
from flash3.profiling.workloads import Case, Direction
from flash3.terminal import checking_arguments, failing_on, failure


def tune(
    shapes: Annotated[
        list[str], Argument(help="B,S,H,D, where H may be H/Hkv and D D/Dv; or benchmark cases.")
    ],
    causal: Annotated[bool, Option("--causal", help="Make the shapes causal.")] = False,
    window: Annotated[tuple[int, int], Option(min=-1, help="Their left and right window.")] = (-1, -1),
    fp16: Annotated[bool, Option("--fp16", help="Use FP16 inputs instead of BF16.")] = False,
    precision: Annotated[str | None, Option(help="fp8 or int8, to tune the 8-bit kernel.")] = None,
    budget: Annotated[int, Option(min=1, help="How many tilings to try, the default included.")] = 48,
    workers: Annotated[int, Option(min=1, help="Processes that compile.")] = tuning.WORKERS,
) -> None:
    """Search the forward tilings for some shapes, and print the fastest as `tiling=` takes it."""
    with checking_arguments():
        cases = [case for text in shapes for case in _cases(text, causal, window)]
        cases = [replace(case, dtype=torch.float16) if fp16 else case for case in dict.fromkeys(cases)]
        variant, default = tuning.common_default(cases, precision)
    need_hopper("tune")
    tilings = list(islice(neighbourhood(default, variant), budget))
    typer.echo(f"Compiling, checking and timing {len(tilings)} tilings", err=True)
    with failing_on(ImportError, OSError, RuntimeError, prefix=f"Cannot fill {store.directory()}: "):
        failed = tuning.compile_all([(variant, tiling) for tiling in tilings], workers)
    heat, final, wrong = tuning.race(cases, [x for x in tilings if x not in failed], default, precision)
    notes = [f"{tuning.spelled(tiling)}: {run.note}" for tiling, run in (wrong | failed).items()]
    title = cases[0].shape if len(cases) == 1 else f"the geometric mean of {len(cases)} cases"
    show_sheets(_ranking(f"Forward, {title}", cases, heat, default, notes))
    if not final:
        raise failure("No tiling gave a right answer.")
    show_sheets(_ranking("The fastest, timed again", cases, final, default, []))
    typer.echo(f"\ntiling={tuning.spelled(next(iter(final)))}")


def _cases(text: str, causal: bool, window: tuple[int, int]) -> Iterator[Case]:
    for case in [replace(parse_shape(text), causal=causal, window=window)] if "," in text else select(text):
        if not isinstance(case, Case) or case.terms.dropout_p or Direction.FORWARD not in case.directions:
            raise ValueError(f"tune takes forward passes with no cache and no dropout; got {case.name}")
        yield case


def _ranking(
    title: str, cases: Sequence[Case], standings: tuning.Standings, default: Tiling, notes: list[str]
) -> Sheet:
    flops, rows = geometric_mean(case.flops(Direction.FORWARD) for case in cases), []
    for tiling, (times, error) in standings.items():
        us, speed_ups = geometric_mean(times), ["-", "-"]
        if default in standings:
            ratios = [a / b for a, b in zip(standings[default].us, times, strict=True)]
            speed_ups = [f"{geometric_mean(ratios):.3f}", f"{min(ratios):.3f}"]
        name = tuning.spelled(tiling) + " (default)" * (tiling == default)
        rows.append([name, f"{us:.1f}", f"{flops / us / 1e6:.0f}", *speed_ups, f"{error:.2%}"])
    return Sheet(title, ["Tiling", "µs", "TFLOP/s", "Speed-up", "At worst", "Error"], rows, notes)
