"""A Story as a chart."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flash3.profiling.plot import COLOURS
from flash3.profiling.traffic.model import CONTENDERS, QUANTITIES, STANDARD
from flash3.profiling.traffic.report import OUT_OF_MEMORY, length_label, size_label, title
from flash3.profiling.traffic.story import Story

INKS = COLOURS | {STANDARD: "#404040"}  # its bars' grey is too pale for a line


def plot_story(story: Story, path: Path) -> None:
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    panels = figure.subplots(1, len(QUANTITIES), sharey=True)
    for index, axes in enumerate(panels):
        for contender in CONTENDERS:
            _draw(axes, story, contender, index)
        axes.set_title(QUANTITIES[index], loc="left", fontsize=11)
        axes.set(xscale="log", yscale="log", xlabel="Tokens, N")
        axes.set_xticks(story.lengths, list(map(length_label, story.lengths)))
        axes.minorticks_off()
        axes.margins(y=0.15)
        axes.grid(color="#ececec")
        axes.legend(loc="upper left", fontsize=8, frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].yaxis.set_major_formatter(lambda size, _: size_label(size))
    caption = f"{title(story)}. Lines are the models, whose formulas count elements. {story.machine}"
    figure.supxlabel(caption, fontsize=9, color="dimgray")
    figure.savefig(path, dpi=120)


def _draw(axes: Axes, story: Story, contender: str, index: int) -> None:
    """Dots for what was measured, the model's line, and on that line a cross for what did not fit."""
    series, colour = story.series(contender), INKS[contender]
    model = {tokens: story.model.predict(contender, tokens)[index] for tokens in series}
    measured = {tokens: found[index] for tokens, found in series.items() if found}
    unfit = {tokens: size for tokens, size in model.items() if tokens not in measured}
    for sizes, style, label in (
        (measured, "o", f"{contender}, measured"),
        (model, "-", story.model.formulas(contender)[index]),
        (unfit, "x", OUT_OF_MEMORY),
    ):
        if sizes:
            axes.plot(list(sizes), list(sizes.values()), style, color=colour, linewidth=1, label=label)
