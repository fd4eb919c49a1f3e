"""flash3 as the CUDA kernel of aten's flash attention operators.

`_scaled_dot_product_flash_attention` and its backward only transpose their tensors and call these operators
through the dispatcher, as `varlen_attn` and nested tensors do, so they need no kernels of their own. Tensors
are (B, S, H, D) or packed, and masks align bottom right, both as in flash3.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage

from flash3 import cache_dispatch, dispatch, low_level
from flash3.arguments import Options
from flash3.buffers import allocator
from flash3.cache_arguments import CacheOptions
from flash3.cache_interface import varlen_operands
from flash3.dispatch import is_hopper
from flash3.dropout import dropout_seed
from flash3.extras import to_extras
from flash3.hopper.plan import MAX_DIM
from flash3.integrations.pytorch_kernels import in_front
from flash3.problem import DENSE, Lengths

DISPATCH_KEY = "CUDA"

# The two kernels draw different dropout masks, and a backward pass is not told which ran the forward pass.
# So the rng_state of each call with dropout is remembered, for as long as its autograd graph holds it.
_our_states: WeakSet[UntypedStorage] = WeakSet()
_their_states: WeakSet[UntypedStorage] = WeakSet()


@contextmanager
def overridden() -> Iterator[None]:
    with ExitStack() as kernels:
        for name, kernel in KERNELS.items():
            if hasattr(torch.ops.aten, name):
                noted = _note_their_state if kernel is forward else None
                kernels.enter_context(in_front(f"aten::{name}", DISPATCH_KEY, kernel, on_declined=noted))
        yield
    if _our_states:
        _our_states.clear()
        warnings.warn(
            "flash3 was deactivated between the forward and backward passes of attention with dropout. "
            "PyTorch's kernel draws another mask, so its gradients would be wrong; call backward() first",
            RuntimeWarning,
            stacklevel=1,
        )


def _note_their_state(results: tuple[Tensor, ...]) -> None:
    _their_states.add(results[2].untyped_storage())


def forward(query: Tensor, *arguments: Any, **keywords: Any) -> tuple[Tensor | None, ...] | None:
    results = _attend(None, query, *arguments, **keywords)
    if results is None:
        return None
    out, lse, seed = results
    empty = allocator(query)  # calls cannot share these: a compiled CUDA graph wants its outputs in its pool
    state = empty((2,), (1,), torch.uint64) if seed is None else _to_state(seed)
    return out, lse, state, empty((), (), torch.uint64), empty((0,), (1,), query.dtype)


def forward_in_place(*arguments: Any, **keywords: Any) -> Tensor | None:
    results = _attend(*arguments, **keywords)
    return None if results is None else results[1]


def _attend(
    out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **unknown: object,
) -> tuple[Tensor, Tensor | None, Tensor | None] | None:
    """(out, lse, dropout's seed), or None to decline, as for a keyword from some later release."""
    if unknown or return_debug_mask or not suits(query, value, dropout_p):
        return None
    if dropout_p and (out is not None or block_table is not None):
        return None
    if out is None and not query.is_contiguous():
        out = torch.empty_like(query)  # the layout that compiled graphs count on
    window = window_size_left, window_size_right
    options = Options(scale, is_causal, window, False, None, dropout_p=dropout_p)
    seed = dropout_seed(query.device) if dropout_p else None
    extras = to_extras(alibi_slopes=alibi_slopes, seed=seed)
    if block_table is None:
        dense = cum_seq_q is None and cum_seq_k is None and seqused_k is None
        lengths = DENSE if dense else Lengths(cum_seq_q, cum_seq_k, None, seqused_k)
        return *dispatch.forward(query, key, value, lengths, options, out, True, extras), seed
    used = cum_seq_k.diff() if seqused_k is None and cum_seq_k is not None else seqused_k
    operands = varlen_operands(query, key, value, Lengths(cum_seq_q, seqused_k=used), block_table, extras)
    return *cache_dispatch.attend(
        operands, CacheOptions(options, num_splits or 0, varlen=True), out, True
    ), seed


def backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
    **unknown: object,
) -> tuple[Tensor, ...] | None:
    if unknown or grad_out is None or not suits(query, value, dropout_p):
        return None
    if dropout_p and rng_state.untyped_storage() in _their_states:
        return None
    dq, dk, dv = low_level.backward(
        grad_out, query, key, value, out, logsumexp,
        dlse=grad_logsumexp, cu_seqlens_q=cum_seq_q, cu_seqlens_k=cum_seq_k, softmax_scale=scale,
        causal=is_causal, window_size=(window_size_left, window_size_right),
        dropout_p=dropout_p, dropout_seed=_to_seed(rng_state) if dropout_p else None,
    )  # fmt: skip
    return _laid_out(dq, query), _laid_out(dk, key), _laid_out(dv, value)


KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": forward,
    "_flash_attention_forward_no_dropout_inplace": forward_in_place,  # not in torch 2.11
    "_flash_attention_backward": backward,
}


def suits(query: Tensor, value: Tensor, dropout_p: float) -> bool:
    """Whether the Hopper path takes a call, from what both passes are told."""
    return (
        query.dtype in (torch.bfloat16, torch.float16)
        and query.shape[-1] == value.shape[-1] <= MAX_DIM
        and dropout_p < 1
        and is_hopper(query.device)
    )


def _to_state(seed: Tensor) -> Tensor:
    """The seed as the operator's rng_state, two uint64 values, which autograd hands to the backward pass."""
    state = seed.long().view(torch.uint64)
    _our_states.add(state.untyped_storage())
    return state


def _to_seed(state: Tensor) -> Tensor:
    return state.view(torch.int64).int()


def _laid_out(gradient: Tensor, like: Tensor) -> Tensor:
    """A contiguous gradient with the strides of `empty_like`, which compiled graphs count on."""
    if like.is_contiguous():
        return gradient
    wanted = torch.empty_like(like)
    return gradient if wanted.is_contiguous() else wanted.copy_(gradient)
