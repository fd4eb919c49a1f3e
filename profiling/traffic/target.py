"""What `flash3 io` runs under ncu: `python -m flash3.profiling.traffic.target FILE DIM TOKENS...`.

It saves a Story that lacks only the kernels.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from flash3.kernels.config import ROWS
from flash3.profiling import peers, tuning
from flash3.profiling.contest import bind
from flash3.profiling.saved import this_machine
from flash3.profiling.target import profiled
from flash3.profiling.timing import with_peak_memory
from flash3.profiling.traffic.model import FLASH3, STANDARD, Model
from flash3.profiling.traffic.story import Point, Story
from flash3.profiling.workloads import Case, Direction, Inputs

BUILDERS: dict[str, Callable[[Case, Inputs], peers.Attend]] = {
    STANDARD: partial(peers.standard, capped=False),
    # Named, the tiling keeps its tiles whole, so that one M holds at every length.
    FLASH3: lambda case, inputs: peers.ours(case, inputs, tiling=tuning.default_of(case)[1]),
}


def one_head(tokens: int, dim: int) -> Case:
    """The smallest batch there is, so that standard attention fits at as many lengths as it can."""
    return Case(f"{tokens} tokens", "io", (tokens,), 1, 1, dim, dim)


def model_of(case: Case) -> Model:
    _, tiling = tuning.default_of(case)
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Model(case.dim, case.dtype.itemsize, ROWS * tiling.warpgroups, card.multi_processor_count)


def measure(contender: str, case: Case) -> Point:
    """Launches exactly one marker under the profiler, whether or not the call fits in memory."""
    call, peak_bytes = _warmed(contender, case), None
    torch.cuda.empty_cache()  # or a small tensor could split a block that the scores need whole
    with profiled(), suppress(torch.OutOfMemoryError):
        torch.cuda._sleep(1)
        if call:
            peak_bytes = with_peak_memory(call)[1]
    return Point(contender, case.longest, peak_bytes)


def _warmed(contender: str, case: Case) -> Callable[[], object] | None:
    """The call, after a first run that may compile and allocate workspaces. None if it does not fit."""
    torch.cuda.empty_cache()
    try:
        inputs = case.inputs()
        call = bind(BUILDERS[contender](case, inputs), case, inputs, Direction.FORWARD)
        call()
    except torch.OutOfMemoryError:
        return None
    return call


def main(file: str, dim: str, *lengths: str) -> None:
    cases = [one_head(int(tokens), int(dim)) for tokens in lengths]
    model = model_of(cases[0])
    points = [measure(contender, case) for case in cases for contender in BUILDERS]
    Story(this_machine(), model, points).save(Path(file))


if __name__ == "__main__":
    main(*sys.argv[1:])
