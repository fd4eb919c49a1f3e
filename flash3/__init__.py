"""FlashAttention-3 for Hopper GPUs, written in Python with the CuTe DSL."""

from flash3.cache_interface import flash_attn_with_kvcache
from flash3.combine import flash_attn_combine
from flash3.interface import backward, explain, flash_attn_func, flash_attn_varlen_func, forward, quantize
from flash3.kernels.config import Tiling
from flash3.quantized import Quantized
from flash3.recipe import Recipe

__all__ = [
    "Quantized",
    "Recipe",
    "Tiling",
    "backward",
    "explain",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "forward",
    "quantize",
]
__version__ = "0.1.0"
