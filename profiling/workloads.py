"""The benchmark's cases, and the work that each one cannot avoid."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import accumulate, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flash3.profiling.terms import BLOCK_SIZE, PLAIN, Terms

# What an H100 SXM sustains on a large GEMM, in 16 and in 8 bits, and on a large copy.
PEAK_FLOPS = 810e12
PEAK_FLOPS_8BIT = 1320e12
PEAK_BANDWIDTH = 3.0e12

EIGHT_BIT = "8bit"  # the group in which the 8-bit contenders join the others
MASKED = "masked"  # the group with mask tensors
FLEX = "flex"  # the group that is measured against FlexAttention


class Direction(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"


class Inputs(NamedTuple):
    """Tensors in (B, S, H, D), or in (total, H, D) with cu_seqlens when the case is ragged."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    cu_seqlens: Tensor | None
    options: dict[str, Any]  # flash3's keywords for the case's terms

    @property
    def learned(self) -> list[Tensor]:
        """The options that need a gradient."""
        return [each for each in self.options.values() if isinstance(each, Tensor) and each.requires_grad]


@dataclass(frozen=True)
class Workload(ABC):
    """What every kind of case has."""

    name: str
    group: str
    lengths: tuple[int, ...]
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    heads_first: bool = field(default=False, kw_only=True)  # tensors are views of (B, H, S, D) ones

    @property
    def longest(self) -> int:
        return max(self.lengths)

    @property
    @abstractmethod
    def directions(self) -> tuple[Direction, ...]:
        """The passes that are worth timing."""

    def _laid_out(self, normal: Callable[..., Tensor], *sizes: int) -> Tensor:
        """A tensor whose sizes end in (rows, heads, dim), with the case's strides."""
        if not self.heads_first:
            return normal(*sizes)
        *batch, rows, heads, dim = sizes
        return normal(*batch, heads, rows, dim).transpose(-3, -2)

    def _describe(self, ragged: bool, *features: str) -> str:
        count = len(self.lengths)
        parts = [
            f"{count} sequences" if ragged else f"B{count} S{self.longest}",
            f"H{self.heads}" + (f"/{self.heads_kv}" if self.heads_kv != self.heads else ""),
            f"D{self.dim}" + (f"/{self.dim_v}" if self.dim_v != self.dim else ""),
            "causal" if self.causal else "",
            *features,
            "fp16" if self.dtype == torch.float16 else "",
            "heads first" if self.heads_first else "",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class Case(Workload):
    """One attention problem. `lengths` count the queries, and in self-attention the keys too."""

    window: tuple[int, int] = (-1, -1)
    ragged: bool = False
    deterministic: bool = False
    terms: Terms = PLAIN
    cross_keys: int | None = None  # of each sequence, in cross-attention
    only: Direction | None = None  # the one pass that the case stands for

    def __post_init__(self) -> None:
        if self.cross_keys and (self.masked or self.ragged or self.terms != PLAIN):
            raise ValueError("a cross-attention case must be dense, with no mask or other term")

    @property
    def most_keys(self) -> int:
        return self.cross_keys or self.longest

    @property
    def eight_bit(self) -> bool:
        return self.group == EIGHT_BIT

    @property
    def directions(self) -> tuple[Direction, ...]:
        """Determinism changes only the backward pass, and 8 bits only the forward."""
        if self.only:
            return (self.only,)
        if self.eight_bit:
            return (Direction.FORWARD,)
        return (Direction.BACKWARD,) if self.deterministic else tuple(Direction)

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @property
    def windowed(self) -> bool:
        return self.window != (-1, -1)

    @property
    def masked(self) -> bool:
        return self.causal or self.windowed

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query can see before and after its own."""
        left, right = (side if side >= 0 else max(self.longest, self.most_keys) for side in self.window)
        return left, 0 if self.causal else right

    @property
    def shape(self) -> str:
        return self._describe(
            self.ragged,
            f"Sk {self.cross_keys}" if self.cross_keys else "",
            f"window {self.window}" if self.windowed else "",
            *self.terms.labels,
            "deterministic" if self.deterministic else "",
            "8-bit" if self.eight_bit else "",
        )

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """The causal and window mask, on positions that broadcast against each other."""
        left, right = self.reach
        return (key >= query - left) & (key <= query + right)

    def pairs(self) -> int:
        """Visible (query, key) pairs of all heads. Padding and layouts are for cases with no other mask."""
        if self.cross_keys:
            return self.heads * sum(self.lengths) * self.cross_keys
        if self.terms.key_lengths:
            return self.heads * self.longest * sum(self.terms.key_lengths)
        if self.terms.sparse:
            sizes = (torch.arange(self.longest) // BLOCK_SIZE).bincount()
            areas = self.terms.layout(self.heads, self.longest) * sizes[:, None] * sizes
            return len(self.lengths) * int(areas.sum())
        hidden = (max(length - 1 - side, 0) for length in self.lengths for side in self.reach)
        square = sum(length**2 for length in self.lengths)
        return self.heads * (square - sum(edge * (edge + 1) // 2 for edge in hidden))

    def flops(self, direction: Direction) -> int:
        forward = direction == Direction.FORWARD
        depth = self.dim + self.dim_v if forward else 3 * self.dim + 2 * self.dim_v
        return 2 * depth * self.pairs()

    def traffic(self, direction: Direction) -> int:
        """Bytes of q, k and v without padding, out and a bias, each moved once; backward, gradients too."""
        query_rows = self.heads * sum(self.lengths)
        key_rows = self.heads_kv * sum(self.cross_keys or length for length in self.lengths)
        elements = (query_rows + key_rows) * (self.dim + self.dim_v)
        if self.eight_bit:  # out is in 16 bits
            return elements + query_rows * self.dim_v
        padding = sum(self.longest - keys for keys in self.terms.key_lengths)
        bias = self.terms.bias * self.heads * self.longest**2
        moved = elements - padding * self.heads_kv * (self.dim + self.dim_v) + bias
        gradients = elements + self.terms.bias_grad * bias if direction == Direction.BACKWARD else 0
        return (moved + gradients) * self.dtype.itemsize

    def floor_us(self, direction: Direction) -> float:
        peak = PEAK_FLOPS_8BIT if self.eight_bit else PEAK_FLOPS
        return 1e6 * max(self.flops(direction) / peak, self.traffic(direction) / PEAK_BANDWIDTH)

    def inputs(self, device: str = "cuda") -> Inputs:
        """Standard normal tensors, the same on every call."""
        normal = normal_source(self.dtype, device)
        rows = (sum(self.lengths),) if self.ragged else (len(self.lengths), self.longest)
        key_rows = rows if self.ragged else (len(self.lengths), self.most_keys)
        return Inputs(
            q=self._laid_out(normal, *rows, self.heads, self.dim),
            k=self._laid_out(normal, *key_rows, self.heads_kv, self.dim),
            v=self._laid_out(normal, *key_rows, self.heads_kv, self.dim_v),
            dout=self._laid_out(normal, *rows, self.heads, self.dim_v),
            cu_seqlens=torch.tensor(self.offsets, dtype=torch.int32, device=device) if self.ragged else None,
            options=self.terms.options(self.heads, self.longest, normal, device),
        )


def normal_source(dtype: torch.dtype, device: str) -> Callable[..., Tensor]:
    """A function from sizes to standard normal tensors. Every source gives the same series."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda *sizes: torch.randn(sizes, generator=generator, device=device, dtype=dtype)


def lognormal_lengths(seed: int, median: int, sigma: float, cap: int, total: int) -> tuple[int, ...]:
    """Lengths in [1, cap] that add up to `total`; the last is cut to fit."""
    rng = random.Random(seed)
    lengths: list[int] = []
    while total:
        lengths.append(min(max(int(rng.lognormvariate(math.log(median), sigma)), 1), cap, total))
        total -= lengths[-1]
    return tuple(lengths)


def chat_lengths(total: int) -> tuple[int, ...]:
    return lognormal_lengths(seed=2, median=150, sigma=0.8, cap=2048, total=total)


def _sweep(group: str, lengths: Sequence[int], prefix: str = "") -> list[Case]:
    """The paper's grid: 16k tokens a batch and a hidden size of 2048."""
    cases = []
    for dim, causal, length in product((64, 128, 256), (False, True), lengths):
        name = f"{prefix}d{dim}-s{length}" + ("-causal" if causal else "")
        heads = 2048 // dim
        cases.append(Case(name, group, (length,) * (16384 // length), heads, heads, dim, dim, causal))
    return cases


_LLAMA = Case("llama-8k", "model", (8192,) * 2, 32, 8, 128, 128, causal=True)
_DOCUMENTS = lognormal_lengths(seed=1, median=600, sigma=1.2, cap=8192, total=32768)
_CHAT = chat_lengths(32768)
_SENTENCES = lognormal_lengths(seed=3, median=40, sigma=0.7, cap=512, total=65536)
_KEYS = tuple(256 + (2048 - 256) * index // 15 for index in range(16))

KEY_PADDING = Case("key-padding", MASKED, (2048,) * 16, 16, 16, 128, 128, terms=Terms(key_lengths=_KEYS))
BIAS = Case("bias", MASKED, (1024,) * 16, 16, 16, 64, 64, terms=Terms(bias=True))
BIAS_GRAD = replace(BIAS, name="bias-grad", terms=Terms(bias=True, bias_grad=True))
DROPOUT = Case("gpt2-dropout", "model", (1024,) * 16, 16, 16, 64, 64, causal=True, terms=Terms(dropout_p=0.1))
SOFTCAP = Case("softcap-d256", "model", (4096,) * 4, 16, 8, 256, 256, causal=True, terms=Terms(softcap=50.0))
ALIBI = Case("alibi", FLEX, (8192,) * 2, 16, 16, 128, 128, causal=True, terms=Terms(alibi=True))
BLOCK_SPARSE = replace(ALIBI, name="block-sparse", causal=False, terms=Terms(density=0.25))

CASES = {
    case.name: case
    for case in (
        *_sweep("long", (4096, 16384)),
        *_sweep("short", (512, 1024)),
        _LLAMA,
        Case("mla-prefill-4k", "model", (4096,) * 2, 32, 32, 192, 128, causal=True),
        Case("window-128", "model", (8192,) * 2, 64, 8, 64, 64, causal=True, window=(127, 0)),
        Case("window-1024", "model", (8192,) * 2, 32, 16, 128, 128, causal=True, window=(1023, 0)),
        Case("vit-197", "model", (197,) * 256, 16, 16, 64, 64),
        Case("dit-d72", "model", (1024,) * 32, 16, 16, 72, 72),
        Case("video-32k", "model", (32760,), 12, 12, 128, 128),
        replace(_LLAMA, name="llama-8k-deterministic", deterministic=True),
        DROPOUT,
        SOFTCAP,
        Case("documents", "varlen", _DOCUMENTS, 32, 8, 128, 128, causal=True, ragged=True),
        Case("chat", "varlen", _CHAT, 32, 8, 128, 128, causal=True, ragged=True),
        Case("sentences", "varlen", _SENTENCES, 12, 12, 64, 64, ragged=True),
        KEY_PADDING,
        BIAS,
        BIAS_GRAD,
        ALIBI,
        BLOCK_SPARSE,
        *_sweep(EIGHT_BIT, (4096, 16384), prefix="8bit-"),
    )
}
