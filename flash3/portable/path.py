"""Cuts a Problem into tiles of queries and blocks of keys, and puts the results together."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flash3.buffers import lse_dtype
from flash3.portable.mask import Mask
from flash3.portable.tiles import Block, attend, gradients
from flash3.problem import Gradients, Lengths, Problem, Terms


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
        q, k, v, out_rows, lse_rows = map(self._batched, (q, k, v, result, lse))
        mask = Mask(problem, lengths, k.shape[1])
        with torch.autocast(problem.device.type, enabled=False):
            for rows in self._tiles(q):
                out_tile, lse_tile = self._attend(self._load(q, rows) * problem.scale, k, v, mask, rows)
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
        problem = self.problem
        dq, dk, dv = q.new_empty(q.shape), *(x.new_zeros(x.shape, dtype=self.dtype) for x in (k, v))
        dlse = torch.zeros_like(lse) if dlse is None else dlse
        lse, dlse = lse.mT[..., None], dlse.mT[..., None]
        q, k, v, dout, out, lse, dlse = map(self._batched, (q, k, v, dout, out, lse, dlse))
        dq_rows, dk_rows, dv_rows = map(self._batched, (dq, dk, dv))
        mask = Mask(problem, lengths, k.shape[1])
        with torch.autocast(problem.device.type, enabled=False):
            for rows in self._tiles(q):
                q_tile, dout_tile = self._load(q, rows) * problem.scale, self._load(dout, rows)
                delta = (dout_tile * self._load(out, rows)).sum(-1, keepdim=True) - self._load(dlse, rows)
                tile = q_tile, dout_tile, self._load(lse, rows), delta
                dq_tile = torch.zeros_like(q_tile)
                for keys, hidden in mask.blocks(rows, self.side):
                    dq_part, dk_part, dv_part = gradients(*tile, self._block(k, v, keys, hidden))
                    dq_tile += dq_part
                    dk_rows[:, keys].add_(dk_part.transpose(1, 2))
                    dv_rows[:, keys].add_(dv_part.transpose(1, 2))
                self._store(dq_rows, rows, dq_tile * problem.scale)
        return Gradients(
            dq, dk.to(problem.dtype), dv.to(problem.dtype), None, lse.new_empty(problem.lse_shape)
        )

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, rows: slice) -> tuple[Tensor, Tensor]:
        blocks = (self._block(k, v, *block) for block in mask.blocks(rows, self.side))
        return attend(q, blocks, self.problem.dim_v)

    def _batched(self, x: Tensor) -> Tensor:
        """(entries, rows, heads, dim). If q or k is packed, all rows form one entry."""
        return x.flatten(0, -3)[None] if self.flat else x

    def _tiles(self, q: Tensor) -> Iterator[slice]:
        return (slice(first, first + self.side) for first in range(0, q.shape[1], self.side))

    def _block(self, k: Tensor, v: Tensor, keys: slice, hidden: Tensor | None) -> Block:
        return Block(self._load(k, keys), self._load(v, keys), hidden)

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
