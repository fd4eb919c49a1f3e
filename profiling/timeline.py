"""One CTA's trace as spans on named tracks, in cycles of its SM's clock, and as a file for Perfetto."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from flash3.kernels.trace_format import PHASE_BITS, Phase
from flash3.profiling.sheet import Sheet

CLOCK_RANGE = 1 << 32 - PHASE_BITS
LOADS = {"K": (Phase.K_ISSUED, Phase.K_LANDED), "V": (Phase.V_ISSUED, Phase.V_LANDED)}
CONSUMER = "warpgroup"


class Mark(NamedTuple):
    cycle: int
    phase: Phase


class Span(NamedTuple):
    name: str
    begin: int
    end: int


def label(phase: Phase) -> str:
    return " ".join(word if len(word) <= 2 else word.lower() for word in phase.name.split("_"))


@dataclass(frozen=True)
class Timeline:
    title: str
    tracks: dict[str, list[Span]]  # a stage of K's or V's ring, or a consumer warpgroup

    @staticmethod
    def of(title: str, log: Sequence[Sequence[int]], stages: int) -> "Timeline":
        """From the words of a CTA's warps. A consumer warpgroup is shown by its first warp."""
        warps = _marks(log)
        tracks: dict[str, list[Span]] = {}
        for name, moments in LOADS.items():
            issued, landed = ([x.cycle for marks in warps for x in marks if x.phase == y] for y in moments)
            loads = [Span(f"load {name}", x, max(x, y)) for x, y in zip(issued, landed, strict=False)]
            tracks |= {f"{name} stage {stage}": loads[stage::stages] for stage in range(stages)}
        for index, marks in enumerate(warps[4::4]):
            tracks[f"{CONSUMER} {index}"] = _spans(marks)
        return Timeline(title, tracks)

    @property
    def consumers(self) -> dict[str, list[Span]]:
        return {name: spans for name, spans in self.tracks.items() if name.startswith(CONSUMER)}

    @property
    def steps(self) -> list[int]:
        """When each step of the busiest warpgroup begins, and when its last one ends."""
        begins = (
            [span.begin for span in spans if span.name == label(Phase.WAIT_K)] + [spans[-1].end]
            for spans in self.consumers.values()
            if spans
        )
        return max(begins, key=len, default=[0])

    def save(self, path: Path) -> None:
        """In Chrome's trace format, which counts microseconds. A cycle is written as a nanosecond."""
        events: list[dict[str, object]] = [_named("process_name", 0, self.title)]
        for thread, (track, spans) in enumerate(self.tracks.items(), 1):
            events.append(_named("thread_name", thread, track))
            events += (
                {
                    "ph": "X",
                    "pid": 1,
                    "tid": thread,
                    "name": name,
                    "ts": begin / 1e3,
                    "dur": (end - begin) / 1e3,
                }
                for name, begin, end in spans
            )
        path.write_text(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}), encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Timeline":
        try:
            title, *events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
            tracks: dict[str, list[Span]] = {}
            for event in events:
                if event["ph"] == "M":
                    tracks[event["args"]["name"]] = spans = []
                else:
                    begin, length = round(1e3 * event["ts"]), round(1e3 * event["dur"])
                    spans.append(Span(event["name"], begin, begin + length))
            return Timeline(title["args"]["name"], tracks)
        except (KeyError, TypeError, ValueError, UnboundLocalError) as error:
            raise ValueError(f"{path} is not a trace that flash3 wrote") from error

    def sheet(self) -> Sheet:
        """Where each warpgroup's cycles go."""
        totals: list[Counter[str]] = [Counter() for _ in self.consumers]
        for total, spans in zip(totals, self.consumers.values(), strict=True):
            for name, begin, end in spans:
                total[name] += end - begin
        names = [name for name in map(label, Phase) if any(total[name] for total in totals)]
        rows = [[name, *(f"{total[name] / max(total.total(), 1):.1%}" for total in totals)] for name in names]
        steps, notes = [end - begin for begin, end in pairwise(self.steps)], []
        loads = [x.end - x.begin for name in self.tracks.keys() - self.consumers for x in self.tracks[name]]
        for what, cycles in (("steps", steps), ("loads", loads)):
            notes += [f"{len(cycles)} {what}, of {median(cycles):.0f} cycles at the median"] if cycles else []
        return Sheet(self.title, ["Phase", *self.consumers], rows, notes)


def _marks(log: Sequence[Sequence[int]]) -> list[list[Mark]]:
    """Counts from the CTA's first mark, across the clock's wrapping."""
    warps = [[divmod(word % 2**32, 1 << PHASE_BITS) for word in words if word] for words in log]
    anchor = next(marks[0][0] for marks in warps if marks) - CLOCK_RANGE // 2
    times = [
        list(accumulate((later - earlier) % CLOCK_RANGE for earlier, later in pairwise([anchor, *clocks])))
        for clocks in ([clock for clock, _ in marks] for marks in warps)
    ]
    first = min(cycles[0] for cycles in times if cycles)
    return [
        [Mark(cycle - first, Phase(phase)) for cycle, (_, phase) in zip(cycles, marks, strict=True)]
        for cycles, marks in zip(times, warps, strict=True)
    ]


def _spans(marks: Sequence[Mark]) -> list[Span]:
    phases = (mark for mark in marks if not any(mark.phase in moments for moments in LOADS.values()))
    changes = (next(run) for _, run in groupby(phases, key=lambda mark: mark.phase))
    return [Span(label(mark.phase), mark.cycle, following.cycle) for mark, following in pairwise(changes)]


def _named(kind: str, thread: int, name: str) -> dict[str, object]:
    return {"ph": "M", "pid": 1, "tid": thread, "name": kind, "args": {"name": name}}
