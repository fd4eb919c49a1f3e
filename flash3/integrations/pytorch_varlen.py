"""A short cut for eager calls of `varlen_attn`.

Its operator is written in Python and calls aten's, which together take longer than a small call of flash3.
Whatever is declined here goes that way, and reaches flash3 all the same.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import torch
from torch import DispatchKey, DispatchKeySet, Tensor
from torch.nn.attention import SDPBackend

from flash3 import routes
from flash3.arguments import Options
from flash3.buffers import allocator
from flash3.integrations import pytorch_ops
from flash3.integrations.pytorch_kernels import in_front
from flash3.problem import Lengths

OPERATOR = "torch_attn::_varlen_attn"
FLASH = SDPBackend.FLASH_ATTENTION.value


@contextmanager
def short_cut() -> Iterator[None]:
    import_module("torch.nn.attention.varlen")  # defines the operator
    backend = pytorch_ops.DISPATCH_KEY
    keys = backend, f"Autograd{backend}"  # inference mode skips the second
    alone, tracked = (DispatchKeySet(getattr(DispatchKey, key)) for key in keys)
    eager = alone, alone | tracked  # no tracing, dispatch mode or tensor subclass
    with ExitStack() as kernels:
        for key in keys:
            kernels.enter_context(in_front(OPERATOR, key, _attend, only_with=eager))
        yield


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
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    backend: int = FLASH,
    return_lse: bool = False,
    *others: object,
) -> tuple[Tensor, Tensor | None, Tensor] | None:
    """(out, lse, rng_state). The dispatcher leaves out the last arguments if they have their defaults."""
    if others or backend != FLASH or not (seqused_k is None and block_table is None and num_splits is None):
        return None
    if cu_seq_k is None or window_size is None or len(window_size) != 2 or query.ndim != 3:
        return None
    rows, heads, columns = query.stride()
    if not (query.is_contiguous() or rows > heads > columns > 0):  # out must be laid out as query is
        return None
    if not (pytorch_ops.suits(query, value, 0.0) and torch.backends.cuda.flash_sdp_enabled()):
        return None
    left, right = window_size
    lengths, options = Lengths(cu_seq_q, cu_seq_k), Options(scale, is_causal, (left, right), False, None)
    out, lse = routes.recorded_if_needed(query, key, value, lengths, options, None, True, None)
    return out, lse, allocator(query)((2,), (1,), torch.uint64)
