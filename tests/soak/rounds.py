"""Runs a round of calls from several threads, each on its own stream, and judges them.

Calls are built and judged on the host, and a thread waits for its stream once a round: on a GPU that other
processes share, a wait costs more than a small call does.
"""

import faulthandler
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import patch

import torch

from tests.cases import DEVICE, GPU, HOPPER, PoisonedMemory, dense
from tests.soak.calls import Attention
from tests.soak.draws import variant_of
from tests.soak.memory import GuardedMemory, moved

THREADS = 4
PATIENCE = 60  # seconds for the device's part of a round


@contextmanager
def watchdog():
    """Prints every thread's stack and ends the process, which cannot go on behind a kernel that hangs."""
    _start_the_clock()
    try:
        with _stopped_for_compiles() if HOPPER else nullcontext():
            yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _start_the_clock():
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=2)


def _stopped_for_compiles():
    from flash3.hopper import compiler

    def build(kernel, original=compiler.build):
        faulthandler.cancel_dump_traceback_later()
        try:
            return original(kernel)
        finally:
            _start_the_clock()

    return patch.object(compiler, "build", build)


@cache
def streams():
    """Each has had its first launch, whose counters flash3 keeps. `None` stands for the default one."""
    found = [None, *(torch.cuda.Stream() if GPU else None for _ in range(THREADS - 1))]
    for stream in found:
        _run_on(stream, {0: Attention(dense(1, 1), False, {})})
    return found


def run_twice(calls):
    """Each seed's two runs, on different threads. The later one takes the short way, with its plan made."""
    seeds = list(calls)
    shares = [seeds[i::THREADS] + seeds[(i + 1) % THREADS :: THREADS] for i in range(THREADS)]
    # Leaving a dispatch mode restores a global flag, which threads would leave set but for this outer one.
    with PoisonedMemory(), ThreadPoolExecutor(THREADS) as pool:
        done = list(pool.map(_run_on, streams(), ({seed: calls[seed] for seed in x} for x in shares)))
    return {seed: [runs[seed] for runs in done if seed in runs] for seed in seeds}


def _run_on(stream, calls):
    # Autograd runs all backward passes of a device on one thread of its own, unless told not to.
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(stream is None):
        placed = moved(calls, DEVICE)
        runs = moved({seed: _run(seed, call) for seed, call in placed.items()}, "cpu")
        if GPU:
            torch.cuda.current_stream().synchronize()
    return runs


def _run(seed, call):
    """The results, or the text of an error."""
    try:
        with GuardedMemory(seed) as memory:
            results = call.run()
        return results | {"intact": memory.intact()}
    except Exception:
        return traceback.format_exc()


def faults(calls, runs):
    for seed, call in calls.items():
        try:
            for run in runs[seed]:
                assert not isinstance(run, str), run
                assert run.pop("intact"), "wrote to a guard band"
            call.judge(runs[seed], seed)
        except AssertionError as error:
            yield f"--soak-seed {seed} ({variant_of(seed)}): {error}\n    {described(call)}"


def described(x):
    if isinstance(x, torch.Tensor):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)} by {x.stride()}"
    if isinstance(x, dict):
        return ", ".join(f"{name}={described(item)}" for name, item in x.items())
    return f"{type(x).__name__}({described(vars(x))})" if hasattr(x, "__dataclass_fields__") else repr(x)
