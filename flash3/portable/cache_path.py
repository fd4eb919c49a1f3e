"""The portable path for a KV cache.

Queries are cut into tiles that each belong to one request. The host knows only a bound on their number, so
the last may be empty. A step takes several tiles, and gathers one block of keys for each.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.buffers import lse_dtype
from flash3.cache_problem import CacheOperands, CacheProblem
from flash3.portable.mask import Places, RangeMask, keys_seen
from flash3.portable.pages import Requests
from flash3.portable.path import refuse_tiling, step_limits
from flash3.portable.rotary import rotate
from flash3.portable.scores import shaped_blocks
from flash3.portable.sequences import Sequences
from flash3.portable.tiles import Block, attend, with_sinks
from flash3.problem import E4M3

MAX_ROWS = 128  # of a tile
INVARIANT_ROWS = 16  # of a tile, when no shape may depend on the batch


class Tiles(NamedTuple):
    request: Tensor  # (tiles, 1)
    position: Tensor  # (tiles, rows), among the request's queries
    row: Tensor  # (tiles, rows), across the whole batch; -1 past the request's last


class PortableCache:
    def __init__(self, problem: CacheProblem) -> None:
        attention = problem.attention
        refuse_tiling(attention)
        self.problem, self.attention = problem, attention
        self.dtype = lse_dtype(attention.dtype)  # of all arithmetic
        self.has_slots = 0 not in (attention.batch, attention.rows_k, problem.pages)

        total = math.prod(attention.out_shape[:-2])
        mean = -(-total // max(attention.batch, 1))
        self.rows = INVARIANT_ROWS if attention.deterministic else min(max(mean, 1), MAX_ROWS)
        tiles = -(-mean // self.rows) * attention.batch
        self.tiles = tiles + attention.batch - 1 if attention.packed_q and tiles else tiles

        scores, self.keys = step_limits(attention.device)
        per_key = max(attention.heads * self.rows, attention.heads_kv * attention.dim)
        at_once = max(scores // (per_key * self.keys), 1)
        self.at_once = at_once if attention.deterministic else min(at_once, max(self.tiles, 1))

    def describe(self) -> str:
        return (
            f"Tiles of {self.rows} queries by {self.keys} keys gathered from the cache, "
            f"{self.at_once} at once, in {self.dtype}"
        )

    def attend(
        self, operands: CacheOperands, out: Tensor | None, need_lse: bool
    ) -> tuple[Tensor, Tensor | None]:
        attention = self.attention
        with torch.autocast(attention.device.type, enabled=False):
            requests = Requests(self.problem, operands)
            if self.problem.rows_new and self.has_slots:
                self._append(operands, requests)
            result, lse = self._attend(operands, requests)
        result, lse = result.view(attention.out_shape), lse.view(attention.out_shape[:-1])
        return result if out is None else out.copy_(result), lse.mT.contiguous() if need_lse else None

    def _append(self, operands: CacheOperands, requests: Requests) -> None:
        assert operands.k is not None
        assert operands.v is not None
        k, v = (x.flatten(0, -3).to(self.dtype) for x in (operands.k, operands.v))
        if rotary := self.problem.rotary:
            k = rotate(k, requests.new_slots(), rotary, operands)
        for cache, x, descale in (
            (operands.k_cache, k, operands.k_descale),
            (operands.v_cache, v, operands.v_descale),
        ):
            if cache.dtype != self.attention.dtype:
                x = x / requests.new.spread(self._descale(descale))[..., None]
            if cache.dtype == E4M3:
                x = x.clamp(-torch.finfo(E4M3).max, torch.finfo(E4M3).max)
            requests.append(cache, x.to(cache.dtype))

    def _attend(self, operands: CacheOperands, requests: Requests) -> tuple[Tensor, Tensor]:
        """(out, lse), with rows counted across the whole batch."""
        attention, queries = self.attention, requests.queries
        q = self._scaled_queries(operands, requests)
        by_kv_head = (len(q) + 1, *q.shape[1:3])  # row -1 takes what belongs to no query
        out = q.new_zeros((*by_kv_head, attention.dim_v))
        lse = q.new_full((*by_kv_head, 1), -math.inf)
        for tiles in self._steps(queries):
            q_tiles = q[tiles.row].transpose(1, 2).flatten(2, 3)
            results = attend(q_tiles, self._blocks(operands, requests, tiles), attention.dim_v)
            for target, x in zip((out, lse), results, strict=True):
                target[tiles.row] = torch.unflatten(x, 2, (self.rows, -1)).transpose(1, 2)
        out, lse = out[:-1], lse[:-1]
        if operands.sinks is not None:
            sinks = operands.sinks.to(self.dtype).where(queries.is_used[:, None], -math.inf)
            out, lse = with_sinks(out, lse, sinks.view(lse.shape))
        faulty = (queries.is_used & queries.spread(requests.faulty))[:, None, None, None]
        return out.masked_fill(faulty, math.nan).to(attention.out_dtype), lse.masked_fill(faulty, math.nan)

    def _scaled_queries(self, operands: CacheOperands, requests: Requests) -> Tensor:
        """(rows, heads_kv, group, dim), with qv's columns after q's."""
        queries = requests.queries
        q = operands.q.flatten(0, -3).to(self.dtype)
        if rotary := self.problem.rotary:
            position = queries.spread(requests.cached) + queries.position * rotary.advances
            q = rotate(q, position, rotary, operands)
        if operands.qv is not None:
            q = torch.cat((q, operands.qv.flatten(0, -3).to(self.dtype)), -1)
        scale = queries.spread(self._descale(operands.q_descale)) * self.attention.scale
        heads_kv = self.attention.heads_kv
        return torch.unflatten(q, 1, (heads_kv, q.shape[1] // heads_kv)) * scale[..., None, None]

    def _steps(self, queries: Sequences) -> Iterator[Tiles]:
        counts = (queries.used + self.rows - 1) // self.rows
        firsts = counts.cumsum(0) - counts
        offsets = torch.arange(self.rows, device=counts.device)
        for first in range(0, self.tiles if self.has_slots else 0, self.at_once):
            tile = torch.arange(first, first + self.at_once, device=counts.device)[:, None]
            request = torch.searchsorted(firsts, tile, right=True) - 1
            position = (tile - firsts[request]) * self.rows + offsets
            row = (queries.first[request] + position).where(position < queries.used[request], -1)
            yield Tiles(request, position, row)

    def _blocks(self, operands: CacheOperands, requests: Requests, tiles: Tiles) -> Iterator[Block]:
        caches = (
            (operands.k_cache, self._descale(operands.k_descale)[tiles.request, :, None]),
            (operands.v_cache, self._descale(operands.v_descale)[tiles.request, :, None]),
        )
        places = self._places(requests, tiles)
        blocks = self._mask(places).blocks(slice(None), self.keys)
        for keys, pairs in shaped_blocks(blocks, self.attention, operands.terms, places, self.problem.tree):
            slot = torch.arange(keys.start, keys.stop, device=self.attention.device)
            k, v = (
                requests.read(cache, tiles.request, slot).to(self.dtype).mul_(descale).transpose(1, 2)
                for cache, descale in caches
            )
            yield Block(torch.cat((k, v), -1) if self.problem.latent else k, v, pairs)

    def _places(self, requests: Requests, tiles: Tiles) -> Places:
        keys = requests.keys.masked_fill(requests.faulty, 0)
        sizes = (x[tiles.request] for x in (requests.queries.used, requests.first, keys))
        return Places.of(tiles.request, tiles.position, *sizes)

    def _mask(self, places: Places) -> RangeMask:
        """Skipping hidden keys moves the edges of blocks, so a deterministic call takes every block whole."""
        attention = self.attention
        ranges = keys_seen(attention, places)
        skips = attention.device.type == "cpu" and not attention.deterministic
        total_keys = attention.rows_k + -attention.rows_k % self.keys * attention.deterministic
        return RangeMask(ranges, ranges if skips else None, attention.heads // attention.heads_kv, total_keys)

    def _descale(self, descale: Tensor | None) -> Tensor:
        """(batch, heads_kv)."""
        if descale is None:
            descale = torch.ones((), device=self.attention.device)
        return descale.to(self.dtype).expand(self.attention.batch, self.attention.heads_kv)
