"""GPU time of calls that run with no pause, so that the card stays at its power limit."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from statistics import median
from typing import NamedTuple

import torch

from flash3.profiling.timing import Call, estimate

LOAD_MS = 1000
WINDOW_MS = 50
WINDOWS = 5  # timed after each load


class HostBoundError(Exception):
    """The host issues a call too slowly to keep the GPU busy."""


class Window(NamedTuple):
    ms: float
    starved: bool  # the GPU had run out of work at its start


class Pairing(NamedTuple):
    """One call beside a baseline."""

    ratio: float  # its GPU time over the baseline's
    margin: float  # half the width of the ratio's 95% confidence interval
    baseline_us: float


def time_paired(call: Call, baseline: Call, rounds: int = 200) -> Pairing:
    """Compares two calls that outlast their host time, by the median ratio of rounds in ABBA order.

    A round is too short for the clock to do much but drift, and a steady drift affects both alike.
    """
    times = _each_us([call, baseline, baseline, call] * rounds)
    baselines = [(b + c) / 2 for b, c in zip(times[1::4], times[2::4], strict=True)]
    ratios = sorted((a + d) / 2 / us for a, d, us in zip(times[::4], times[3::4], baselines, strict=True))
    # How many ratios fall below the true median is binomial, which gives the interval's ends as ranks.
    rank = max(int((rounds - 1.96 * math.sqrt(rounds)) / 2) - 1, 0)
    return Pairing(median(ratios), (ratios[-1 - rank] - ratios[rank]) / 2, median(baselines))


def time_sustained(calls: Mapping[str, Call], rounds: int = 2) -> dict[str, float]:
    """Each call's median GPU time in microseconds, straight after it has itself run for a second.

    Every other round runs backwards, as the card warms up from the first to the last.
    """
    repeats = {name: max(round(1e3 * WINDOW_MS / estimate(call).gpu), 1) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name in list(calls)[:: -1 if index % 2 else 1]:
            timed = _after_load(_windows(calls[name], repeats[name]))
            if sum(window.starved for window in timed) > WINDOWS / 2:
                raise HostBoundError(f"too short to sustain: the GPU waits for the host in {name}")
            times[name] += [1e3 * window.ms / repeats[name] for window in timed]
    return {name: median(values) for name, values in times.items()}


def _each_us(calls: Sequence[Call]) -> list[float]:
    """The GPU time of each, when all are queued at once."""
    marks = [_mark()]
    for call in calls:
        call()
        marks.append(_mark())
    marks[-1].synchronize()
    return [1e3 * start.elapsed_time(stop) for start, stop in pairwise(marks)]


def _after_load(windows: Iterator[Window]) -> list[Window]:
    load_ms = 0.0
    while load_ms < LOAD_MS:
        load_ms += next(windows).ms
    return list(islice(windows, WINDOWS))


def _windows(call: Call, repeats: int) -> Iterator[Window]:
    """Runs the call without end. The host waits for a window only when the next is already queued."""

    def queue(start: torch.cuda.Event) -> tuple[torch.cuda.Event, bool]:
        call()
        starved = start.query()
        for _ in range(repeats - 1):
            call()
        return _mark(), starved

    start = _mark()
    stop, starved = queue(start)
    while True:
        following = queue(stop)
        stop.synchronize()
        yield Window(start.elapsed_time(stop), starved)
        start, (stop, starved) = stop, following


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
