"""The `flash3 io` command."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from typer import Option

from flash3.hopper.plan import MAX_DIM
from flash3.profiling import capture, nsight
from flash3.profiling.command import (
    INSTALL_MATPLOTLIB,
    PICTURE_SUFFIXES,
    check_suffix,
    has_matplotlib,
    make_folders,
    need_hopper,
)
from flash3.profiling.sheet import as_markdown, show_sheets
from flash3.profiling.traffic import target
from flash3.profiling.traffic.report import table
from flash3.profiling.traffic.story import METRICS, Story
from flash3.terminal import checking_arguments, failing_on

SHORTEST, LONGEST, DIM = 2**10, 2**17, 128
MAX_TOKENS = 2**20
PICTURE = Path("io.png")
NO_MATPLOTLIB = f"the plot needs matplotlib: {INSTALL_MATPLOTLIB}"


def io(
    longest: Annotated[
        int, Option(min=SHORTEST, max=MAX_TOKENS, help=f"Lengths double from {SHORTEST} up to this.")
    ] = LONGEST,
    dim: Annotated[int, Option(min=8, max=MAX_DIM, help="Head dim, a multiple of 8.")] = DIM,
    load: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Report saved figures; needs no GPU.")
    ] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the figures, kernel by kernel.")] = None,
    tables: Annotated[Path | None, Option("--markdown", dir_okay=False, help="Save the table.")] = None,
    plot: Annotated[
        Path | None, Option(dir_okay=False, help="Where to save the chart.", show_default=str(PICTURE))
    ] = None,
) -> None:
    """Measure the DRAM traffic, L2 traffic and memory of standard attention and flash3, beside a model."""
    with checking_arguments():
        if load and (longest, dim) != (LONGEST, DIM):
            raise ValueError("--load reports saved figures, so --longest and --dim do not apply")
        if dim % 8:
            raise ValueError(f"--dim must be a multiple of 8, or flash3 would copy its inputs; got {dim}")
        check_suffix("--plot", plot, *PICTURE_SUFFIXES)
        if plot and not has_matplotlib():
            raise ValueError(NO_MATPLOTLIB)
        saved = Story.load(load) if load else None
    with failing_on(nsight.NsightError, OSError, ValueError):
        make_folders(json, tables, plot)
        story = saved or _measure(longest, dim)
        _publish(story, json, tables)
        _draw(story, plot or PICTURE)


def _measure(longest: int, dim: int) -> Story:
    need_hopper("io", "--load needs no GPU.")
    lengths = [str(SHORTEST << step) for step in range((longest // SHORTEST).bit_length())]
    with TemporaryDirectory() as folder:
        outline, report = Path(folder, "story.json"), Path(folder, f"io{nsight.SUFFIX}")
        nsight.record(
            [sys.executable, "-m", target.__name__, str(outline), str(dim), *lengths], report, METRICS
        )
        return Story.load(outline).with_kernels(capture.launches(nsight.export(report)))


def _publish(story: Story, json: Path | None, tables: Path | None) -> None:
    sheet, origin = table(story), f"Measured on {story.machine}."
    show_sheets(sheet, heading=origin)
    if json:
        story.save(json)
    if tables:
        tables.write_text(as_markdown([sheet], origin), encoding="utf-8")


def _draw(story: Story, path: Path) -> None:
    if not has_matplotlib():
        typer.echo(f"No {path}, as {NO_MATPLOTLIB}", err=True)
        return
    from flash3.profiling.traffic.plot import plot_story

    plot_story(story, path)
    typer.echo(f"Saved {path}", err=True)
