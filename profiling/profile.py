"""The `flash3 profile` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flash3.profiling import capture, capture_report, nsight, target
from flash3.profiling.command import check_case_or_load, check_suffix, file_named, make_folders
from flash3.profiling.nsight import SUFFIX
from flash3.profiling.sheet import show_sheets
from flash3.profiling.workloads import Direction
from flash3.terminal import checking_arguments, failing_on


def profile(
    case: Annotated[str | None, Argument(help="A case of `flash3 bench`, or your own B,S,H,D.")] = None,
    contender: Annotated[str, Option(help="flash3, one of its forms, or a peer.")] = "flash3",
    direction: Annotated[Direction, Option("--pass", help="Which pass to profile.")] = Direction.FORWARD,
    output: Annotated[
        Path | None,
        Option(dir_okay=False, help="Where to keep the report.", show_default=f"CASE-CONTENDER-PASS{SUFFIX}"),
    ] = None,
    load: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Show a saved report or CSV; needs no GPU.")
    ] = None,
    compare: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Also show this report or CSV, and compare.")
    ] = None,
    csv: Annotated[Path | None, Option(dir_okay=False, help="Save the metrics, to load without ncu.")] = None,
) -> None:
    """Run one case under Nsight Compute, and show what limits each kernel."""
    with checking_arguments():
        check_case_or_load(case, load, output)
        check_suffix("--output", output, SUFFIX)
        check_suffix("--csv", csv, ".csv")
        if case:
            target.job(case, contender, direction)
    report = load or output or file_named(f"{case}-{contender}-{direction}", SUFFIX)
    with failing_on(nsight.NsightError, OSError, ValueError):
        other = capture.launches(nsight.export(compare)) if compare else []  # before it can be overwritten
        make_folders(output, csv)
        if case:
            command = [sys.executable, "-m", target.__name__, case, contender, direction]
            nsight.record(command, report, capture.COUNTERS, source=True)
        text = nsight.export(report)
        run = capture.launches(text)
        if csv:
            csv.write_text(capture.trimmed(text), encoding="utf-8")
    show_sheets(capture_report.kernels(str(report), run))
    if compare:
        show_sheets(capture_report.kernels(str(compare), other))
        show_sheets(capture_report.comparison([report.stem, compare.stem], run, other))
