"""Calls on a cache as custom operators, for torch.compile. Only the one that appends is said to mutate."""

from typing import Any

import torch
from torch import Tensor

from flash3 import cache_dispatch, ops
from flash3.buffers import empty_results
from flash3.cache_arguments import CacheOptions, check_cache_options
from flash3.cache_problem import CacheOperands

_REST = (
    ", ".join(f"Tensor? {name}" for name in CacheOperands._fields[3:])
    + f", SymInt? common_seqlen, SymInt num_splits, bool interleaved, bool varlen, {ops.OPTIONS}"
)
_READ = f"(Tensor q, Tensor k_cache, Tensor v_cache, {_REST}) -> (Tensor, Tensor)"
_APPEND = f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_REST}) -> (Tensor, Tensor)"


def attend(operands: CacheOperands, options: CacheOptions, out: Tensor | None) -> tuple[Tensor, Tensor]:
    operator = read_op if operands.k is None else append_op
    return ops.deliver(operator(*flatten(operands, options)), out)


def flatten(operands: CacheOperands, options: CacheOptions) -> tuple[Any, ...]:
    """The operators' arguments. Lengths have one place as a tensor, and another as an int."""
    check_cache_options(options)
    q, k_cache, v_cache, seqlens, *optional = operands
    each, common = (seqlens, None) if isinstance(seqlens, Tensor) else (None, seqlens)
    flags = bool(options.rotary_interleaved), options.varlen
    rest = common, options.num_splits, *flags, *ops.flatten_options(options.attention)
    return q, k_cache, v_cache, each, *optional, *rest


def _run(*flat: Any) -> tuple[Tensor, Tensor | None]:
    (*tensors, common, num_splits, interleaved, varlen), options = ops.unflatten_options(flat)
    operands = CacheOperands(*tensors)
    if common is not None:
        operands = operands._replace(seqlens=common)
    return cache_dispatch.attend(operands, CacheOptions(options, num_splits, interleaved, varlen), None, True)


def _shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, v_cache.shape[-1])


def _append_shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """Makes the layout of a cache static if its offset is symbolic, as that of kv[1] can be.

    Inductor in PyTorch 2.11 hands an operator such a view at offset 0 if the operator mutates it.
    """
    for cache in (k_cache, v_cache):
        if isinstance(cache.storage_offset(), torch.SymInt):
            for size in (*cache.shape, *cache.stride(), cache.storage_offset()):
                int(size)  # which guards on its value
    return _shapes(q, k_cache, v_cache)


read_op = torch.library.custom_op("flash3::read_cache", _run, mutates_args=(), schema=_READ)
append_op = torch.library.custom_op(
    "flash3::append_to_cache", _run, mutates_args=("k_cache", "v_cache"), schema=_APPEND
)
read_op.register_fake(_shapes)
append_op.register_fake(_append_shapes)
