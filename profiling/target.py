"""The program that `flash3 profile` runs under ncu: `python -m flash3.profiling.target CASE FORM PASS`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from flash3.profiling.contest import bind
from flash3.profiling.peers import CONTENDERS, UnsupportedError, lineup
from flash3.profiling.selection import Job, parse_shape, select
from flash3.profiling.serving.peers import FORMS, cache_entrants
from flash3.profiling.workloads import Case, Direction


def job(text: str, contender: str, direction: Direction) -> Job:
    """The one case that a name or shape stands for. Raises ValueError if the contender cannot enter it."""
    case, *others = [parse_shape(text)] if "," in text else select(text)
    if others:
        raise ValueError(f"{text!r} stands for {1 + len(others)} cases; name one, such as {case.name}")
    if direction not in case.directions:
        raise ValueError(f"{case.name} needs --pass {case.directions[0]}")
    if isinstance(case, Case):
        names = [name for name, each in CONTENDERS.items() if each.backward or direction == Direction.FORWARD]
    else:
        names = cache_entrants(list(CONTENDERS), case)
    if contender not in names:
        raise ValueError(f"{contender!r} has no {direction} pass of {text}; choose from {', '.join(names)}")
    lineup(contender if isinstance(case, Case) else FORMS[contender].contender)  # refuses a missing peer
    return case, direction


def prepare(chosen: Job, contender: str) -> Callable[[], object]:
    case, direction = chosen
    if isinstance(case, Case):
        inputs = case.inputs()
        return bind(CONTENDERS[contender].build(case, inputs), case, inputs, direction)
    cached = case.inputs()
    attend = FORMS[contender].build(case, cached)
    return lambda: attend(cached.q, *cached.caches[0])


@contextmanager
def profiled() -> Iterator[None]:
    """ncu sees the kernels that are launched in here, and no others."""
    torch.cuda.synchronize()
    torch.cuda.profiler.start()
    try:
        yield
    finally:
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()


def main(text: str, contender: str, direction: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("flash3 profile needs a CUDA GPU, and PyTorch finds none.")
    try:
        call = prepare(job(text, contender, Direction(direction)), contender)
        call()  # may compile
    except UnsupportedError as error:
        sys.exit(f"{contender} cannot run {text}: {error}")
    with profiled():
        call()


if __name__ == "__main__":
    main(*sys.argv[1:])
