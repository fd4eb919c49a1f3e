"""The `flash3 trace` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor
from typer import Argument, Option

from flash3.hopper.trace import recording
from flash3.kernels.config import Tiling
from flash3.profiling import target, tuning
from flash3.profiling.command import (
    check_case_or_load,
    check_suffix,
    file_named,
    make_folders,
    need_hopper,
    need_matplotlib,
)
from flash3.profiling.sheet import show_sheets
from flash3.profiling.timeline import Timeline
from flash3.profiling.timing import time_interleaved
from flash3.profiling.workloads import Case, Direction
from flash3.terminal import checking_arguments, failing_on


def trace(
    case: Annotated[str | None, Argument(help="A case of `flash3 bench`, or your own B,S,H,D.")] = None,
    precision: Annotated[str | None, Option(help="fp8 or int8, to trace the 8-bit kernel.")] = None,
    tiling: Annotated[str, Option(help="Changes to the table's tiling, as in pingpong=False,stages=2.")] = "",
    cta: Annotated[int, Option(min=0, help="Which CTA to show.")] = 0,
    first: Annotated[int | None, Option(min=0, help="The first step drawn.", show_default="midway")] = None,
    steps: Annotated[int, Option(min=1, help="How many steps to draw.")] = 5,
    output: Annotated[
        Path | None, Option(dir_okay=False, help="The Perfetto file.", show_default="CASE-trace.json")
    ] = None,
    load: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Draw a saved trace again; needs no GPU.")
    ] = None,
) -> None:
    """Record what each warpgroup of the forward kernel does when, as a Perfetto file and a picture."""
    need_matplotlib("trace")
    from flash3.profiling.timeline_plot import plot_timeline

    path = load or output or file_named(f"{case}-trace", ".json")
    with checking_arguments():
        check_case_or_load(case, load, output)
        check_suffix("a trace's name", path, ".json")
        timeline, notes = _run(case, precision, tiling, cta) if case else (Timeline.load(path), [])
    sheet, bounds = timeline.sheet(), timeline.steps
    show_sheets(sheet._replace(notes=[*sheet.notes, *notes]))
    start = min((len(bounds) - steps) // 2 if first is None else first, len(bounds) - 1 - steps)
    begin, end = bounds[start] if start > 0 else 0, bounds[min(max(start, 0) + steps, len(bounds) - 1)]
    with failing_on(OSError):
        make_folders(path)
        if case:
            timeline.save(path)
        plot_timeline(timeline, begin, max(end, begin + 1), path.with_suffix(".png"))
    typer.echo(f"\nThe picture is {path.with_suffix('.png')}. Open {path} at https://ui.perfetto.dev")


def _run(text: str, precision: str | None, changes: str, cta: int) -> tuple[Timeline, list[str]]:
    case, _ = target.job(text, "flash3", Direction.FORWARD)
    if not isinstance(case, Case):
        raise ValueError(f"{text} runs on a cache, whose kernel has no trace; try flash3 profile")
    variant, default = tuning.default_of(case, precision)
    tiling = replace(tuning.changed(default, changes), traced=False)
    tiling.check(variant)
    need_hopper("trace")
    log, cost = _record(case, precision, tiling)
    if cta >= len(log):
        raise ValueError(f"--cta must be below {len(log)}, the number of CTAs, got {cta}")
    title = ", ".join(
        filter(None, (case.shape, precision, changes, f"CTA {cta}", torch.cuda.get_device_name()))
    )
    notes = [
        cost,
        *["The log filled up, so the trace ends before the kernel does"] * bool(log[cta, :, -2].any()),
    ]
    return Timeline.of(title, log[cta].tolist(), tiling.stages), notes


def _record(case: Case, precision: str | None, tiling: Tiling) -> tuple[Tensor, str]:
    """The log, and a note on what tracing costs."""
    inputs = case.inputs()
    plain, traced = (
        tuning.call_of(case, inputs, x, precision) for x in (tiling, replace(tiling, traced=True))
    )

    def record() -> Tensor:
        with recording() as logs:
            traced()
        return logs[0]

    log = record()
    us = time_interleaved({"plain": plain, "traced": record, "clearing": lambda: torch.zeros_like(log)}, 3)
    return (
        record(),
        f"The call takes {us['plain']:.0f} µs, and {us['traced'] - us['clearing']:.0f} µs when traced",
    )
