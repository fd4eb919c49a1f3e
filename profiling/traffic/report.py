"""A Story as a table."""

from flash3.profiling.sheet import Sheet
from flash3.profiling.traffic.model import CONTENDERS, FLASH3, QUANTITIES, STANDARD, Bytes
from flash3.profiling.traffic.story import Story

OUT_OF_MEMORY = "out of memory"
UNITS = ("B", "kB", "MB", "GB", "TB")


def title(story: Story) -> str:
    return f"One head's forward pass, d = {story.model.dim}, {8 * story.model.itemsize} bits, no mask"


def table(story: Story) -> Sheet:
    """A row for each quantity and length."""
    header = ["Quantity", "N", STANDARD, "Model", FLASH3, "Model", f"{STANDARD} / {FLASH3}"]
    rows = [
        [quantity if tokens == story.lengths[0] else "", length_label(tokens), *_cells(story, index, tokens)]
        for index, quantity in enumerate(QUANTITIES)
        for tokens in story.lengths
    ]
    return Sheet(title(story), header, rows, _notes(story))


def length_label(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}k"


def size_label(size: float) -> str:
    """Three digits and a decimal unit."""
    size = float(f"{size:.3g}")
    power = sum(size >= 1000**step for step in range(1, len(UNITS)))
    return f"{size / 1000**power:g} {UNITS[power]}"


def _cells(story: Story, index: int, tokens: int) -> list[str]:
    cells: list[str] = []
    found: list[Bytes | None] = [story.series(name).get(tokens) for name in CONTENDERS]
    for name, measured in zip(CONTENDERS, found, strict=True):
        cells.append(size_label(measured[index]) if measured else OUT_OF_MEMORY)
        cells.append(size_label(story.model.predict(name, tokens)[index]))
    theirs, ours = found
    return [*cells, f"{theirs[index] / ours[index]:.1f}" if theirs and ours and ours[index] else "-"]


def _notes(story: Story) -> list[str]:
    model = story.model
    formulas = zip(QUANTITIES, model.formulas(STANDARD), model.formulas(FLASH3), strict=True)
    return [
        *(f"{what}, in elements: {STANDARD} {theirs}; {FLASH3} {ours}" for what, theirs, ours in formulas),
        f"{FLASH3}'s traffic tends to 2N²d² / M. M is the elements of Q that share a pass over K and V: "
        f"for L2 one SM's tile of {model.tile_rows} queries, and for DRAM the tiles of all {model.sms} SMs",
    ]
