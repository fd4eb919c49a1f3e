"""A Report as tables, for the terminal and for Markdown."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from flash3.profiling.results import Report, Result, Run, is_ours, score
from flash3.profiling.workloads import EIGHT_BIT

FP8_PEER = "fa3-fp8"


class Sheet(NamedTuple):
    """A table of text whose first column is a label."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()


def sheets(report: Report) -> Iterator[Sheet]:
    for (direction, group), results in report.sections().items():
        yield _cases(f"{direction.capitalize()}, {group}", results)
        if group == EIGHT_BIT:
            yield from _eight_bit_ratios(results)
    if report.host_us:
        rows = [[name, f"{us:.1f}"] for name, us in report.host_us.items()]
        yield Sheet("Host time of a small eager call", ["Contender", "µs"], rows)
    if report.first_call_s:
        rows = [[name, f"{s['cold']:.2f}", f"{s['cached']:.3f}"] for name, s in report.first_call_s.items()]
        yield Sheet("First call of a variant", ["Pass", "Cold, s", "From the disk cache, s"], rows)
    if score(report.results):
        yield _summary(report)


def show(report: Report, console: Console) -> None:
    console.print(report.machine, highlight=False)
    for sheet in sheets(report):
        show_sheet(sheet, console)


def show_sheet(sheet: Sheet, console: Console) -> None:
    numbers = (Column(name, justify="right", overflow="fold") for name in sheet.header[1:])
    label = Column(sheet.header[0], overflow="fold")
    table = Table(label, *numbers, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in sheet.rows:
        table.add_row(*(Text(cell, "bold red" if cell == "wrong" else "") for cell in row))
    console.print(
        Text(f"\n{sheet.title}", "bold"),
        table,
        *(Text(f" {note}", "dim") for note in sheet.notes),
        sep="\n",
    )


def markdown(report: Report) -> str:
    lines = [f"Measured on {report.machine}."]
    for sheet in sheets(report):
        alignment = [":--", *["--:"] * len(sheet.header[1:])]
        lines += ["", f"### {sheet.title}", ""]
        lines += [f"| {' | '.join(row)} |" for row in (sheet.header, alignment, *sheet.rows)]
        if sheet.notes:
            lines += ["", *(f"- {note}" for note in sheet.notes)]
    return "\n".join(lines) + "\n"


def one_line(result: Result) -> str:
    times = ", ".join(f"{name} {_time(run)}" for name, run in result.runs.items())
    ratio = f"; ratio {result.ratio:.2f}" if result.ratio else ""
    return f"{result.direction} {result.case}: {times} µs{ratio}"


def _cases(title: str, results: Sequence[Result]) -> Sheet:
    names = list(dict.fromkeys(name for result in results for name in result.runs))
    header = [
        "Case",
        *(f"{name} µs" for name in names),
        "Ratio",
        "To",
        "TFLOP/s",
        "Of floor",
        "MiB",
        "Peer MiB",
    ]
    rows = [
        [result.case, *(_time(result.runs.get(name)) for name in names), *_standing(result)]
        for result in results
    ]
    notes = (f"{name}: {run.note}" for result in results for name, run in result.runs.items() if run.note)
    return Sheet(title, header, rows, sorted(set(notes)))


def _eight_bit_ratios(results: Sequence[Result]) -> Iterator[Sheet]:
    names = dict.fromkeys(name for result in results for name in result.times)
    forms, peers = [name for name in names if is_ours(name)], {name for name in names if not is_ours(name)}
    sets = {result.case: [result] for result in results}
    for result in results:
        sets.setdefault("Geometric mean, " + re.sub(r".*, (D[\d/]+).*", r"\1", result.shape), []).append(
            result
        )
    sets["Geometric mean"] = list(results)
    for title, rivals in ((FP8_PEER, peers & {FP8_PEER}), ("The fastest 16-bit peer", peers - {FP8_PEER})):
        if rivals:
            rows = [[label, *(_ratio(each, form, rivals) for form in forms)] for label, each in sets.items()]
            yield Sheet(f"{title}'s time over that of each form of flash3", ["Case", *forms], rows)


def _ratio(results: Sequence[Result], name: str, rivals: set[str]) -> str:
    ratios = [
        min(times[rival] for rival in rivals & times.keys()) / times[name]
        for times in (result.times for result in results)
        if name in times and rivals & times.keys()
    ]
    return f"{geometric_mean(ratios):.2f}" if len(ratios) == len(results) else "-"


def _time(run: Run | None) -> str:
    if run is None or run.us is None:
        return "wrong" if run and run.wrong else "-"
    return f"{run.us:.1f}" if run.us < 1000 else f"{run.us:.0f}"


def _standing(result: Result) -> list[str]:
    us, peer = result.times.get(result.subject), result.fastest_peer
    return [
        f"{result.ratio:.2f}" if result.ratio else "-",
        peer or "-",
        f"{result.tflops(result.subject):.0f}" if us else "-",
        f"{result.floor_us / us:.0%}" if us else "-",
        f"{result.runs[result.subject].peak_bytes / 2**20:.0f}" if us else "-",
        f"{result.runs[peer].peak_bytes / 2**20:.0f}" if peer else "-",
    ]


def _summary(report: Report) -> Sheet:
    rows = []
    for (direction, group), results in report.sections().items():
        if ratios := score(results):
            mean, worst, counted = (
                f"{ratios.mean:.2f}",
                f"{ratios.worst:.2f}",
                f"{ratios.cases} of {len(results)}",
            )
            rows.append([f"{direction} {group}", mean, worst, ratios.worst_case, counted])
    header = ["Group", "Geometric mean", "Worst", "Worst case", "Cases"]
    return Sheet("Fastest peer's time over flash3's", header, rows)
