"""Finds the path for a call and runs it. A call whose signature was seen before costs one dict lookup."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flash3.arguments import Options, to_problem
from flash3.buffers import check_like, check_writable
from flash3.eight_bit import EightBit
from flash3.extras import Extras, to_descales, to_terms, with_extras
from flash3.hopper.eight_bit import HopperEightBit
from flash3.hopper.path import HopperPath
from flash3.portable.eight_bit import PortableEightBit
from flash3.portable.path import PortablePath
from flash3.problem import DENSE, E4M3, EightBitPath, Lengths, Path, Problem, Repeat
from flash3.sinks import sink_gradient

MAX_PLANS = 4096
INT32_MAX = 2**31 - 1

_Plan = TypeVar("_Plan")


class Plan(NamedTuple):
    problem: Problem
    path: Path
    converts_lengths: bool

    def ready(self, lengths: Lengths) -> Lengths:
        """The lengths as a path takes them."""
        if not self.converts_lengths:
            return lengths
        device = self.problem.device
        return Lengths(*(x if x is None else to_int32(x, device) for x in lengths))


_plans: dict[tuple[object, ...], Plan] = {}


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Lengths,
    options: Options,
    out: Tensor | None,
    need_lse: bool,
    extras: Extras | None = None,
) -> tuple[Tensor, Tensor | None]:
    found = plan(q, k, v, lengths, options, extras)
    if out is not None:
        claim(out, found.problem, {"q": q, "k": k, "v": v})
    if found.converts_lengths:
        lengths = found.ready(lengths)
    if extras is None:
        return found.path.forward(q, k, v, lengths, out, need_lse)
    problem, path, _ = found
    terms = to_terms(extras, problem)
    if isinstance(path, EightBit):
        return path.forward(q, k, v, lengths, out, need_lse, terms, to_descales(extras, problem))
    return path.forward(q, k, v, lengths, out, need_lse, terms)


def repeater(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor) -> Repeat:
    """A shortcut for dense calls like the one that has just returned `out`."""
    path = plan(q, k, v, DENSE, options).path
    launch = path.repeater(q, k, v, out) if isinstance(path, HopperPath) else None
    return launch or (lambda q, k, v: path.forward(q, k, v, DENSE, None, False)[0])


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
    extras: Extras | None = None,
    need_dbias: bool = False,
    need_dsinks: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """(dq, dk, dv, dbias, dsinks), each like the tensor that the caller gave."""
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    found = plan(q, k, v, lengths, options, extras)
    rest = found.ready(lengths), to_terms(extras, found.problem), need_dbias
    dq, dk, dv, dbias, delta = found.path.backward(dout, q, k, v, out, lse, dlse, *rest)
    if extras is None:
        return dq, dk, dv, None, None
    bias, sinks = extras.attn_mask, extras.sinks
    dbias = None if dbias is None or bias is None else dbias.view(bias.shape)
    dsinks = sink_gradient(sinks, lse, delta, dlse) if need_dsinks and sinks is not None else None
    return dq, dk, dv, dbias, dsinks


def claim(out: Tensor, problem: Problem, inputs: Mapping[str, Tensor]) -> None:
    """Checks a caller's `out`, and marks it as written: autograd cannot see a kernel's writes."""
    check_like("out", out, problem.out_shape, problem.out_dtype, problem.device)
    check_writable(out, inputs)
    torch.autograd.graph.increment_version(out)


def plan(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, extras: Extras | None = None
) -> Plan:
    try:
        return _plans[_signature(q, k, v, lengths, options, extras)]
    except (KeyError, AttributeError, TypeError, ValueError):
        pass  # a new signature, or arguments too malformed to have one: the checks tell which
    problem = to_problem(q, k, v, lengths, options)
    if extras is not None:
        problem = with_extras(problem, extras, k.dtype)
    path = _choose_path(problem)
    ready = all(x is None or is_int32(x, problem.device) for x in lengths)
    return remember(_plans, _signature(q, k, v, lengths, options, extras), Plan(problem, path, not ready))


def remember(plans: dict[tuple[object, ...], _Plan], signature: tuple[object, ...], new: _Plan) -> _Plan:
    if len(plans) >= MAX_PLANS:
        plans.clear()  # plans are cheap to rebuild, and this is atomic across threads
    plans[signature] = new
    return new


def is_int32(x: Tensor, device: torch.device) -> bool:
    """Whether a path can take these lengths or indices as they are."""
    return x.dtype == torch.int32 and x.device == device and (x.stride(-1) == 1 or x.is_contiguous())


def to_int32(x: Tensor, device: torch.device) -> Tensor:
    if x.dtype == torch.int64:
        x = x.clamp(-1, INT32_MAX)  # or an index that is far out of range could wrap to one that is not
    return x.to(device, torch.int32).contiguous()


@cache
def is_hopper(device: torch.device) -> bool:
    # ROCm builds also say "cuda", and report 9.0 for an MI200.
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    )


def has_hopper() -> bool:
    """Whether there is a current GPU, and it is a Hopper."""
    return torch.cuda.is_available() and is_hopper(torch.device("cuda", torch.cuda.current_device()))


def reason(problem: Problem) -> str:
    """Names the path that a problem takes, and why."""
    if suits_kernels(problem):
        return f"Hopper path: {problem.dtype} on {problem.device}, which has compute capability 9.0"
    if is_hopper(problem.device):
        return f"Portable path: the Hopper kernels take float16, bfloat16 and e4m3, not {problem.dtype}"
    return f"Portable path: {problem.device} is not a Hopper GPU"


def suits_kernels(problem: Problem) -> bool:
    return problem.dtype in (torch.float16, torch.bfloat16, E4M3) and is_hopper(problem.device)


def _choose_path(problem: Problem) -> Path:
    if not problem.is_8bit:
        return HopperPath(problem) if suits_kernels(problem) else PortablePath(problem)
    rounded = _choose_eight_bit_path(problem)
    exact = _choose_path(replace(problem, recipe=None, tiling=None)) if problem.recipe else None
    return EightBit(problem, rounded, exact)


def _choose_eight_bit_path(problem: Problem) -> EightBitPath:
    return HopperEightBit(problem) if suits_kernels(problem) else PortableEightBit(problem)


def _signature(
    q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options, extras: Extras | None
) -> tuple[object, ...]:
    """Everything that a plan depends on."""
    scale, causal, (left, right), deterministic, tiling, precision, chunk, softcap, dropout_p = options
    signature: tuple[object, ...] = (
        q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device, k.device, v.device,
        scale, causal, left, right, deterministic, tiling, precision, chunk, softcap, dropout_p,
    )  # fmt: skip
    if lengths is not DENSE:
        for x in lengths:
            signature += (None,) if x is None else (x.shape, x.dtype, x.device, x.is_contiguous())
    if extras is not None:
        signature += (extras.signature,)
    return signature
