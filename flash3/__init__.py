"""FlashAttention-3 for Hopper GPUs, written in Python with the CuTe DSL."""

from flash3.interface import backward, explain, flash_attn_func, flash_attn_varlen_func, forward
from flash3.kernels.config import Tiling

__all__ = ["Tiling", "backward", "explain", "flash_attn_func", "flash_attn_varlen_func", "forward"]
__version__ = "0.1.0"
