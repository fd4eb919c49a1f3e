"""GPU time of calls that run with no pause, so that the card stays at its power limit."""

from collections.abc import Iterator, Mapping
from itertools import islice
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
