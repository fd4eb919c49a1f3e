"""Runs the contenders on one case: compile, check, then time those that were right."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from flash3.profiling.check import TOLERANCE, TOLERANCE_8BIT, Output, Reference
from flash3.profiling.continuous import HostBoundError, time_sustained
from flash3.profiling.dropout import COARSE_STEP, FINE_STEP, Drawn, drawn_by, rewind
from flash3.profiling.peers import CONTENDERS, Attend, UnsupportedError, entrants
from flash3.profiling.results import Result, Run
from flash3.profiling.timing import time_interleaved, with_peak_memory
from flash3.profiling.workloads import Case, Direction, Inputs


def contest(case: Case, direction: Direction, names: Sequence[str], sustained: bool = False) -> Result:
    """Times the named contenders side by side. One that refuses or is wrong gets a note and no time."""
    inputs = case.inputs()
    shared = None if case.terms.dropout_p else Reference(case, inputs, direction)
    calls: dict[str, Callable[[], Output]] = {}
    runs: dict[str, Run] = {}
    for name in entrants(names, case, direction):
        tolerance = TOLERANCE_8BIT if CONTENDERS[name].eight_bit_of else TOLERANCE
        try:
            attend = CONTENDERS[name].build(case, inputs)
            rewind(case)
            call = bind(attend, case, inputs, direction)
            if shared:
                runs[name] = audit(call, case, shared, tolerance)
            else:
                runs[name] = _audit_dropout(
                    call, case, inputs, direction, drawn_by(attend, case, inputs, direction)
                )
            if not runs[name].wrong:
                calls[name] = call
        except Exception as error:  # each peer refuses in its own way
            runs[name] = refusal(error)
    try:
        times = time_sustained(calls) if sustained else time_interleaved(calls)
        runs |= {name: replace(runs[name], us=us) for name, us in times.items()}
    except HostBoundError as error:  # a ratio to the remaining peers would flatter flash3
        runs |= {name: replace(runs[name], note=str(error)) for name in calls}
    flops, floor_us = case.flops(direction), case.floor_us(direction)
    return Result(case.name, case.group, case.shape, direction, flops, floor_us, runs, sustained=sustained)


def bind(attend: Attend, case: Case, inputs: Inputs, direction: Direction) -> Callable[[], Output]:
    """The call to time: the forward pass, or the backward pass alone on a retained graph.

    The forward pass is that of inference, unless an option needs a gradient.
    """
    q, k, v, dout = inputs[:4]
    if direction == Direction.BACKWARD or inputs.learned:
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
    if direction == Direction.FORWARD:
        return lambda: attend(q, k, v)
    out, leaves = attend(q, k, v), [q, k, v, *inputs.learned]

    def backward() -> Output:
        with _deterministic_torch() if case.deterministic else nullcontext():
            return torch.autograd.grad(out, leaves, dout, retain_graph=True)

    return backward


def judge(run: Run, error: float, tolerance: float) -> Run:
    """The run with its error, or in its place a note that it was wrong."""
    if error == math.inf:
        return Run(wrong=True, note="wrong: misshapen or not finite")
    if error > tolerance:
        return Run(error=error, wrong=True, note=f"wrong: off by {error:.1%}")
    return replace(run, error=error)


def refusal(error: Exception) -> Run:
    """The run of a contender that raised."""
    torch.cuda.synchronize()  # raises if the CUDA context is lost, which no later result survives
    if isinstance(error, UnsupportedError):
        return Run(note=str(error))
    first_line = str(error).strip().partition("\n")[0]
    return Run(note=f"{type(error).__name__}: {first_line[:200]}")


def audit(call: Callable[[], Output], case: Case, reference: Reference, tolerance: float) -> Run:
    """Judges the second call, because the timed ones also run on whatever state an earlier call left."""
    first = call()
    _poison(first)
    rewind(case)
    output, peak_bytes = with_peak_memory(call)
    run = judge(Run(peak_bytes=peak_bytes), reference.error(output), tolerance)
    if case.deterministic and not run.wrong and not all(map(torch.equal, first, output)):
        return Run(error=run.error, wrong=True, note="wrong: two calls differ")
    return run


def _audit_dropout(
    call: Callable[[], Output], case: Case, inputs: Inputs, direction: Direction, drawn: Drawn
) -> Run:
    """Judges a call against the mask that it drew, and that mask by its rate."""
    dropout_p = case.terms.dropout_p
    remark = f"drops {drawn.rate:.1%} of the weights for a dropout_p of {dropout_p:g}"
    if not drawn.within(COARSE_STEP, dropout_p):
        return Run(wrong=True, note=f"wrong: {remark}")
    run = audit(call, case, Reference(case, inputs, direction, drawn.factors), TOLERANCE)
    return run if run.wrong or drawn.within(FINE_STEP, dropout_p) else replace(run, note=remark)


def _poison(output: Output) -> None:
    """Leaves NaN in the blocks that the next result will reuse, in place of a rival's right answer."""
    tensors = [output] if isinstance(output, torch.Tensor) else output
    blocks = [torch.full_like(tensor, math.nan) for tensor in tensors]
    del blocks


@contextmanager
def _deterministic_torch() -> Iterator[None]:
    """PyTorch's switch, the only one that its own kernels read, without the fills that it adds."""
    settings: Any = torch.utils.deterministic
    enabled, fill = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled)
        settings.fill_uninitialized_memory = fill
