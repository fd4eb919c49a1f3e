"""Describes a mask of transformers in flash3's terms, once for each forward pass.

The model gets the very mask that `eager` would, since some models slice it, add to it or apply it themselves.
Its description rides along as an attribute. Whatever a model derives from the mask has no such attribute, and
is applied as a tensor, so nothing is ever lost.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from inspect import getclosurevars
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from flash3.problem import Repeat

MaskFunction = Callable[..., Tensor]


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees: those that every field allows."""

    causal: bool = False
    left: int | None = None  # the sides of flash3's window_size
    right: int | None = None
    sequence_ids: Tensor | None = None  # (batch, Sq): a run of equal ids is one packed sequence
    used: Tensor | None = None  # (batch,): the slots of a static cache that are filled
    attn_mask: Tensor | None = None

    @cached_property
    def cu_seqlens(self) -> Tensor | None:
        """Of the flattened batch. Only the first layer that asks waits for the device."""
        if (ids := self.sequence_ids) is None:
            return None
        starts = ids.diff(prepend=ids[:, :1] - 1).flatten()
        return torch.nn.functional.pad(starts, (0, 1), value=1).nonzero().flatten().int()

    @cached_property
    def repeats(self) -> dict[tuple[object, ...], Repeat | None]:
        """What the first layer of a decoding step leaves for the later ones, by their arguments."""
        return {}


class LazyMask(Tensor):
    """A mask that takes no memory until an operator reads it."""

    flash3_pattern: Pattern | None
    build: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @cached_property
    def dense(self) -> Tensor:
        self.flash3_pattern = None  # the reader may also write
        return self.build()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default and args[0].flash3_pattern:  # as checkpointing does
            mask = args[0]
            return _lazy(mask.build, mask.flash3_pattern, mask.shape, mask.dtype, mask.device)
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def pattern_of(mask: Tensor) -> Pattern:
    pattern: Pattern | None = getattr(mask, "flash3_pattern", None)
    if pattern is not None:
        return pattern
    if mask.ndim != 4:
        raise ValueError(
            f"attention_mask must be (batch, heads or 1, Sq or 1, Sk), got shape {tuple(mask.shape)}"
        )
    return Pattern(attn_mask=mask.dense if isinstance(mask, LazyMask) else mask)


def make_mask(
    *, dtype: torch.dtype = torch.float32, allow_is_causal_skip: bool = False, **request: Any
) -> Tensor:
    """The function of `AttentionMaskInterface`. It takes the arguments of `masking_utils.sdpa_mask`."""
    request["allow_is_bidirectional_skip"] = False
    if isinstance(offset := request.get("q_offset"), Tensor):
        request["q_offset"] = offset.clone()  # a static cache advances it in place
    build = partial(masking_utils.eager_mask, dtype=dtype, **request)
    # A step on a static cache never allows the skip. Its mask is small and goes into a CUDA graph, so it is
    # a plain tensor. So is one that a compiler traces, which drops it if nothing reads it.
    is_lazy = not is_compiling() and (request["q_length"] > 1 or allow_is_causal_skip)
    pattern = _describe(may_wait=is_lazy, **request)
    if pattern is None:
        pattern = Pattern(attn_mask=masking_utils.sdpa_mask(allow_is_causal_skip=False, **request))
    if is_lazy:
        shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        return _lazy(build, pattern, shape, dtype, request.get("device", "cpu"))
    mask = build().contiguous()
    mask.flash3_pattern = pattern
    return mask  # type: ignore[no-any-return]


def _lazy(
    build: Callable[[], Tensor], pattern: Pattern, shape: Any, dtype: torch.dtype, device: Any
) -> Tensor:
    mask: LazyMask = Tensor._make_wrapper_subclass(LazyMask, shape, dtype=dtype, device=device)
    mask.build, mask.flash3_pattern = build, pattern
    return mask


def _describe(
    *,
    may_wait: bool,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,  # set if the model has added a function of its own
    device: Any = "cpu",
    **_: Any,
) -> Pattern | None:
    """None if only a dense mask can say it."""
    pattern = None if use_vmap else _recognise(mask_function, Pattern())
    if pattern is None:
        return None
    end = q_offset + q_length - kv_offset  # flash3 aligns the last query with the last key in use
    if isinstance(end, Tensor) or end != kv_length:
        if pattern.causal and (isinstance(end, Tensor) or end < kv_length):
            used = torch.zeros(batch_size, dtype=torch.int32, device=device).add_(end)
            pattern = replace(pattern, used=used)
        elif pattern.causal or pattern.left is not None:
            return None
    if pattern.sequence_ids is not None:
        is_plain = attention_mask is None and pattern.used is None and q_length == kv_length
        return pattern if is_plain else None
    if attention_mask is None:
        return pattern
    is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_token = is_token[:, kv_offset : kv_offset + kv_length].bool()
    if may_wait and not is_tracing(is_token) and is_token.all():
        return pattern
    # A view's strides would change with every token, and a compiled step with them.
    return replace(pattern, attn_mask=is_token[:, None, None, :].clone(memory_format=torch.contiguous_format))


def _recognise(function: MaskFunction, pattern: Pattern) -> Pattern | None:
    """Narrows a pattern by one of the mask functions that transformers composes. None for any other."""
    if function is masking_utils.causal_mask_function:
        return replace(pattern, causal=True)
    if function is masking_utils.bidirectional_mask_function:
        return pattern
    if is_compiling() or getattr(function, "__module__", None) != masking_utils.__name__:
        return None  # the compiler cannot look into a closure
    match function.__qualname__.partition(".")[0], getclosurevars(function).nonlocals:
        case "and_masks", {"mask_functions": parts}:
            for part in parts:
                if (narrower := _recognise(part, pattern)) is None:
                    return None
                pattern = narrower
            return pattern
        case "sliding_window_overlay", {"sliding_window": int(size)} if pattern.left is None and size > 0:
            return replace(pattern, left=size - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if pattern.left is None:
            return replace(pattern, left=size, right=size)
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids} if pattern.sequence_ids is None:
            return replace(pattern, sequence_ids=ids)
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            return _recognise(inner, pattern)  # within a sequence, distances are the same in positions
    return None
