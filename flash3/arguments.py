"""Turns a call's arguments into a Problem, or says what is wrong with them.

This runs once for each call signature, so it may look only at what `dispatch._signature` records.
"""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flash3.kernels.config import Tiling
from flash3.problem import E4M3, Lengths, Problem
from flash3.recipe import Precision, Recipe, to_recipe

Window = Sequence[int | None]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, E4M3)
_INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8, torch.uint32)


class Options(NamedTuple):
    """A call's options, as the caller spelled them."""

    softmax_scale: float | None
    causal: bool
    window_size: Window
    deterministic: bool
    tiling: Tiling | None
    precision: Precision = None
    attention_chunk: int = 0
    softcap: float = 0.0
    dropout_p: float = 0.0


def to_lengths(
    k: object, cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None
) -> Lengths:
    if cu_k is None and getattr(k, "ndim", None) == 3:
        cu_k = cu_q
    return Lengths(cu_q, cu_k, used_q, used_k)


def to_problem(q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, options: Options) -> Problem:
    _check_types(q, k, v)
    _check_layout("q", q, "cu_seqlens_q", lengths.cu_seqlens_q)
    _check_layout("k", k, "cu_seqlens_k", lengths.cu_seqlens_k)
    check_shapes(q.shape, k.shape, v.shape)
    check_options(options)
    problem = new_problem(q, v.shape, _batch(q, k, lengths), options)
    if problem.dropout and problem.is_8bit:
        raise ValueError(
            f"dropout_p={problem.dropout} is not supported in 8 bits; pass 16-bit inputs, with precision=None"
        )
    return problem


def new_problem(q: Tensor, v_shape: Sequence[int], batch: int, options: Options) -> Problem:
    *_, rows_q, heads, dim = q.shape
    *_, rows_k, heads_kv, dim_v = v_shape
    return Problem(
        device=q.device,
        dtype=q.dtype,
        batch=batch,
        rows_q=rows_q,
        rows_k=rows_k,
        packed_q=q.ndim == 3,
        packed_k=len(v_shape) == 3,
        heads=heads,
        heads_kv=heads_kv,
        dim=dim,
        dim_v=dim_v,
        scale=_scale(options.softmax_scale, dim),
        window=_window(options, rows_q, rows_k),
        sliding=is_bounded(options.window_size[0]),
        deterministic=bool(options.deterministic),
        tiling=options.tiling,
        recipe=_recipe(options.precision, q.dtype),
        softcap=_softcap(options.softcap),
        chunk=_chunk(options.attention_chunk, rows_k),
        dropout=_dropout(options.dropout_p),
    )


def is_bounded(side: int | None) -> bool:
    return side is not None and bool(side >= 0)


def autocast(name: str, x: Tensor) -> Tensor:
    check_tensor(name, x)
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype.itemsize in (2, 4) and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if eligible else x


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be an ordinary strided tensor, got a sparse or nested one")


def check_options(options: Options) -> None:
    scale, causal, window, deterministic, tiling, _, chunk, softcap, dropout_p = options
    if scale is not None and not isinstance(scale, (float, Real)):
        raise TypeError(f"softmax_scale must be a number or None, got {type(scale).__name__}")
    check_flag("causal", causal)
    check_flag("deterministic", deterministic)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window!r}")
    for side in window:
        if side is not None and not isinstance(side, (int, Integral)):
            raise TypeError(f"each side of window_size must be an int or None, got {window!r}")
    if tiling is not None and not isinstance(tiling, Tiling):
        raise TypeError(f"tiling must be a flash3.Tiling or None, got {type(tiling).__name__}")
    if not isinstance(chunk, (int, Integral)):
        raise TypeError(f"attention_chunk must be an int, or 0 for none, got {type(chunk).__name__}")
    check_number("softcap", softcap)
    check_number("dropout_p", dropout_p)


def check_number(name: str, x: float) -> None:
    if not isinstance(x, (float, Real)):
        raise TypeError(f"{name} must be a number, or 0 for none, got {type(x).__name__}")


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, (int, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {flag!r}")


def check_splits(num_splits: int) -> None:
    if not isinstance(num_splits, (int, Integral)):
        raise TypeError(f"num_splits must be an int, got {type(num_splits).__name__}")
    if num_splits < 0:
        raise ValueError(f"num_splits must be an upper bound, or 0 to set none, got {num_splits}")


def check_float(name: str, x: Tensor) -> None:
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32, float64 or float8_e4m3fn, got {x.dtype}")


def check_integers(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if x.dtype not in _INTEGERS:
        raise TypeError(f"{name} must hold integers, preferably int32, got {x.dtype}")


def _check_types(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
    check_float("q", q)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, got {q.device}, {k.device} and {v.device}")


def _check_layout(name: str, x: Tensor, cu_name: str, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is None and x.ndim != 4:
        raise ValueError(
            f"{name} must be (batch, seqlen, heads, dim), got shape {tuple(x.shape)}; "
            f"for packed (total, heads, dim) input, pass {cu_name} to flash_attn_varlen_func"
        )
    if cu_seqlens is not None and x.ndim != 3:
        raise ValueError(
            f"with {cu_name}, {name} must be packed as (total, heads, dim), got shape {tuple(x.shape)}; "
            f"for padded (batch, seqlen, heads, dim) input, pass {cu_name}=None and seqused_{name}"
        )


def check_shapes(q: torch.Size, k: torch.Size, v: torch.Size, k_name: str = "k", v_name: str = "v") -> None:
    if k[:-1] != v[:-1]:
        raise ValueError(
            f"{k_name} and {v_name} may differ only in head dim, got shapes {tuple(k)} and {tuple(v)}"
        )
    if q[-1] != k[-1]:
        raise ValueError(f"q and {k_name} must have the same head dim, got {q[-1]} and {k[-1]}")
    if 0 in (q[-2], q[-1], v[-2], v[-1]):
        raise ValueError(f"heads and head dims must be at least 1, got q {tuple(q)} and {v_name} {tuple(v)}")
    if q[-2] % k[-2]:
        raise ValueError(
            f"q's heads must be a multiple of {k_name}'s, got {q[-2]} and {k[-2]}; "
            "the layout is (batch, seqlen, heads, dim)"
        )


def _batch(q: Tensor, k: Tensor, lengths: Lengths) -> int:
    counts = {name: x.shape[0] for name, x in (("q", q), ("k", k)) if x.ndim == 4}
    for name, x in zip(Lengths._fields, lengths, strict=True):
        if x is not None:
            counts[name] = count_sequences(name, x)
    return agreed_batch(counts)


def agreed_batch(counts: dict[str, int]) -> int:
    """The number of sequences, on which every argument that has one must agree."""
    batch, *others = set(counts.values())
    if others:
        found = ", ".join(f"{count} in {name}" for name, count in counts.items())
        raise ValueError(f"the number of sequences must agree, got {found}")
    return batch


def count_sequences(name: str, x: Tensor) -> int:
    check_integers(name, x)
    extra = name.startswith("cu_")
    if x.ndim != 1 or x.shape[0] < extra:
        wanted = "(batch + 1,)" if extra else "(batch,)"
        raise ValueError(f"{name} must have shape {wanted}, got {tuple(x.shape)}")
    return x.shape[0] - extra


def _recipe(precision: Precision, dtype: torch.dtype) -> Recipe | None:
    recipe = to_recipe(precision)
    if recipe is not None and dtype == E4M3:
        raise ValueError(
            f"precision={precision!r} quantises wider inputs, and these are {E4M3} already; "
            "drop it, or pass the tensors from before the cast"
        )
    return recipe


def _softcap(softcap: float) -> float:
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or 0 for none, got {softcap}")
    return float(softcap)


def _chunk(attention_chunk: int, rows_k: int) -> int:
    if attention_chunk < 0:
        raise ValueError(f"attention_chunk must be a number of keys, or 0 for none, got {attention_chunk}")
    return min(int(attention_chunk), max(rows_k, 1))


def _dropout(dropout_p: float) -> float:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, got {dropout_p}")
    return float(dropout_p)


def _scale(softmax_scale: float | None, dim: int) -> float:
    if softmax_scale is None:
        return 1 / math.sqrt(dim)
    if not math.isfinite(softmax_scale):
        raise ValueError(f"softmax_scale must be finite, got {softmax_scale}")
    return float(softmax_scale)


def _window(options: Options, rows_q: int, rows_k: int) -> tuple[int | None, int | None]:
    """Each side's distance, or None if it is unbounded or too far away to hide a key."""
    left, right = options.window_size
    if options.causal:
        right = 0
    return (
        int(left) if left is not None and 0 <= left < rows_k - 1 else None,
        int(right) if right is not None and 0 <= right < rows_q - 1 else None,
    )
