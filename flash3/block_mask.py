"""The layout of block-sparse attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK_SIZES = (64, 128)


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Query i may see key j only if layout[..., i // block_size, j // block_size] is True.

    The layout broadcasts to (batch, heads, query blocks, key blocks), where the last block of either side may
    be short. It is not copied: each call reads what it holds at the time.
    """

    layout: Tensor
    block_size: int = 128

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Tensor) or self.layout.dtype != torch.bool:
            got = self.layout.dtype if isinstance(self.layout, Tensor) else type(self.layout).__name__
            raise TypeError(f"a BlockMask's layout must be a tensor of torch.bool, got {got}")
        if not isinstance(self.block_size, int) or self.block_size not in BLOCK_SIZES:
            raise ValueError(f"a BlockMask's block_size must be 64 or 128, got {self.block_size!r}")
