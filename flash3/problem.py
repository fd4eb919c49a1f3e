"""What a call asks for, once its arguments are checked: the contract between the interface and a path."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flash3.kernels.config import Tiling


class Lengths(NamedTuple):
    """Per-sequence lengths: contiguous int32 tensors on the inputs' device, or None.

    Sequence b owns the rows cu_seqlens[b]:cu_seqlens[b + 1] of a packed (total, H, D) tensor, or entry b
    of a padded (B, S, H, D) one, and uses the first seqused[b] of them. No path reads these on the host
    to launch work on a GPU, so each clamps them to the tensor instead of trusting them.
    """

    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """The sizes and options of one call. It holds no tensor, so it can key a cache."""

    device: torch.device
    dtype: torch.dtype
    batch: int  # sequences
    rows_q: int  # Sq, or the total number of tokens if packed_q
    rows_k: int
    packed_q: bool  # q is (total, H, D) and cu_seqlens_q is given
    packed_k: bool
    heads: int
    heads_kv: int
    dim: int
    dim_v: int
    scale: float  # any finite value
    window: tuple[int | None, int | None]  # distances, None where unbounded; causal is (None, 0)
    sliding: bool = False  # the call bounds the window's left side, whether or not that binds at this length
    deterministic: bool = False
    tiling: Tiling | None = None  # the user's override of the forward tiling

    @property
    def out_shape(self) -> tuple[int, ...]:
        rows = (self.rows_q, self.heads, self.dim_v)
        return rows if self.packed_q else (self.batch, *rows)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        rows = (self.heads, self.rows_q)
        return rows if self.packed_q else (self.batch, *rows)


class Path(Protocol):
    """One way to compute a Problem. Building it launches and compiles nothing.

    Tensors may have any strides and alignment, and any size may be zero. Results are contiguous. Rows
    that belong to no sequence, lie past seqused or see no key get out 0, LSE -inf and gradient 0.
    """

    def describe(self) -> str:
        """The tiling that would run, and why."""

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns (out, lse), writing into `out` if it is given. The LSE is None unless needed."""

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        dlse: Tensor | None,
        lengths: Lengths,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns (dq, dk, dv), with P recomputed from `lse`, which may cover more keys than k holds."""
