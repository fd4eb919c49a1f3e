"""A Report as tables, for the terminal and for Markdown."""

import re
from collections.abc import Iterator, Sequence

from flash3.profiling.results import INTERFACES, TRANSFORMERS, Comparison, Report, Result, Run, is_ours, score
from flash3.profiling.serving.summary import bandwidth_share, serving_summary
from flash3.profiling.sheet import Sheet, as_markdown, mean_cell, show_sheets
from flash3.profiling.terms import PLAIN
from flash3.profiling.workloads import CASES, EIGHT_BIT, Direction

FP8_PEER = "fa3-fp8"
COMPARISON_HEADINGS = {
    TRANSFORMERS: ("A 1B Llama in transformers", "cute_fa3 ms", "sdpa ms", "Ratio", "Difference"),
    INTERFACES: (
        "Each interface beside the direct call",
        *("GPU µs", "Direct GPU µs", "Over direct", "±"),
        *("Host µs", "Direct host µs", "Added µs", "Difference"),
    ),
}


def sheets(report: Report) -> Iterator[Sheet]:
    for (stage, series), results in report.sections().items():
        yield _cases(f"{stage.capitalize()}, {series}", results)
        if results[0].group == EIGHT_BIT:
            yield from _eight_bit_ratios(results)
    yield from _terms_summary(report.results)
    yield from serving_summary(report.results)
    yield from _comparisons(report.comparisons)
    if report.host_us:
        rows = [[name, f"{us:.1f}"] for name, us in report.host_us.items()]
        yield Sheet("Host time of a small eager call", ["Contender", "µs"], rows)
    if report.first_call_s:
        rows = [[name, f"{s['cold']:.2f}", f"{s['cached']:.3f}"] for name, s in report.first_call_s.items()]
        yield Sheet("First call of a variant", ["Pass", "Cold, s", "From the disk cache, s"], rows)
    if score(report.results):
        yield _summary(report)


def show(report: Report) -> None:
    show_sheets(*sheets(report), heading=report.machine)


def markdown(report: Report) -> str:
    return as_markdown(sheets(report), f"Measured on {report.machine}.")


def one_line(result: Result) -> str:
    times = ", ".join(f"{name} {_time(run)}" for name, run in result.runs.items())
    ratio = f"; ratio {result.ratio:.2f}" if result.ratio else ""
    return f"{result.stage} {_label(result)}: {times} µs{ratio}"


def _label(result: Result) -> str:
    """The case's name, and the shape of a drawn one."""
    return result.marked(result.case if result.seed is None else f"{result.case} ({result.shape})")


def _cases(title: str, results: Sequence[Result]) -> Sheet:
    names = list(dict.fromkeys(name for result in results for name in result.runs))
    standings = [_standing(result) for result in results]
    header = ["Case", *(f"{name} µs" for name in names), *standings[0]]
    rows = [
        [_label(result), *(_time(result.runs.get(name)) for name in names), *standing.values()]
        for result, standing in zip(results, standings, strict=True)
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
            heading = results[0].marked(f"{title}'s time over that of each form of flash3")
            yield Sheet(heading, ["Case", *forms], rows)


def _ratio(results: Sequence[Result], name: str, rivals: set[str]) -> str:
    return mean_cell([result.ratio_of(name, rivals) for result in results])


def _time(run: Run | None) -> str:
    if run is None or run.us is None:
        return "wrong" if run and run.wrong else "-"
    return f"{run.us:.1f}" if run.us < 1000 else f"{run.us:.0f}"


def _standing(result: Result) -> dict[str, str]:
    """The cells that follow the times, by heading."""
    name, peer = result.subject, result.fastest_peer
    us = result.times.get(name)
    cells = {"Ratio": mean_cell([result.ratio]), "To": peer or "-"}
    if result.read_bytes:
        cells["Read TB/s"] = f"{result.read_rate(name) / 1e12:.2f}" if us else "-"
        cells["Of bandwidth"] = bandwidth_share(result)
    return cells | {
        "TFLOP/s": f"{result.tflops(name):.0f}" if us else "-",
        "Of floor": f"{result.floor_us / us:.0%}" if us else "-",
        "MiB": f"{result.runs[name].peak_bytes / 2**20:.0f}" if us else "-",
        "Peer MiB": f"{result.runs[peer].peak_bytes / 2**20:.0f}" if peer else "-",
    }


def _comparisons(comparisons: Sequence[Comparison]) -> Iterator[Sheet]:
    for group, (title, *headings) in COMPARISON_HEADINGS.items():
        if found := [each for each in comparisons if each.group == group]:
            rows = [[each.case, *(_figures(each) or ["-"] * len(headings))] for each in found]
            notes = [f"{each.case}: {each.run.note}" for each in found if each.run.note]
            yield Sheet(title, ["Case", *headings], rows, notes)


def _figures(each: Comparison) -> list[str]:
    """The cells under the group's headings, or none for a case that raised."""
    us, baseline = each.run.us, each.baseline_us
    if us is None or baseline is None:
        return []
    difference = "wrong" if each.run.wrong else f"{each.run.error:.2g}"
    if each.host_us is None or each.baseline_host_us is None:
        return [f"{us / 1e3:.1f}", f"{baseline / 1e3:.1f}", f"{baseline / us:.2f}", difference]
    host = (each.host_us, each.baseline_host_us, each.host_us - each.baseline_host_us)
    ratio = (f"{us / baseline:.3f}", "-" if each.margin is None else f"{each.margin:.3f}")
    return [f"{us:.0f}", f"{baseline:.0f}", *ratio, *(f"{x:.1f}" for x in host), difference]


def _has_terms(result: Result) -> bool:
    return result.case in CASES and CASES[result.case].terms != PLAIN


def _terms_summary(results: Sequence[Result]) -> Iterator[Sheet]:
    """Both passes of each case with terms, side by side."""
    found = {(_label(each), each.direction): _standing(each) for each in results if _has_terms(each)}
    rows = [
        [case, *(found.get((case, way), {}).get(cell, "-") for way in Direction for cell in ("Ratio", "To"))]
        for case in dict.fromkeys(case for case, _ in found)
    ]
    if rows:
        note = "A ratio is the fastest peer's time over flash3's."
        yield Sheet("Masks, biases and dropout", ["Case", "Forward", "To", "Backward", "To"], rows, [note])


def _sets(report: Report) -> Iterator[tuple[str, list[Result]]]:
    """Each section, one that has cases with terms again without them, and each draw as a whole."""
    draws: dict[str, list[Result]] = {}
    for (stage, series), results in report.sections().items():
        yield f"{stage} {series}", results
        if left_out := [result.case for result in results if _has_terms(result)]:
            rest = [result for result in results if not _has_terms(result)]
            yield f"{stage} {series} without {' and '.join(left_out)}", rest
        if results[0].seed is not None:
            draws.setdefault(f"all {series}", []).extend(results)
    yield from draws.items()


def _summary(report: Report) -> Sheet:
    rows = []
    for label, results in _sets(report):
        if ratios := score(results):
            mean, worst, counted = (
                f"{ratios.mean:.2f}",
                f"{ratios.worst:.2f}",
                f"{ratios.cases} of {len(results)}",
            )
            rows.append([label, mean, worst, ratios.worst_case, counted])
    header = ["Group", "Geometric mean", "Worst", "Worst case", "Cases"]
    return Sheet("Fastest peer's time over flash3's", header, rows)
