"""Profiled kernels as tables."""

from collections.abc import Callable, Sequence
from functools import partial

from flash3.profiling import capture
from flash3.profiling.capture import BUSY, DRAM, TENSOR, Launch
from flash3.profiling.sheet import Sheet

TOP_STALLS = 3
Figure = Callable[[Launch], str]


def _busy(unit: str, launch: Launch) -> str:
    return f"{launch.busy[unit]:.0%}"


FIGURES: dict[str, Figure] = {
    "Time, µs": lambda x: f"{x.us:.1f}",
    **{f"Busy: {unit}": partial(_busy, unit) for unit in (*BUSY, DRAM)},
    "DRAM read, MB": lambda x: f"{x.metrics[capture.READ] / 1e6:.1f}",
    "DRAM written, MB": lambda x: f"{x.metrics[capture.WRITTEN] / 1e6:.1f}",
    "L2 hit rate": lambda x: f"{x.metrics[capture.L2_HITS]:.0f}%",
    "Shared bank conflicts": lambda x: (
        f"{x.metrics[capture.CONFLICTS]:,.0f} of {x.metrics[capture.WAVEFRONTS]:,.0f}"
    ),
    "Registers at launch": lambda x: f"{x.metrics[capture.REGISTERS]:.0f}",
    "Top stalls": lambda x: "\n".join(f"{reason} {share:.0%}" for reason, share in x.stalls[:TOP_STALLS]),
    "Roofline: intensity over the ridge's": lambda x: f"{x.intensity:.2f}",
    "Roofline: of the roof": lambda x: f"{x.of_roof:.0%}",
    "Bound by": lambda x: x.binds,
}
TOTALS: dict[str, Callable[[Sequence[Launch]], float]] = {
    "Time, µs": lambda run: sum(x.us for x in run),
    "Tensor pipe busy, µs": lambda run: sum(x.us * x.busy[TENSOR] for x in run),
    "DRAM, MB": lambda run: sum(x.dram_bytes for x in run) / 1e6,
}


def kernels(title: str, run: Sequence[Launch]) -> Sheet:
    """A column for each launch, in order."""
    rows = [[label, *(_cell(figure, launch) for launch in run)] for label, figure in FIGURES.items()]
    return Sheet(title, ["Kernel", *(launch.name for launch in run)], rows)


def comparison(names: Sequence[str], run: Sequence[Launch], other: Sequence[Launch]) -> Sheet:
    """Sums, since two runs need not have the same kernels."""
    rows = []
    for label, total in TOTALS.items():
        try:
            first, second = total(run), total(other)
        except KeyError:
            continue
        rows.append([label, f"{first:.1f}", f"{second:.1f}", f"{first / second:.3f}" if second else "-"])
    return Sheet("Both runs", ["All kernels", *names, "First over second"], rows)


def _cell(figure: Figure, launch: Launch) -> str:
    try:
        return figure(launch) or "-"
    except (LookupError, ValueError, ZeroDivisionError):  # a report made elsewhere may lack any metric
        return "-"
