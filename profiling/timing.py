"""GPU time, host time and memory of a call, each measured apart from the others."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T")
Call = Callable[[], object]

MAX_REPEATS = 256
FEW_REPEATS = 16  # a call that is still late at so few waits for the GPU of its own accord
CYCLES_PER_US = 2000  # Hopper's top clock; a slower one only sleeps longer


class Cost(NamedTuple):
    """Microseconds for one call."""

    gpu: float
    host: float
    late: bool = False  # the GPU woke before the last call was queued, so `gpu` may hold host time


def time_interleaved(calls: Mapping[str, Call], samples: int = 5, sample_ms: float = 20) -> dict[str, float]:
    """Each call's median GPU time in microseconds, with everything that it launches and no host time."""
    rough = {name: estimate(call) for name, call in calls.items()}
    repeats = {name: min(max(round(1e3 * sample_ms / rough[name].gpu), 1), MAX_REPEATS) for name in calls}
    # The card cools while it sleeps, so all calls get the sleep that the slowest host path needs.
    sleep_us = 1000 + 1.25 * max((rough[name].host * repeats[name] for name in calls), default=0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(samples):
        for name in running_order(list(calls), index):
            cost = _sample(calls[name], repeats[name], sleep_us)
            while cost.late and repeats[name] > FEW_REPEATS:  # the driver queues only about 1000 launches
                repeats[name] //= 2
                cost = _sample(calls[name], repeats[name], sleep_us)
            times[name].append(cost.gpu)
    return {name: median(values) for name, values in times.items()}


def wall_interleaved(
    call: Callable[[], T], settings: list[str], switch: Callable[[str], None], samples: int = 11
) -> tuple[dict[str, T], dict[str, float]]:
    """Under each setting, the last result and the median wall-clock microseconds, after a warm-up."""
    results: dict[str, T] = {}
    times: dict[str, list[float]] = {name: [] for name in settings}
    for index in range(1 + samples):
        for name in running_order(settings, index):
            switch(name)
            torch.cuda.synchronize()
            began = time.perf_counter()
            results[name] = call()
            torch.cuda.synchronize()
            times[name].append(1e6 * (time.perf_counter() - began))
    return results, {name: median(values[1:]) for name, values in times.items()}


def running_order(names: list[str], index: int) -> list[str]:
    """The order of one round. A call inherits the clock that the last one left, so predecessors vary.

    These are the rows of a Latin square. If the names are even in number, each follows every other once.
    """
    zigzag = ((step + 1) // 2 if step % 2 else -(step // 2) for step in range(len(names)))
    return [names[(index + offset) % len(names)] for offset in zigzag]


def host_us(call: Call, samples: int = 9, repeats: int = 100) -> float:
    """The median time that a call holds the Python thread, in microseconds."""
    call()
    return median(_sample(call, repeats, sleep_us=0).host for _ in range(samples))


def with_peak_memory(call: Callable[[], T]) -> tuple[T, int]:
    """The call's result, and the most bytes that it held at once, the result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), torch.cuda.max_memory_allocated() - before


def estimate(call: Call) -> Cost:
    """Good enough to choose a number of repeats."""
    call()  # may compile
    return min(_sample(call, repeats=3, sleep_us=2000) for _ in range(2))  # the host can stall in one


def _sample(call: Call, repeats: int, sleep_us: float) -> Cost:
    """Queues the calls behind a GPU sleep, so that they run back to back however slow the host is."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(int(sleep_us * CYCLES_PER_US))
    start.record()
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    host_s = time.perf_counter() - began
    stop.record()
    late = start.query()
    stop.synchronize()
    return Cost(1e3 * start.elapsed_time(stop) / repeats, 1e6 * host_s / repeats, late)
