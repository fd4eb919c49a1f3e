"""The family's history as switches of the one forward kernel, each of them checked and timed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from flash3.kernels.config import Tiling
from flash3.profiling import peers, tuning
from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT, Reference
from flash3.profiling.contest import audit, bind, refusal
from flash3.profiling.results import Run
from flash3.profiling.saved import reading_json, this_machine, write_json
from flash3.profiling.timing import Call, time_interleaved
from flash3.profiling.workloads import Case, Direction

STANDARD, TABLE, FP8 = "Standard attention", "flash3, as it ships", "FP8"
FIRST = "FlashAttention-1"
# From the first FlashAttention on, each turns one switch on and keeps all those before it.
LADDER = {
    "FA2: deferred normalisation": "deferred_division",
    "FA2: parallel over the sequence": "across_sequence",
    "FA3: warp specialisation": "specialised",
    "FA3: ping-pong": "pingpong",
    "FA3: overlap within a warpgroup": "overlap",
    "Persistence": "persistent",
    "FA4: skipped rescale": "lazy_rescale",
}
# Each of these changes the ladder's last rung, and nothing is built on it.
BRANCHES: dict[str, dict[str, Any]] = {
    "FA-T: row sums as a WGMMA": {"tensor_sums": True},
    "FA4: polynomial exp2, 1 in 8": {"polynomial_exps": 2},
}
# The FlashAttention-3 paper's Table 2, on its shape: the switches, and its TFLOP/s.
PAPER_SHAPE = "B4 S8448, H16, D128, fp16"
PAPER: dict[str, tuple[dict[str, Any], int]] = {
    "Warp specialisation and pipelining": ({}, 661),
    "Warp specialisation, no pipelining": ({"overlap": False}, 582),
    "Pipelining, no warp specialisation": ({"specialised": False, "pingpong": False}, 570),
}
TOP = next(reversed(LADDER))


class Entry(NamedTuple):
    name: str
    base: str | None  # the entry that it changes
    tiling: Tiling | None
    precision: str | None = None


@dataclass(frozen=True)
class Row:
    name: str
    base: str | None
    tiling: str
    run: Run


@dataclass(frozen=True)
class Ablation:
    machine: str
    shape: str
    flops: int
    rows: list[Row]

    @property
    def tflops(self) -> dict[str, float]:
        return {row.name: self.flops / row.run.us / 1e6 for row in self.rows if row.run.us}

    def save(self, path: Path) -> None:
        write_json(asdict(self), path)

    @staticmethod
    def load(path: Path) -> "Ablation":
        with reading_json(path, "ablate") as saved:
            return Ablation(**saved | {"rows": [Row(**x | {"run": Run(**x["run"])}) for x in saved["rows"]]})


def entries(case: Case) -> Iterator[Entry]:
    """Every 16-bit kernel has the tile sizes and rings of the table's."""
    shipped = tuning.default_of(case)[1]
    off: dict[str, Any] = dict.fromkeys(LADDER.values(), False)
    tiling, base = replace(shipped, **off, tensor_sums=False, polynomial_exps=0, ascending=False), FIRST
    yield Entry(STANDARD, None, None)
    yield Entry(FIRST, STANDARD, tiling)
    for name, switch in LADDER.items():
        on: dict[str, Any] = {switch: True}
        yield Entry(name, base, tiling := replace(tiling, **on))
        base = name
    yield from (Entry(name, TOP, replace(tiling, **changes)) for name, changes in BRANCHES.items())
    yield Entry(TABLE, TOP, shipped)
    yield Entry(FP8, TABLE, tuning.default_of(case, "fp8")[1], "fp8")
    yield from (Entry(name, TOP, replace(tiling, **changes)) for name, (changes, _) in PAPER.items())


def measure(case: Case, workers: int) -> Ablation:
    """Entries with the same kernel share one measurement."""
    chosen = list(entries(case))
    distinct = {(x.tiling, x.precision): x for x in reversed(chosen)}
    tuning.compile_all([(tuning.default_of(case, y)[0], x) for x, y in distinct if x], workers)
    inputs = case.inputs()
    reference, runs = Reference(case, inputs, Direction.FORWARD), {}
    calls: dict[str, Call] = {}
    for name, _, tiling, precision in distinct.values():
        try:
            if tiling:
                call = tuning.call_of(case, inputs, tiling, precision)
            else:
                call = bind(peers.standard(case, inputs, capped=False), case, inputs, Direction.FORWARD)
            runs[name] = audit(call, case, reference, TOLERANCE_8BIT if precision else TOLERANCE)
            calls |= {} if runs[name].wrong else {name: call}
        except Exception as error:
            runs[name] = refusal(error)
    runs |= {name: replace(runs[name], us=us) for name, us in time_interleaved(calls, samples=11).items()}
    rows = [
        Row(
            x.name,
            x.base,
            tuning.spelled(x.tiling) if x.tiling else "",
            runs[distinct[x.tiling, x.precision].name],
        )
        for x in chosen
    ]
    return Ablation(this_machine(), case.shape, case.flops(Direction.FORWARD), rows)
