"""What a benchmark run found, and its JSON form."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from flash3.profiling.drawn import ticket_of
from flash3.profiling.saved import reading_json, write_json
from flash3.profiling.serving.workloads import DECODE
from flash3.profiling.workloads import EIGHT_BIT

# The groups whose results are Comparisons.
INTERFACES = "interfaces"
TRANSFORMERS = "transformers"


def is_ours(name: str) -> bool:
    return name.startswith("flash3")


@dataclass(frozen=True)
class Run:
    """One contender on one case. Without a time, `note` says why."""

    us: float | None = None
    peak_bytes: int = 0
    error: float | None = None
    wrong: bool = False
    note: str = ""


@dataclass(frozen=True)
class Result:
    """All contenders on one case, in one direction."""

    case: str
    group: str
    shape: str
    direction: str
    flops: int
    floor_us: float
    runs: dict[str, Run]
    read_bytes: int = 0  # given for cases on a KV cache
    sustained: bool = False  # timed after a second of load, not in bursts

    def marked(self, label: str) -> str:
        """Whatever names a sustained result says so."""
        return f"{label} (sustained)" if self.sustained else label

    @property
    def seed(self) -> int | None:
        """Of a drawn case."""
        return ticket.seed if (ticket := ticket_of(self.case)) else None

    @property
    def stage(self) -> str:
        """The direction, or among drawn cases their third pass."""
        return DECODE if self.seed is not None and self.read_bytes else self.direction

    @property
    def series(self) -> str:
        """The group, with whatever sets this result apart from others of that group."""
        return self.marked(self.group if self.seed is None else f"{self.group} (seed {self.seed})")

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two measurements of one thing. A draw keeps a case even if its shape occurs elsewhere."""
        return self.direction, self.shape, self.sustained, ticket_of(self.case)

    @property
    def times(self) -> dict[str, float]:
        return {name: run.us for name, run in self.runs.items() if run.us is not None}

    @property
    def subject(self) -> str:
        """The form of flash3 that the ratio is about."""
        return "flash3-fp8" if self.group == EIGHT_BIT else "flash3"

    @property
    def failed(self) -> bool:
        return any(is_ours(name) and run.us is None for name, run in self.runs.items())

    @property
    def peers(self) -> list[str]:
        """Those that were timed."""
        return [name for name in self.times if not is_ours(name)]

    @property
    def fastest_peer(self) -> str | None:
        return min(self.peers, key=self.times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over flash3's."""
        return self.ratio_of(self.subject, self.peers)

    def tflops(self, name: str) -> float:
        return self.flops / self.times[name] / 1e6

    def read_rate(self, name: str) -> float:
        """Bytes a second."""
        return 1e6 * self.read_bytes / self.times[name]

    def ratio_of(self, name: str, rivals: Collection[str]) -> float | None:
        """The fastest rival's time over the named contender's."""
        best = min((us for rival, us in self.times.items() if rival in rivals), default=None)
        return best / self.times[name] if best and name in self.times else None


@dataclass(frozen=True)
class Comparison:
    """flash3 beside one baseline: a model on `sdpa`, or the direct call that an interface wraps."""

    group: str
    case: str
    run: Run
    baseline_us: float | None = None
    host_us: float | None = None
    baseline_host_us: float | None = None
    margin: float | None = None  # of the ratio of the GPU times, at 95% confidence

    @property
    def failed(self) -> bool:
        return self.run.us is None or self.run.wrong


class Score(NamedTuple):
    """The ratios of a set of results."""

    mean: float
    worst: float
    worst_case: str
    cases: int


def score(results: Sequence[Result]) -> Score | None:
    ratios = [(result.ratio, result.case) for result in results if result.ratio is not None]
    if not ratios:
        return None
    return Score(geometric_mean(ratio for ratio, _ in ratios), *min(ratios), len(ratios))


@dataclass
class Report:
    machine: str
    results: list[Result] = field(default_factory=list)
    host_us: dict[str, float] = field(default_factory=dict)
    first_call_s: dict[str, dict[str, float]] = field(default_factory=dict)  # by direction, then cache state
    comparisons: list[Comparison] = field(default_factory=list)

    def sections(self) -> dict[tuple[str, str], list[Result]]:
        """The results by (stage, series), forward first."""
        sections: dict[tuple[str, str], list[Result]] = {}
        for result in sorted(self.results, key=lambda result: result.stage != "forward"):
            sections.setdefault((result.stage, result.series), []).append(result)
        return sections

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run killed at any moment leaves valid JSON."""
        partial = path.with_name(path.name + ".partial")
        write_json(asdict(self), partial)
        partial.replace(path)

    def merge(self, later: "Report") -> "Report":
        """Both reports as one. A case that is in both takes all its times from the later."""
        if later.machine != self.machine:
            raise ValueError(f"cannot merge results from {self.machine} with results from {later.machine}")
        results = {each.identity: each for each in self.results + later.results}
        host_us, first_call_s = (later.host_us or self.host_us, self.first_call_s | later.first_call_s)
        comparisons = {(each.group, each.case): each for each in self.comparisons + later.comparisons}
        return Report(self.machine, list(results.values()), host_us, first_call_s, list(comparisons.values()))

    @classmethod
    def load(cls, path: Path) -> "Report":
        with reading_json(path, "bench") as saved:
            results = [
                Result(**each | {"runs": {name: Run(**run) for name, run in each["runs"].items()}})
                for each in saved["results"]
            ]
            comparisons = [
                Comparison(**each | {"run": Run(**each["run"])}) for each in saved.get("comparisons", [])
            ]
            return cls(**saved | {"results": results, "comparisons": comparisons})
