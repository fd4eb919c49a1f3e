"""Finds the path for a call and runs it. A call whose signature was seen before costs one dict lookup."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.arguments import Options, to_problem
from flash3.buffers import check_like, check_writable
from flash3.hopper.path import HopperPath
from flash3.portable.path import PortablePath
from flash3.problem import Lengths, Path, Problem

DENSE = Lengths()
MAX_PLANS = 4096


class Plan(NamedTuple):
    problem: Problem
    path: Path
    converts_lengths: bool


_plans: dict[tuple[object, ...], Plan] = {}


def forward(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, out: Tensor | None, need_lse: bool
) -> tuple[Tensor, Tensor | None]:
    problem, path, converts_lengths = plan(q, k, v, lengths, options)
    if out is not None:
        check_like("out", out, problem.out_shape, problem.dtype, problem.device)
        check_writable(out, q, k, v)
        torch.autograd.graph.increment_version(out)  # autograd cannot see a kernel's writes
    if converts_lengths:
        lengths = _convert(lengths, problem.device)
    return path.forward(q, k, v, lengths, out, need_lse)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    lengths: Lengths,
    options: Options,
) -> tuple[Tensor, Tensor, Tensor]:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    problem, path, converts_lengths = plan(q, k, v, lengths, options)
    if converts_lengths:
        lengths = _convert(lengths, problem.device)
    return path.backward(dout, q, k, v, out, lse, dlse, lengths)


def plan(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options) -> Plan:
    try:
        return _plans[_signature(q, k, v, lengths, options)]
    except (KeyError, AttributeError, TypeError, ValueError):
        pass  # a new signature, or arguments too malformed to have one: the checks tell which
    problem = to_problem(q, k, v, lengths, options)
    path = _choose_path(problem)
    ready = all(x is None or _is_ready(x, problem.device) for x in lengths)
    if len(_plans) >= MAX_PLANS:
        _plans.clear()  # plans are cheap to rebuild, and this is atomic across threads
    _plans[_signature(q, k, v, lengths, options)] = new = Plan(problem, path, not ready)
    return new


@cache
def is_hopper(device: torch.device) -> bool:
    # ROCm builds also say "cuda", and report 9.0 for an MI200.
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    )


def reason(problem: Problem) -> str:
    """Names the path that a problem takes, and why."""
    if _suits_kernels(problem):
        return f"Hopper path: {problem.dtype} on {problem.device}, which has compute capability 9.0"
    if is_hopper(problem.device):
        return f"Portable path: the Hopper kernels take float16 and bfloat16, not {problem.dtype}"
    return f"Portable path: {problem.device} is not a Hopper GPU"


def _suits_kernels(problem: Problem) -> bool:
    return problem.dtype in (torch.float16, torch.bfloat16) and is_hopper(problem.device)


def _choose_path(problem: Problem) -> Path:
    return HopperPath(problem) if _suits_kernels(problem) else PortablePath(problem)


def _signature(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options) -> tuple[object, ...]:
    """Everything that a plan depends on."""
    scale, causal, (left, right), deterministic, tiling = options
    signature: tuple[object, ...] = (
        q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
        scale, causal, left, right, deterministic, tiling,
    )  # fmt: skip
    if lengths is not DENSE:
        for x in lengths:
            signature += (None,) if x is None else (x.shape, x.dtype, x.device, x.is_contiguous())
    return signature


def _is_ready(x: Tensor, device: torch.device) -> bool:
    return x.dtype == torch.int32 and x.device == device and x.is_contiguous()


def _convert(lengths: Lengths, device: torch.device) -> Lengths:
    return Lengths(*(x if x is None else x.to(device, torch.int32).contiguous() for x in lengths))
