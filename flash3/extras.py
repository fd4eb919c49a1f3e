"""A call's optional tensors other than lengths: their checks, and the form in which a path takes them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.arguments import check_tensor
from flash3.block_mask import BlockMask
from flash3.buffers import check_device
from flash3.problem import E4M3, Descales, Problem, Terms

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Extras(NamedTuple):
    """As the caller gave them. A call that has none carries None instead, and skips all of this file."""

    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    attn_mask: Tensor | None = None
    blocks: Tensor | None = None
    seed: Tensor | None = None  # no plan depends on it
    block_size: int = 0

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:-1]

    @property
    def signature(self) -> tuple[object, ...]:
        """All that the checks may look at."""
        return self.block_size, *[
            x if x is None else (x.shape, x.dtype, x.layout, x.device) for x in self[:-2]
        ]


def to_extras(
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    attn_mask: Tensor | None = None,
    block_mask: BlockMask | None = None,
    seed: Tensor | None = None,
) -> Extras | None:
    if (
        q_descale is None and k_descale is None and v_descale is None and alibi_slopes is None
        and sinks is None and attn_mask is None and block_mask is None and seed is None
    ):  # fmt: skip
        return None
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        kind = type(block_mask)
        raise TypeError(
            f"block_mask must be a flash3.BlockMask(layout), got {kind.__module__}.{kind.__name__}"
        )
    blocks, size = (None, 0) if block_mask is None else (block_mask.layout, block_mask.block_size)
    return Extras(q_descale, k_descale, v_descale, alibi_slopes, sinks, attn_mask, blocks, seed, size)


def with_extras(problem: Problem, extras: Extras, kv_dtype: torch.dtype, tree: bool = False) -> Problem:
    """Checks the tensors, and notes in the problem which are there. A tree mask is Sq by Sq."""
    for name, scaled in (("q_descale", problem.dtype), ("k_descale", kv_dtype), ("v_descale", kv_dtype)):
        if (descale := getattr(extras, name)) is not None:
            _check_descale(name, descale, scaled, problem)
    if extras.alibi_slopes is not None:
        shapes = {"(heads,)": (problem.heads,), "(batch, heads)": (problem.batch, problem.heads)}
        _check_by_head("alibi_slopes", extras.alibi_slopes, shapes, problem)
    if extras.sinks is not None:
        _check_by_head("sinks", extras.sinks, {"(heads,)": (problem.heads,)}, problem)
    if extras.attn_mask is not None:
        _check_attn_mask(extras.attn_mask, problem, problem.rows_q if tree else problem.rows_k)
    if extras.blocks is not None:
        _check_blocks(extras.blocks, extras.block_size, problem)
    if all(x is None for x in (extras.alibi_slopes, extras.sinks, extras.attn_mask, extras.blocks)):
        return problem
    return replace(
        problem,
        alibi=extras.alibi_slopes is not None,
        sinks=extras.sinks is not None,
        mask_dtype=None if extras.attn_mask is None else extras.attn_mask.dtype,
        block_size=extras.block_size,
        masks_by_head=any(
            x is not None and x.shape[-3:-2].numel() > 1 for x in (extras.attn_mask, extras.blocks)
        ),
    )


def to_descales(extras: Extras, problem: Problem) -> Descales:
    shape = problem.batch, problem.heads_kv

    def ready(x: Tensor | None) -> Tensor | None:
        if x is None or (x.shape == shape and x.device == problem.device and x.is_contiguous()):
            return x
        return x.to(problem.device).expand(shape).contiguous()

    return Descales(ready(extras.q_descale), ready(extras.k_descale), ready(extras.v_descale))


def to_terms(extras: Extras | None, problem: Problem) -> Terms | None:
    if extras is None:
        return None
    _, _, _, slopes, sinks, mask, blocks, seed, _ = extras
    if slopes is None and sinks is None and mask is None and blocks is None and seed is None:
        return None
    if sinks is not None:
        sinks = (sinks if sinks.dtype == problem.out_dtype else sinks.float()).contiguous()
    return Terms(
        slopes if slopes is None else slopes.float(),
        sinks,
        mask if mask is None else with_axes(mask, 4),
        blocks if blocks is None else with_axes(blocks, 4),
        seed if seed is None else seed.contiguous(),
    )


def with_axes(x: Tensor, axes: int) -> Tensor:
    return x if x.ndim == axes else x[(None,) * (axes - x.ndim)]


def check_broadcast(name: str, x: Tensor, axes: str, wanted: Sequence[int]) -> None:
    pairs = zip(x.shape[::-1], wanted[::-1], strict=False)
    if x.ndim > len(wanted) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"{name} must broadcast to {axes} = {tuple(wanted)}, got shape {tuple(x.shape)}")


def _check_descale(name: str, x: Tensor, scaled: torch.dtype, problem: Problem) -> None:
    check_tensor(name, x)
    if scaled != E4M3:
        raise ValueError(f"{name} applies only to {E4M3} inputs, got {scaled}; pass {name}=None")
    if x.dtype != torch.float32:
        raise TypeError(f"{name} must be torch.float32, got {x.dtype}")
    check_broadcast(name, x, "(batch, heads_kv)", (problem.batch, problem.heads_kv))


def _check_by_head(name: str, x: Tensor, shapes: dict[str, tuple[int, ...]], problem: Problem) -> None:
    check_tensor(name, x)
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {x.dtype}")
    if x.shape not in shapes.values():
        wanted = " or ".join(f"{axes} = {shape}" for axes, shape in shapes.items())
        raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")
    check_device(name, x, problem.device)


def _check_attn_mask(x: Tensor, problem: Problem, keys: int) -> None:
    _check_maskable("attn_mask", x, problem)
    if x.dtype not in (torch.bool, *_FLOATS) or (x.dtype == torch.float64 and problem.dtype.itemsize < 4):
        raise TypeError(
            "attn_mask must be bool, where True keeps, or a bias in float16, bfloat16 or float32, "
            f"or in float64 if q has 32 bits or more; got {x.dtype}"
        )
    check_broadcast(
        "attn_mask", x, "(batch, heads, Sq, Sk)", (problem.batch, problem.heads, problem.rows_q, keys)
    )


def _check_blocks(x: Tensor, size: int, problem: Problem) -> None:
    _check_maskable("block_mask", x, problem)
    wanted = problem.batch, problem.heads, -(-problem.rows_q // size), -(-problem.rows_k // size)
    check_broadcast("block_mask's layout", x, f"(batch, heads, ceil(Sq / {size}), ceil(Sk / {size}))", wanted)


def _check_maskable(name: str, x: Tensor, problem: Problem) -> None:
    check_tensor(name, x)
    if problem.packed_q or problem.packed_k:
        raise ValueError(
            f"{name} is not supported with packed batches, which cu_seqlens describes; "
            "pad them to (batch, seqlen, heads, dim), and pass their lengths as seqused_q and seqused_k"
        )
    if problem.is_8bit:
        raise ValueError(f"{name} is not supported in 8 bits; pass 16-bit inputs, with precision=None")
    check_device(name, x, problem.device)
