"""The `flash3 ablate` command."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from flash3.profiling import ablation, tuning
from flash3.profiling.ablation import PAPER, PAPER_SHAPE, Ablation
from flash3.profiling.command import (
    PICTURE_SUFFIXES,
    check_suffix,
    make_folders,
    need_hopper,
    need_matplotlib,
)
from flash3.profiling.selection import parse_shape
from flash3.profiling.sheet import Sheet, as_markdown, show_sheets
from flash3.terminal import checking_arguments, failing_on

SHAPE = "4,8448,16,128"


def ablate(
    shape: Annotated[str, Argument(help="B,S,H,D; by default the FA3 paper's.")] = SHAPE,
    causal: Annotated[bool, Option("--causal", help="Make it causal.")] = False,
    bf16: Annotated[bool, Option("--bf16", help="Use BF16 inputs instead of the paper's FP16.")] = False,
    workers: Annotated[int, Option(min=1, help="Processes that compile.")] = tuning.WORKERS,
    load: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Report saved results; needs no GPU.")
    ] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the results and their tilings.")] = None,
    tables: Annotated[Path | None, Option("--markdown", dir_okay=False, help="Save the tables.")] = None,
    plot: Annotated[Path, Option(dir_okay=False, help="Where to save the chart.")] = Path("ablation.png"),
) -> None:
    """Time the forward pass up the family's history, one switch of the kernel at a time."""
    with checking_arguments():
        if load and (shape != SHAPE or causal or bf16):
            raise ValueError("--load reports saved results and measures nothing")
        check_suffix("--plot", plot, *PICTURE_SUFFIXES)
        case = replace(parse_shape(shape), causal=causal, dtype=torch.bfloat16 if bf16 else torch.float16)
        tuning.default_of(case)  # refuses head dims that no kernel has
        saved = Ablation.load(load) if load else None
    need_matplotlib("ablate")
    from flash3.profiling.ablation_plot import plot_ablation

    if not saved:
        need_hopper("ablate")
    with failing_on(OSError):
        make_folders(json, tables, plot)
        found = saved or ablation.measure(case, workers)
        _publish(found, json, tables)
        plot_ablation(found, plot)
    typer.echo(f"Saved {plot}", err=True)
    if any(row.run.wrong for row in found.rows):
        raise typer.Exit(1)


def _publish(found: Ablation, json: Path | None, tables: Path | None) -> None:
    sheets = [_history(found), _paper(found)]
    show_sheets(*sheets)
    if json:
        found.save(json)
    if tables:
        tables.write_text(as_markdown(sheets), encoding="utf-8")


def _history(found: Ablation) -> Sheet:
    speeds = found.tflops
    rows = [
        [
            row.name,
            f"{row.run.us:.0f}",
            f"{speeds[row.name]:.0f}",
            f"{speeds[row.name] / speeds[row.base]:.3f}" if row.base in speeds else "-",
            row.base or "-",
            f"{row.run.error:.2%}",
        ]
        for row in found.rows
        if row.run.us and row.name not in PAPER
    ]
    notes = [f"{row.name}: {row.run.note}" for row in found.rows if row.run.note]
    header = ["Technique", "µs", "TFLOP/s", "Speed-up", "Over", "Error"]
    return Sheet(f"Forward, {found.shape}, on {found.machine}", header, rows, notes)


def _paper(found: Ablation) -> Sheet:
    ours = {name: f"{speed:.0f}" for name, speed in found.tflops.items()}
    rows = [[name, ours.get(name, "-"), str(theirs)] for name, (_, theirs) in PAPER.items()]
    note = f"The paper's figures are as published, for {PAPER_SHAPE}, on its own card"
    return Sheet("The FlashAttention-3 paper's ablation", ["TFLOP/s", "flash3", "Paper"], rows, [note])
