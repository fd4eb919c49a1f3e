"""A picture of a few steps of a Timeline."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from flash3.profiling.timeline import Timeline

COLOURS = {
    "load K": "#5aa469",
    "load V": "#a1d99b",
    "load": "#2d6a4f",
    "QK": "#1f5fa8",
    "PV": "#6baed6",
    "softmax": "#f08a24",
    "output": "#a3165f",
    "wait turn": "#e4e4e4",
    "wait K": "#8c8c8c",
    "wait V": "#b5b5b5",
    "wait Q": "#555555",
    "wait work": "#222222",
    "skip": "#f3ecd0",
}
OTHER = "#9e86c8"  # for phases of your own
THICK, THIN, GAP = 1.0, 0.22, 0.25


def plot_timeline(timeline: Timeline, begin: int, end: int, path: Path) -> None:
    figure = Figure(figsize=(12, 2.2 + 0.55 * len(timeline.consumers)), layout="constrained")
    axes, top, seen = figure.subplots(), 0.0, set()
    rows: dict[str, list[float]] = {}
    for track, spans in timeline.tracks.items():
        row, height = (track, THICK) if track in timeline.consumers else (f"{track[0]} ring", THIN)
        top += GAP * (row not in rows)
        shown = [span for span in spans if span.end > begin and span.begin < end]
        colours = [COLOURS.get(span.name, OTHER) for span in shown]
        axes.broken_barh([(x.begin, x.end - x.begin) for x in shown], (top, height), facecolors=colours)
        rows.setdefault(row, []).append(top + height / 2)
        seen |= {span.name for span in shown}
        top += height
    axes.set_yticks([sum(middles) / len(middles) for middles in rows.values()], list(rows))
    axes.set(xlim=(begin, end), ylim=(top + GAP, 0), xlabel="Cycles since the CTA began")
    axes.set_title(timeline.title, loc="left", fontsize=10)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    names = [*(name for name in COLOURS if name in seen), *sorted(seen - COLOURS.keys())]
    legend = [Patch(color=COLOURS.get(name, OTHER), label=name) for name in names]
    figure.legend(
        handles=legend, loc="outside lower center", ncols=len(legend) or 1, frameon=False, fontsize=9
    )
    figure.savefig(path, dpi=120)
