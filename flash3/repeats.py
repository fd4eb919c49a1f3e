"""The shortest route, for a dense call that wants only its output: one like the last skips to its launch.

Reading three tensors' properties in Python takes longer than a small kernel does. The guards that PyTorch has
for compiled code compare them all in one call: type, sizes, strides, dtype, device and `requires_grad`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flash3 import dispatch
from flash3.arguments import Options
from flash3.problem import Repeat

TensorGuards: Any = torch._C._dynamo.guards.TensorGuards  # whose stub lacks the tensors

_known: dict[tuple[object, ...], tuple[Callable[..., bool], Repeat]] = {}


def attempt(q: Any, k: Any, v: Any, options: Options) -> Tensor | None:
    """The output, or None if the call must take the usual route."""
    try:
        matches, repeat = _known[q.shape, k.shape, options]
    except (KeyError, AttributeError, TypeError):
        return None
    return repeat(q, k, v) if matches(q, k, v) else None


def learn(q: Any, k: Any, v: Any, options: Options, out: Tensor) -> None:
    """From a call that has just returned `out`."""
    if not type(q) is type(k) is type(v) is Tensor or q.requires_grad or k.requires_grad or v.requires_grad:
        return
    if q is k or q is v or k is v or type(options.window_size) is not tuple:
        return  # guards refuse a tensor that comes twice, and a list is no key
    guards = TensorGuards(q, k, v, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    known = guards.check, dispatch.repeater(q, k, v, options, out)
    dispatch.remember(_known, (q.shape, k.shape, options), known)
