"""Cuts a Problem into tiles of queries and blocks of keys, and puts the results together."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.buffers import lse_dtype
from flash3.portable.mask import Mask
from flash3.portable.scores import BiasGradient, shaped_blocks
from flash3.portable.tiles import Block, attend, gradients, total_weight, with_sinks
from flash3.problem import Gradients, Lengths, Problem, Terms

COARSE_LSE = 2**-10  # the spacing of an LSE's values from which the weights that it gives are summed anew


class Keys(NamedTuple):
    """What every tile of queries walks."""

    k: Tensor
    v: Tensor
    mask: Mask
    terms: Terms | None


class PortablePath:
    def __init__(self, problem: Problem) -> None:
        refuse_tiling(problem)
        self.problem = problem
        self.dtype = lse_dtype(problem.dtype)  # of all arithmetic
        self.flat = problem.packed_q or problem.packed_k
        self.side = _tile_side(problem.device, problem.heads * (1 if self.flat else problem.batch))

    def describe(self) -> str:
        return f"Tiles of {self.side} queries by {self.side} keys, all heads at once, in {self.dtype}"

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
        problem = self.problem
        result = q.new_empty(problem.out_shape, dtype=problem.out_dtype)
        lse = q.new_empty((*problem.out_shape[:-1], 1), dtype=self.dtype)
        q, out_rows, lse_rows = map(self._batched, (q, result, lse))
        keys = self._keys(k, v, lengths, terms)
        with torch.autocast(problem.device.type, enabled=False):
            for rows in self._tiles(q):
                out_tile, lse_tile = self._attend(self._load(q, rows) * problem.scale, keys, rows)
                if terms is not None and terms.sinks is not None:
                    out_tile, lse_tile = with_sinks(
                        out_tile, lse_tile, self._sinks(terms.sinks, keys.mask, rows)
                    )
                self._store(out_rows, rows, out_tile)
                self._store(lse_rows, rows, lse_tile)
        result = result if out is None else out.copy_(result)
        return result, _copy(lse.squeeze(-1).mT, self.dtype) if need_lse else None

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
        problem, keys = self.problem, self._keys(k, v, lengths, terms)
        dq, dk, dv = q.new_empty(q.shape), *(x.new_zeros(x.shape, dtype=self.dtype) for x in (k, v))
        bias = terms.attn_mask if terms is not None and need_dbias else None
        dbias = None if bias is None else BiasGradient(problem, bias)
        delta = _copy(dout, self.dtype).mul_(out).sum(-1).mT
        delta = delta if dlse is None else delta - dlse
        inputs = [self._batched(x) for x in (q, dout, lse.mT[..., None], delta.mT[..., None])]
        dq_rows, dk_rows, dv_rows = map(self._batched, (dq, dk, dv))
        with torch.autocast(problem.device.type, enabled=False):
            for rows in self._tiles(dq_rows):
                tile = self._backward_tile(inputs, keys, rows)
                dq_tile = torch.zeros_like(tile[0])
                for columns, block in self._blocks(keys, rows, self.side):
                    part = gradients(*tile, block)
                    dq_tile += part.dq
                    dk_rows[:, columns].add_(part.dk.transpose(1, 2))
                    dv_rows[:, columns].add_(part.dv.transpose(1, 2))
                    if dbias is not None:
                        dbias.add(rows, columns, part.dbias)
                self._store(dq_rows, rows, dq_tile * problem.scale)
        dk, dv = dk.to(problem.dtype), dv.to(problem.dtype)
        return Gradients(dq, dk, dv, None if dbias is None else dbias.result(), delta)

    def _attend(self, q: Tensor, keys: Keys, rows: slice) -> tuple[Tensor, Tensor]:
        return attend(q, (block for _, block in self._blocks(keys, rows, self.side)), self.problem.dim_v)

    def _backward_tile(
        self, inputs: list[Tensor], keys: Keys, rows: slice
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Scaled q, dout, the LSE and delta.

        Under a huge bias the LSE has few bits left for the log of the row's sum, so the recomputed weights do
        not add up to one. Gradients are linear in dout and delta, which take the correction. A sum that
        rounding cannot explain stays: the rest of the weight lies with a sink, or with another call's keys.
        """
        q, dout, lse, delta = (self._load(x, rows) for x in inputs)
        q *= self.problem.scale
        if self.problem.mask_dtype in (None, torch.bool):
            return q, dout, lse, delta
        spacing = lse.abs() * torch.finfo(self.dtype).eps
        coarse = lse.isfinite() & (spacing > COARSE_LSE)
        if lse.device.type == "cpu" and not coarse.any():
            return q, dout, lse, delta
        total = total_weight(q, lse, (block for _, block in self._blocks(keys, rows, self.side)))
        excess = total.where(coarse & (total.log().abs() <= spacing), 1)
        return q, dout / excess, lse, delta / excess

    def _keys(self, k: Tensor, v: Tensor, lengths: Lengths, terms: Terms | None) -> Keys:
        k, v = self._batched(k), self._batched(v)
        return Keys(k, v, Mask(self.problem, lengths, k.shape[1]), terms)

    def _blocks(self, keys: Keys, rows: slice, size: int, align: int = 1) -> Iterator[tuple[slice, Block]]:
        k, v, mask, terms = keys
        blocks = mask.blocks(rows, size, align)
        for columns, pairs in shaped_blocks(blocks, self.problem, terms, mask.places.tile(rows)):
            yield columns, Block(self._load(k, columns), self._load(v, columns), pairs)

    def _sinks(self, sinks: Tensor, mask: Mask, rows: slice) -> Tensor:
        """Each row's, laid out as a tile's LSE is. Unused rows have none."""
        is_used = mask.places.is_used[:, rows, None, None]
        return self._load(sinks[:, None].where(is_used, -math.inf), slice(None))

    def _batched(self, x: Tensor) -> Tensor:
        """(entries, rows, heads, dim). If q or k is packed, all rows form one entry."""
        return x.flatten(0, -3)[None] if self.flat else x

    def _tiles(self, q: Tensor) -> Iterator[slice]:
        return (slice(first, first + self.side) for first in range(0, q.shape[1], self.side))

    def _load(self, x: Tensor, rows: slice) -> Tensor:
        """(entries, heads_kv, rows * group, dim): heads that share a KV head become rows of one tile."""
        return _copy(self._by_kv_head(x, rows), self.dtype).flatten(2, 3)

    def _store(self, x: Tensor, rows: slice, tile: Tensor) -> None:
        target = self._by_kv_head(x, rows)
        target.copy_(tile.view(target.shape))

    def _by_kv_head(self, x: Tensor, rows: slice) -> Tensor:
        heads_kv = self.problem.heads_kv
        return torch.unflatten(x[:, rows], 2, (heads_kv, x.shape[2] // heads_kv)).transpose(1, 2)


def refuse_tiling(problem: Problem) -> None:
    if problem.tiling is not None:
        raise ValueError(
            f"tiling applies only to the Hopper kernels, and {problem.dtype} on {problem.device} "
            "runs the portable path; pass tiling=None"
        )


def step_limits(device: torch.device) -> tuple[int, int]:
    """The most scores, and keys, of one step. A CPU wants them in its cache; a GPU wants few launches."""
    return (2**19, 256) if device.type == "cpu" else (2**24, 2048)


def _tile_side(device: torch.device, tiles_at_once: int) -> int:
    scores, widest = step_limits(device)
    return max(64, min(widest, math.isqrt(scores // max(tiles_at_once, 1)) // 64 * 64))


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).copy_(x)
