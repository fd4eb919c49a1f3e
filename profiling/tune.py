"""The `flash3 tune` command."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from flash3.hopper import store
from flash3.profiling import tuning
from flash3.profiling.command import need_hopper
from flash3.profiling.neighbours import neighbourhood
from flash3.profiling.results import Run
from flash3.profiling.selection import parse_shape
from flash3.profiling.sheet import Sheet, show_sheets
from flash3.profiling.workloads import Case, Direction
from flash3.terminal import checking_arguments, failing_on, failure


def tune(
    shape: Annotated[str, Argument(help="B,S,H,D; H may be H/Hkv and D D/Dv.")],
    causal: Annotated[bool, Option("--causal", help="Make it causal.")] = False,
    window: Annotated[tuple[int, int], Option(min=-1, help="Its left and right window.")] = (-1, -1),
    fp16: Annotated[bool, Option("--fp16", help="Use FP16 inputs instead of BF16.")] = False,
    precision: Annotated[str | None, Option(help="fp8 or int8, to tune the 8-bit kernel.")] = None,
    budget: Annotated[int, Option(min=1, help="How many tilings to try, the default included.")] = 48,
    workers: Annotated[int, Option(min=1, help="Processes that compile.")] = tuning.WORKERS,
) -> None:
    """Search the forward tilings for a shape, and print the fastest as `tiling=` takes it."""
    with checking_arguments():
        case = replace(parse_shape(shape), causal=causal, window=window)
        case = replace(case, dtype=torch.float16) if fp16 else case
        variant, default = tuning.default_of(case, precision)
    need_hopper("tune")
    tilings = list(islice(neighbourhood(default, variant), budget))
    typer.echo(f"Compiling, checking and timing {len(tilings)} tilings", err=True)
    with failing_on(ImportError, OSError, RuntimeError, prefix=f"Cannot fill {store.directory()}: "):
        failed = tuning.compile_all([(variant, tiling) for tiling in tilings], workers)
    runs, final = tuning.race(case, [x for x in tilings if x not in failed], default, precision)
    runs |= {tuning.spelled(tiling): run for tiling, run in failed.items()}
    show_sheets(_ranking(f"Forward, {case.shape}", case, runs, tuning.spelled(default)))
    if not final:
        raise failure("No tiling gave a right answer.")
    show_sheets(_ranking("The fastest, timed again", case, final, tuning.spelled(default)))
    typer.echo(f"\ntiling={next(iter(final))}")


def _ranking(title: str, case: Case, runs: Mapping[str, Run], default: str) -> Sheet:
    flops, baseline = case.flops(Direction.FORWARD), runs.get(default, Run()).us
    rows = [
        [
            name + " (default)" * (name == default),
            f"{run.us:.1f}",
            f"{flops / run.us / 1e6:.0f}",
            f"{baseline / run.us:.3f}" if baseline else "-",
            f"{run.error:.2%}",
        ]
        for name, run in runs.items()
        if run.us
    ]
    notes = [f"{name}: {run.note}" for name, run in runs.items() if run.note]
    return Sheet(title, ["Tiling", "µs", "TFLOP/s", "Speed-up", "Error"], rows, notes)
