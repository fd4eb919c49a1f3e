"""What a case adds to plain attention: a cap, a bias, a mask tensor, a block layout or dropout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flash3.block_mask import BlockMask

BLOCK_SIZE = 128


@dataclass(frozen=True)
class Terms:
    """At most one of `key_lengths` and `bias` is set, as both are given through attn_mask."""

    softcap: float = 0.0
    dropout_p: float = 0.0
    alibi: bool = False
    key_lengths: tuple[int, ...] = ()  # each sequence's keys before its padding
    bias: bool = False  # standard normal, (1, H, S, S)
    bias_grad: bool = False
    density: float = 1.0  # the share of key blocks that each query block sees

    @property
    def labels(self) -> list[str]:
        return [
            f"softcap {self.softcap:g}" if self.softcap else "",
            f"dropout {self.dropout_p:g}" if self.dropout_p else "",
            "ALiBi" if self.alibi else "",
            f"{min(self.key_lengths)} to {max(self.key_lengths)} keys" if self.key_lengths else "",
            "bias" + " with gradient" * self.bias_grad if self.bias else "",
            f"{self.density:.0%} of blocks" if self.sparse else "",
        ]

    @property
    def sparse(self) -> bool:
        return self.density < 1

    def layout(self, heads: int, length: int) -> Tensor:
        """Boolean (1, H, blocks, blocks), the same on every call. All rows keep equally many blocks."""
        blocks = -(-length // BLOCK_SIZE)
        draws = torch.rand(1, heads, blocks, blocks, generator=torch.Generator().manual_seed(0))
        kept = draws.topk(max(round(self.density * blocks), 1)).indices
        return torch.zeros_like(draws, dtype=torch.bool).scatter_(-1, kept, True)

    def options(self, heads: int, length: int, normal: Callable[..., Tensor], device: str) -> dict[str, Any]:
        """flash3's keywords for the terms that are present."""
        options: dict[str, Any] = {}
        if self.softcap:
            options["softcap"] = self.softcap
        if self.dropout_p:
            options["dropout_p"] = self.dropout_p
        if self.alibi:
            options["alibi_slopes"] = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)
        if self.key_lengths:
            is_token = torch.arange(length) < torch.tensor(self.key_lengths).view(-1, 1, 1, 1)
            options["attn_mask"] = is_token.to(device)
        if self.bias:
            options["attn_mask"] = normal(1, heads, length, length).requires_grad_(self.bias_grad)
        if self.sparse:
            options["block_mask"] = BlockMask(self.layout(heads, length).to(device), BLOCK_SIZE)
        return options


PLAIN = Terms()
