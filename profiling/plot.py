"""Charts: a Report, in full and at a glance, and the errors of the 8-bit recipes."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from flash3.profiling.errors import Error, gains
from flash3.profiling.results import Report, Result, score

COLOURS = {
    "flash3": "#d62728",
    "flash3-fp8": "#f08a24",
    "flash3-fp8+lse": "#b35c0a",
    "flash3-int8": "#a3165f",
    "flash3-e4m3": "#d9b310",
    "flash3-fp8+q": "#f8c794",
    "flash3-int8+q": "#e3a1c4",
    "flash3-contiguous": "#f2a0a0",
    "fa3-fp8": "#17a2b8",
    "fa3": "#1f5fa8",
    "fa3-planned": "#4b4fc4",
    "fa3-fixed": "#0f8b8d",
    "fa3-full": "#17365d",
    "fa3-full-planned": "#2b2d73",
    "fa3-full-fixed": "#0a5354",
    "fa4": "#6baed6",
    "cudnn": "#5aa469",
    "cudnn-ragged": "#a1d99b",
    "sdpa": "#2d6a4f",
    "efficient": "#8c6d46",
    "flex": "#9e86c8",
    "flex-tuned": "#6a4c9c",
    "fa2": "#8c8c8c",
    "standard": "#cfcfcf",
}


def plot(report: Report, path: Path) -> None:
    sections = report.sections()
    figure = Figure(figsize=(12, 0.8 + 2.3 * len(sections)), layout="constrained")
    panels = figure.subplots(len(sections), squeeze=False)[:, 0]
    for axes, ((stage, series), results) in zip(panels, sections.items(), strict=True):
        ratios = score(results)
        verdict = f": {ratios.mean:.2f}x the fastest peer" if ratios else ""
        axes.set_title(f"{stage.capitalize()}, {series}{verdict}", loc="left", fontsize=11)
        _bars(axes, results)
    legend = [Patch(color=COLOURS[name], label=name) for name in _timed(report.results)]
    figure.legend(handles=legend, loc="outside upper center", ncols=8, frameon=False)
    figure.supxlabel(report.machine, fontsize=9, color="dimgray")
    figure.savefig(path, dpi=120)


def plot_overview(report: Report, path: Path) -> None:
    """Every case's ratio as a dot, in a column for each group and direction."""
    columns = {key: ratios for key, results in report.sections().items() if (ratios := score(results))}
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    axes = figure.subplots()
    for place, (key, ratios) in enumerate(columns.items()):
        dots = [result.ratio for result in report.sections()[key] if result.ratio]
        offsets = (0.4 * ((i + 0.5) / len(dots) - 0.5) for i in range(len(dots)))
        axes.scatter(
            [place + x for x in offsets], dots, s=16, color=COLOURS["flash3"], alpha=0.6, linewidths=0
        )
        axes.plot([place - 0.3, place + 0.3], [ratios.mean] * 2, color="black", linewidth=1.5)
        axes.text(place, max(dots) + 0.06, f"{ratios.mean:.2f}x", ha="center", fontsize=10)
    axes.axhline(1, color="dimgray", linewidth=0.8, linestyle="--")
    labels = [f"{stage} {series}" for stage, series in columns]
    axes.set_xticks(range(len(columns)), labels, fontsize=9, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_ylabel("Fastest peer's time over flash3's")
    axes.margins(x=0.01, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        f"A dot is a case, and a bar the geometric mean. {report.machine}", fontsize=9, color="dimgray"
    )
    figure.savefig(path, dpi=120)


def plot_errors(title: str, errors: dict[str, Error], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    colours = [COLOURS.get(f"flash3-{name.split()[0]}", "#8c8c8c") for name in errors]
    bars = axes.barh(list(errors), [error.rmse for error in errors.values()], color=colours)
    gain = gains(errors)
    labels = [f"{error.relative:.2%}, {gain[name]:.1f}x" for name, error in errors.items()]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.set_xlabel("RMSE against float64. Labels: relative error, and per-head FP8's RMSE over this one")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.savefig(path, dpi=120)


def _timed(results: Sequence[Result]) -> list[str]:
    return [name for name in COLOURS if any(name in result.times for result in results)]


def _label(result: Result) -> str:
    return re.sub(r"-(causal|e4m3|page|sq)", r"\n\1", result.case.removeprefix(f"{result.group}-"))


def _bars(axes: Axes, results: Sequence[Result]) -> None:
    """A cluster of bars for each case, with flash3's ratio above it."""
    width = 0.8 / max(len(_timed(results)), 1)
    cached = bool(results[0].read_bytes)  # memory bounds most such cases and arithmetic some
    for centre, result in enumerate(results):
        names = _timed([result])
        heights = [
            100 * result.floor_us / result.times[name] if cached else result.tflops(name) for name in names
        ]
        places = [centre + width * (slot - (len(names) - 1) / 2) for slot in range(len(names))]
        axes.bar(places, heights, width, color=[COLOURS[name] for name in names])
        if result.ratio:
            axes.text(centre, max(heights), f"{result.ratio:.2f}x", ha="center", va="bottom", fontsize=9)
    axes.set_xticks(range(len(results)), list(map(_label, results)), fontsize=8.5)
    axes.set_xlim(-0.55, max(len(results), 6) - 0.45)
    axes.set_ylabel("Floor over time, %" if cached else "TFLOP/s")
    axes.margins(y=0.12)
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="#ececec")
    axes.spines[["top", "right"]].set_visible(False)
