"""8-bit attention, simulated: the kernels' roundings, with floating-point products and sums."""

import sys
from dataclasses import replace

import torch
from torch import Tensor

from flash3.kernels.quant.format import KEY_BLOCK
from flash3.portable.path import Keys, PortablePath
from flash3.portable.rounding import centre_of, rotation, round_rows, round_weights
from flash3.portable.sequences import Sequences, take
from flash3.portable.tiles import attend
from flash3.problem import Descales, Lengths, Problem, RoundTrip, Terms


class PortableEightBit:
    """Its operands are q, k and v, dequantised to float32. One more column adds back what centring took."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.realigns = problem.packed_q or problem.packed_k
        if self.realigns:
            keys = problem.rows_k * (1 if problem.packed_k else problem.batch)
            problem = replace(problem, packed_k=True, rows_k=keys + problem.batch * (KEY_BLOCK - 1))
        self.attention = _RoundedWeights(problem)

    def describe(self) -> str:
        return (
            f"8-bit rounding simulated in {self.attention.dtype}, "
            f"on tiles of {self.attention.side} queries by {KEY_BLOCK} keys"
        )

    def quantize(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, descales: Descales
    ) -> tuple[Tensor, ...]:
        if self.problem.recipe is None:
            queries, keys = self._sequences(lengths)
            return tuple(map(_descale, (q, k, v), descales, (queries, keys, keys)))
        q, k, v, _, shift = self._round(q, k, v, lengths, rotate_back=False)
        if shift is None:
            return q, k, v
        return torch.cat((q, shift.mT[..., None]), -1), torch.nn.functional.pad(k, (0, 1), value=1), v

    def attend(
        self,
        operands: tuple[Tensor, ...],
        lengths: Lengths,
        out: Tensor | None,
        need_lse: bool,
        terms: Terms | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = operands
        if self.realigns:
            k, v, lengths = self._start_on_blocks(k, v, lengths)
        return self.attention.forward(q, k, v, lengths, out, need_lse, terms)

    def round_trip(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths) -> RoundTrip:
        q, k, v, centre, shift = self._round(q, k, v, lengths, rotate_back=True)
        dtype = self.problem.dtype
        return RoundTrip(q.to(dtype), k.to(dtype), v.to(dtype), centre, shift)

    def _round(self, q: Tensor, k: Tensor, v: Tensor, lengths: Lengths, rotate_back: bool) -> RoundTrip:
        problem, recipe = self.problem, self.problem.recipe
        assert recipe is not None
        queries, keys = self._sequences(lengths)
        shape_q, shape_k = q.shape[:-2], k.shape[:-2]
        q, k, v = _rows(q), _rows(k), _rows(v)
        centre = shift = None
        if recipe.centre:
            centre = centre_of(k, keys)
            k = k - keys.spread(centre)
            shift = (q * queries.spread_heads(centre, problem.heads)).sum(-1)
            shift = torch.unflatten(shift, 0, shape_q).mT.contiguous()
        span_q, span_k = (1, KEY_BLOCK) if recipe.scales == "block" else (sys.maxsize, sys.maxsize)

        def round_operand(x: Tensor, sequences: Sequences, span: int) -> Tensor:
            if not recipe.rotate:
                return round_rows(x, recipe.format, sequences, span)
            matrix = rotation(problem.dim, problem.device)
            x = round_rows(x @ matrix, recipe.format, sequences, span)
            return x @ matrix.T if rotate_back else x

        with torch.autocast(problem.device.type, enabled=False):
            q, k = round_operand(q, queries, span_q), round_operand(k, keys, span_k)
        v = round_rows(v, "e4m3", keys, span_k)
        q, k, v = (torch.unflatten(x, 0, shape) for x, shape in ((q, shape_q), (k, shape_k), (v, shape_k)))
        return RoundTrip(q, k, v, centre, shift)

    def _start_on_blocks(self, k: Tensor, v: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor, Lengths]:
        """Packs the keys anew, so that each sequence starts at a multiple of KEY_BLOCK."""
        old = Sequences.of_keys(self.problem, lengths)
        room = (old.used + KEY_BLOCK - 1) // KEY_BLOCK * KEY_BLOCK
        bounds = torch.nn.functional.pad(room.cumsum(0), (1, 0))
        new = Sequences(bounds[:-1], old.used, self.attention.problem.rows_k)
        source = (new.spread(old.first) + new.position).where(new.is_used, -1)
        k, v = (take(_rows(x), source) for x in (k, v))
        return k, v, lengths._replace(cu_seqlens_k=bounds.int(), seqused_k=old.used.int())

    def _sequences(self, lengths: Lengths) -> tuple[Sequences, Sequences]:
        return Sequences.of_queries(self.problem, lengths), Sequences.of_keys(self.problem, lengths)


class _RoundedWeights(PortablePath):
    """The forward pass with P rounded to e4m3, over keys whose sequences start on a block."""

    def _attend(self, q: Tensor, keys: Keys, rows: slice) -> tuple[Tensor, Tensor]:
        blocks = (block for _, block in self._blocks(keys, rows, KEY_BLOCK, align=KEY_BLOCK))
        return attend(q, blocks, self.problem.dim_v, round_weights)


def _rows(x: Tensor) -> Tensor:
    return x.float().flatten(0, -3).contiguous()


def _descale(x: Tensor, descale: Tensor | None, sequences: Sequences) -> Tensor:
    if descale is None:
        return x.float()
    return x.float() * sequences.spread_heads(descale, x.shape[-2]).view(*x.shape[:-1], 1)
