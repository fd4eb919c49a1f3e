"""What a call asks for, once its arguments are checked: the contract between the interface and a path.

Within a sequence of Sq queries and Sk keys, query i lies at p = i + Sk - Sq. Its score for key j is

    s = scale * q . k;    s = softcap * tanh(s / softcap);    s -= slope * |p - j|;    s += bias[i, j]

and then the masks apply: the window, j // chunk == p // chunk (rounding down), a boolean attn_mask and the
blocks. A bias of -inf hides its key. Any other is added in float32, so a row whose every bias is the dtype's
minimum has equal weights. A sink joins the denominator and the LSE. Dropout comes last, and leaves the LSE.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flash3.kernels.config import Tiling
from flash3.recipe import Recipe

E4M3 = torch.float8_e4m3fn

# Makes an earlier call again, on the q, k and v that begin where these three tensors do, and returns its
# output, or None if an address is unaligned. The caller vouches that all else is the same.
Repeat = Callable[[Tensor, Tensor, Tensor], Tensor | None]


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


DENSE = Lengths()


class Descales(NamedTuple):
    """What e4m3 inputs are multiplied by: contiguous float32 (batch, heads_kv) on their device, or None."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


class Terms(NamedTuple):
    """The tensors that shape the scores, on the inputs' device. A call with none has None in place of this.

    Each axis of attn_mask and blocks is 1 or full, and has any stride. They are indexed by the positions
    within a sequence, and never come with packed batches or 8-bit queries.
    """

    alibi_slopes: Tensor | None = None  # float32 (heads,) or (batch, heads), with any strides
    sinks: Tensor | None = None  # contiguous (heads,), in float32 or the output's dtype
    attn_mask: Tensor | None = None  # (batch, heads, Sq, Sk): True keeps, or a bias in any float of 16+ bits
    blocks: Tensor | None = None  # bool (batch, heads, ceil(Sq / block_size), ceil(Sk / block_size))
    seed: Tensor | None = None  # contiguous int32 (2,); see kernels/dropout_format.py


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None  # contiguous, with attn_mask's shape and dtype; None unless needed
    delta: Tensor  # rowsum(dout * out) - dlse, like the LSE. Rows that see no key may hold even NaN


class RoundTrip(NamedTuple):
    """The inputs as 8-bit attention sees them, in their own dtype and shapes. Unused rows may hold NaN."""

    q: Tensor  # dequantised and rotated back
    k: Tensor  # the same, and still centred
    v: Tensor
    centre: Tensor | None  # float32 (batch, heads_kv, dim); None without centring
    shift: Tensor | None  # the original q . centre, float32 and laid out as the LSE


def out_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == E4M3 else dtype


@dataclass(frozen=True)
class Problem:
    """The sizes and options of one call. It holds no tensor, so it can key a cache."""

    device: torch.device
    dtype: torch.dtype  # of the inputs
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
    recipe: Recipe | None = None  # None for inputs that are not quantised, or are in e4m3 already
    softcap: float = 0.0  # positive, or 0 for none
    chunk: int = 0  # at most max(rows_k, 1); 0 for none
    dropout: float = 0.0  # in [0, 1). Terms has a seed if and only if this is not 0
    alibi: bool = False
    sinks: bool = False
    mask_dtype: torch.dtype | None = None  # of attn_mask. Only the portable path gets float64
    block_size: int = 0  # 64 or 128, or 0 without a block mask
    masks_by_head: bool = False  # attn_mask or the block mask differs from head to head

    @property
    def is_8bit(self) -> bool:
        return self.recipe is not None or self.dtype == E4M3

    @property
    def out_dtype(self) -> torch.dtype:
        return out_dtype(self.dtype)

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
    that belong to no sequence, lie past seqused or see no key get out 0, LSE -inf and gradient 0,
    except that the LSE of a used row is never less than its sink, even if there are no keys at all.
    """

    def describe(self) -> str:
        """The tiling that would run, and why."""

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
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
        terms: Terms | None = None,
        need_dbias: bool = False,
    ) -> Gradients:
        """P is recomputed from `lse`, which may cover more keys than k holds, and has the sinks in it."""


class EightBitPath(Protocol):
    """One way to compute an 8-bit Problem's forward pass, under the same terms as a Path."""

    def describe(self) -> str:
        """The tiling that would run, and why."""

    def quantize(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, descales: Descales
    ) -> tuple[Tensor, ...]:
        """Operands for `attend`, in a form that is the path's own, from wide or e4m3 inputs.

        They do not depend on the scale or any mask, and share no memory with wide inputs.
        """

    def attend(
        self,
        operands: tuple[Tensor, ...],
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As `Path.forward`. Softcap, the sinks and the LSE all take the uncentred scores."""

    def round_trip(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> RoundTrip:
        """Quantises by the problem's recipe, and undoes all but the rounding and the centring."""
