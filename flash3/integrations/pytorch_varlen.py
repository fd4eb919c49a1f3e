"""A short cut for eager calls of `varlen_attn`.

Its operator is written in Python and calls aten's, which together take longer than a small call of flash3.
Whatever is declined here goes that way, and reaches flash3 all the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import DispatchKey, DispatchKeySet, Tensor

from flash3 import autograd, dispatch
from flash3.arguments import Options
from flash3.integrations import pytorch_ops
from flash3.problem import Lengths

OPERATOR = "torch_attn::_varlen_attn"


@contextmanager
def short_cut() -> Iterator[None]:
    import_module("torch.nn.attention.varlen")  # defines the operator
    backend = pytorch_ops.DISPATCH_KEY
    keys = backend, f"Autograd{backend}"  # inference mode skips the second
    alone, tracked = (DispatchKeySet(getattr(DispatchKey, key)) for key in keys)
    eager = alone.raw_repr(), (alone | tracked).raw_repr()  # no tracing, dispatch mode or tensor subclass
    kernels = {key: _or_original(key, eager) for key in keys}
    library = torch.library.Library("torch_attn", "IMPL")
    try:
        for key, kernel in kernels.items():
            library.impl(OPERATOR, kernel, key, with_keyset=True)
        yield
    finally:
        library._destroy()


def _or_original(key: str, eager: tuple[int, ...]) -> Any:
    original: Any = torch.library.get_kernel(OPERATOR, key)

    def run(keys: DispatchKeySet, *arguments: Any) -> Any:
        results = _attend(*arguments) if keys.raw_repr() in eager else None
        return results or original.call_boxed(keys, *arguments)

    return torch.compiler.disable(run)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    is_causal: bool = False,
    scale: float | None = None,
    window_size: list[int] | None = None,
    enable_gqa: bool = False,
    *others: object,
) -> tuple[Tensor, Tensor | None, Tensor] | None:
    """(out, lse, rng_state). The dispatcher leaves out the last arguments if they have their defaults."""
    if others or cu_seq_k is None or window_size is None or len(window_size) != 2 or query.ndim != 3:
        return None
    rows, heads, columns = query.stride()
    if not (query.is_contiguous() or rows > heads > columns > 0):  # out must be laid out as query is
        return None
    if not (pytorch_ops.suits(query, value, 0.0) and torch.backends.cuda.flash_sdp_enabled()):
        return None
    left, right = window_size
    call = (
        query,
        key,
        value,
        Lengths(cu_seq_q, cu_seq_k),
        Options(scale, is_causal, (left, right), False, None),
    )
    if torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad):
        out, lse = autograd.attend(*call, None)
    else:
        out, lse = dispatch.forward(*call, None, True, None)
    return out, lse, query.new_empty(2, dtype=torch.uint64)
