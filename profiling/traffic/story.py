"""What `flash3 io` found, and its JSON form."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from flash3.profiling import capture
from flash3.profiling.capture import Launch
from flash3.profiling.saved import reading_json, write_json
from flash3.profiling.traffic.model import CONTENDERS, Bytes, Model

# Hopper counts these in one pass. With a second, ncu would save and restore the scores around each kernel.
METRICS = (capture.TIME, capture.READ, capture.WRITTEN, capture.L2_READ, capture.L2_SECTORS_WRITTEN)
MARKER = "spin_kernel"  # what torch.cuda._sleep launches. The target puts one before each point's kernels


@dataclass(frozen=True)
class Kernel:
    name: str
    dram_bytes: int
    l2_bytes: int


@dataclass(frozen=True)
class Point:
    """One contender at one length."""

    contender: str
    tokens: int
    peak_bytes: int | None  # None if it ran out of memory
    kernels: list[Kernel] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.contender not in CONTENDERS or self.tokens < 1:
            raise ValueError(f"a point is one of {CONTENDERS} at a positive length, got {self}")

    @property
    def measured(self) -> Bytes | None:
        if self.peak_bytes is None:
            return None
        dram, l2 = sum(x.dram_bytes for x in self.kernels), sum(x.l2_bytes for x in self.kernels)
        return Bytes(dram, l2, self.peak_bytes)


@dataclass(frozen=True)
class Story:
    machine: str
    model: Model
    points: list[Point]  # in the order in which they ran

    @property
    def lengths(self) -> list[int]:
        return sorted({point.tokens for point in self.points})

    def series(self, contender: str) -> dict[int, Bytes | None]:
        return {point.tokens: point.measured for point in self.points if point.contender == contender}

    def with_kernels(self, launches: Sequence[Launch]) -> "Story":
        """Gives each point the launches between its marker and the next."""
        starts = [index for index, launch in enumerate(launches) if launch.name == MARKER]
        if len(starts) != len(self.points) or starts[0]:
            raise ValueError(
                f"each of {len(self.points)} calls should start with a {MARKER}, but ncu saw "
                + ", ".join(launch.name for launch in launches)
            )
        points = []
        for point, start, end in zip(self.points, starts, [*starts[1:], len(launches)], strict=True):
            kernels = list(map(_kernel, launches[start + 1 : end]))
            if point.measured and not kernels:
                raise ValueError(f"ncu saw no kernel of {point.contender} at {point.tokens} tokens")
            points.append(replace(point, kernels=kernels))
        return replace(self, points=points)

    def save(self, path: Path) -> None:
        write_json(asdict(self), path)

    @classmethod
    def load(cls, path: Path) -> "Story":
        with reading_json(path, "io") as saved:
            points = [Point(**x | {"kernels": [Kernel(**k) for k in x["kernels"]]}) for x in saved["points"]]
            if not points:
                raise ValueError("it has no points")
            return cls(saved["machine"], Model(**saved["model"]), points)


def _kernel(launch: Launch) -> Kernel:
    if missing := [name for name in METRICS if name not in launch.metrics]:
        raise ValueError(f"ncu could not collect {', '.join(missing)} for {launch.name}")
    return Kernel(launch.name, round(launch.dram_bytes), round(launch.l2_bytes))
