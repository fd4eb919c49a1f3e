"""FlashAttention-3 for Hopper GPUs, written in Python with the CuTe DSL."""

from flash3.block_mask import BlockMask
from flash3.cache_interface import flash_attn_with_kvcache
from flash3.combine import flash_attn_combine
from flash3.dropout import dropout_seed
from flash3.explanation import explain
from flash3.integrations import activate
from flash3.interface import flash_attn_func, flash_attn_varlen_func, quantize
from flash3.kernels.config import Tiling
from flash3.low_level import backward, forward
from flash3.quantized import Quantized
from flash3.recipe import Recipe
from flash3.sdpa import scaled_dot_product_attention

__all__ = [
    "BlockMask",
    "Quantized",
    "Recipe",
    "Tiling",
    "activate",
    "backward",
    "dropout_seed",
    "explain",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "forward",
    "quantize",
    "scaled_dot_product_attention",
]
__version__ = "0.1.0"
