"""What a call costs on the host: every time, and the first time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module

import torch

from flash3.profiling.contest import bind, contest
from flash3.profiling.peers import CONTENDERS, ours
from flash3.profiling.timing import host_us
from flash3.profiling.workloads import Case, Direction

SMALL = Case("small", "latency", (128,), 8, 8, 128, 128)


def host_times(names: Sequence[str]) -> dict[str, float]:
    """Microseconds of host time for a small eager forward call."""
    # Pinning SDPA to cuDNN costs host time that its users do not pay.
    unpinned = ["sdpa" if name == "cudnn" else name for name in names]
    working = contest(SMALL, Direction.FORWARD, unpinned).times
    inputs = SMALL.inputs()
    return {name: host_us(partial(CONTENDERS[name].build(SMALL, inputs), *inputs[:3])) for name in working}


def first_call_times(directions: Sequence[Direction]) -> dict[str, dict[str, float]]:
    """Seconds for flash3's first call in a new process: with an empty disk cache, then with that one."""
    command = [sys.executable, "-m", __name__, *directions]
    times: dict[str, dict[str, float]] = {direction: {} for direction in directions}
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "cached"):
            printed = subprocess.check_output(command, env=os.environ | {"FLASH3_CACHE_DIR": cache})
            for direction, seconds in json.loads(printed.splitlines()[-1]).items():
                times[direction][state] = seconds
    return times


def _first_call(direction: Direction) -> float:
    inputs = SMALL.inputs()
    call = bind(ours(SMALL, inputs), SMALL, inputs, direction)
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def _finish_imports() -> None:
    """Loads the compiler, and what PyTorch loads on the first backward pass of any kind."""
    import_module("cutlass.cute")
    import_module("tvm_ffi")
    leaf = torch.ones(1, device="cuda", requires_grad=True)
    torch.autograd.grad(leaf + leaf, leaf, torch.ones_like(leaf))


if __name__ == "__main__":
    _finish_imports()
    print(json.dumps({direction: _first_call(Direction(direction)) for direction in sys.argv[1:]}))
