"""What a call's terms do to each pair of a query and a key: a bias, a mask, and dropout.

Tensors here broadcast to (entries, heads_kv, rows, group, keys), until they go into Pairs.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from flash3.buffers import lse_dtype
from flash3.portable import dropout
from flash3.portable.mask import Places
from flash3.portable.tiles import Pairs
from flash3.problem import Problem, Terms


def shaped_blocks(
    blocks: Iterable[tuple[slice, Tensor | None]],
    problem: Problem,
    terms: Terms | None,
    places: Places,
    tree: bool = False,
) -> Iterator[tuple[slice, Pairs]]:
    """Applies a call's terms to the blocks that a RangeMask yields for the rows at these places."""
    tile = None if terms is None else _TileTerms(problem, terms, places, tree)
    for keys, hidden in blocks:
        pairs = Pairs(hidden, problem.softcap) if tile is None else tile.pairs(keys, hidden)
        if pairs is not None:
            yield keys, pairs


class _TileTerms:
    """The terms of one tile of queries. `tree` is as in a CacheProblem."""

    def __init__(self, problem: Problem, terms: Terms, places: Places, tree: bool) -> None:
        self.problem, self.terms, self.tree = problem, terms, tree
        self.places = Places(*(x[:, None, :, None, None] for x in places))
        self.head = torch.arange(problem.heads, device=problem.device).view(1, problem.heads_kv, 1, -1, 1)
        self.dtype = lse_dtype(problem.dtype)

    def pairs(self, keys: slice, hidden: Tensor | None) -> Pairs | None:
        """Adds to what the rows' ranges of keys hide. None if the block is known to be all hidden."""
        key = torch.arange(keys.start, keys.stop, device=self.problem.device).view(1, 1, 1, 1, -1)
        j = key - self.places.first_key
        shown, bias = self._masks(key, j)
        if shown is not None:
            hidden = self._joined(~shown) if hidden is None else self._joined(~shown) | hidden
            if hidden.device.type == "cpu" and hidden.all():
                return None
        if self.terms.alibi_slopes is not None:
            alibi = self._alibi(self.terms.alibi_slopes, j)
            bias = alibi if bias is None else alibi + bias
        keep = None if self.terms.seed is None else self._joined(self._dropout(self.terms.seed, j))
        return Pairs(hidden, self.problem.softcap, None if bias is None else self._joined(bias), keep)

    def _masks(self, key: Tensor, j: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The pairs that attn_mask and the blocks show, and attn_mask's bias."""
        shown = bias = None
        if self.terms.attn_mask is not None:
            values = self._attn_mask(self.terms.attn_mask, key, j)
            bias = values.to(self.dtype) if values.is_floating_point() else None
            shown = values if bias is None else ~bias.isneginf()
        if self.terms.blocks is not None:
            blocks = self._blocks(self.terms.blocks, key)
            shown = blocks if shown is None else shown & blocks
        return shown, bias

    def _attn_mask(self, mask: Tensor, key: Tensor, j: Tensor) -> Tensor:
        if not self.tree:
            return self._look_up(mask, self.places.row, key)
        column = j - (self.places.diagonal - self.places.row)
        return self._look_up(mask, self.places.row, column).masked_fill(column < 0, mask.dtype == torch.bool)

    def _blocks(self, layout: Tensor, key: Tensor) -> Tensor:
        """Looks up whole rows of the small layout, which is quicker than each pair's entry."""
        size, columns = self.problem.block_size, layout.shape[-1]
        rows = self._look_up(layout, self.places.row // size, torch.arange(columns, device=key.device))
        return rows if columns == 1 else rows.index_select(-1, key.flatten() // size)

    def _look_up(self, x: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """An index that is out of range belongs to a pair that is hidden anyway."""
        indices = zip((self.places.sequence, self.head, row, column), x.shape, strict=True)
        origin = row.new_zeros((1,) * row.ndim)
        return x[tuple(origin if size == 1 else index.clamp(0, size - 1) for index, size in indices)]

    def _alibi(self, slopes: Tensor, j: Tensor) -> Tensor:
        slope = slopes.expand(self.problem.batch, -1)[self.places.sequence, self.head].to(self.dtype)
        return slope * -(self.places.diagonal - j).abs()

    def _dropout(self, seed: Tensor, j: Tensor) -> Tensor:
        p = self.problem.dropout
        kept = dropout.kept(seed, p, self.places.sequence, self.head, self.places.row, j)
        return kept.to(self.dtype).div_(1 - p)

    def _joined(self, x: Tensor) -> Tensor:
        """With the heads of a group as rows of the tile."""
        return x.expand(-1, -1, self.places.row.shape[2], self.head.shape[3], -1).flatten(2, 3)


class BiasGradient:
    """Sums the gradients of scores over the axes along which a bias is broadcast."""

    def __init__(self, problem: Problem, bias: Tensor) -> None:
        self.group, self.dtype = problem.heads // problem.heads_kv, bias.dtype
        sums_tiles = 1 in bias.shape[2:]
        self.total = bias.new_zeros(bias.shape, dtype=lse_dtype(problem.dtype) if sums_tiles else bias.dtype)

    def add(self, rows: slice, keys: slice, ds: Tensor) -> None:
        _, _, all_rows, all_keys = self.total.shape
        part = self.total[:, :, rows if all_rows > 1 else slice(None), keys if all_keys > 1 else slice(None)]
        by_head = torch.unflatten(ds, 2, (-1, self.group)).transpose(2, 3).flatten(1, 2)
        part += by_head.sum_to_size(part.shape)

    def result(self) -> Tensor:
        return self.total.to(self.dtype)
