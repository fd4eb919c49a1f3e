"""The table of measured tilings, and the choice among its rows."""

from flash3.kernels.config import Tiling, Variant


def forward_tiling(variant: Variant, masked: bool) -> Tiling:
    if max(variant.dim, variant.dim_v) <= 64:
        return Tiling(warpgroups=3, stages=4, q_stages=2, stage_output=True)
    if max(variant.dim, variant.dim_v) <= 128:
        return Tiling(q_stages=2, stage_output=True)
    if variant.dim <= 192 and variant.dim_v <= 128:
        return Tiling()
    return Tiling(block_keys=80, narrow_keys=48)
