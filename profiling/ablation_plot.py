"""An Ablation as a bar chart."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flash3.profiling.ablation import BRANCHES, FP8, PAPER, PAPER_SHAPE, STANDARD, TABLE, Ablation
from flash3.profiling.plot import COLOURS

RUNG, BRANCH = "#e0807f", "#f3cdcd"


def plot_ablation(ablation: Ablation, path: Path) -> None:
    figure = Figure(figsize=(10, 6.6), layout="constrained")
    history, paper = figure.subplots(2, sharex=True, height_ratios=[14, 4.2])
    special = {STANDARD: COLOURS["standard"], TABLE: COLOURS["flash3"], FP8: COLOURS["flash3-fp8"]}
    speeds = {name: x for name, x in ablation.tflops.items() if name not in PAPER}
    colours = [special.get(name, BRANCH if name in BRANCHES else RUNG) for name in speeds]
    history.bar_label(history.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.0f", padding=3)
    history.set_title("Each bar builds on the one above; the pale ones stand aside", loc="left", fontsize=10)
    _beside_the_paper(paper, ablation)
    for axes in (history, paper):
        axes.invert_yaxis()
        axes.margins(x=0.07, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
    paper.set_xlabel(f"Forward TFLOP/s. {ablation.shape}. {ablation.machine}")
    figure.savefig(path, dpi=120)


def _beside_the_paper(axes: Axes, ablation: Ablation) -> None:
    series = {"flash3": ([ablation.tflops.get(name, 0) for name in PAPER], COLOURS["flash3"])}
    if ablation.shape == PAPER_SHAPE:
        series["FA3, as published"] = [speed for _, speed in PAPER.values()], COLOURS["fa3"]
    for slot, (name, (speeds, colour)) in enumerate(series.items()):
        places = [row + 0.4 * slot - 0.2 * (len(series) - 1) for row in range(len(PAPER))]
        axes.bar_label(axes.barh(places, speeds, 0.4, color=colour, label=name), fmt="%.0f", padding=3)
    axes.set_yticks(range(len(PAPER)), list(PAPER))
    axes.set_title("The FlashAttention-3 paper's ablation", loc="left", fontsize=10)
    axes.legend(frameon=False, loc="center right")
