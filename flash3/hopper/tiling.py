"""The table of measured tilings, and the choice among its rows."""

from flash3.hopper.plan import mean_keys_seen
from flash3.kernels.config import Sweep, Tiling, Variant
from flash3.problem import Problem


def forward_tiling(variant: Variant, masked: bool) -> Tiling:
    if max(variant.dim, variant.dim_v) <= 64:
        return Tiling(warpgroups=3, stages=4, q_stages=2, stage_output=True, pingpong=False)
    if max(variant.dim, variant.dim_v) <= 128:
        return Tiling(warpgroups=3, block_keys=80, narrow_keys=48, stages=3, stage_output=True)
    if variant.dim <= 192 and variant.dim_v <= 128:
        return Tiling()
    return Tiling(block_keys=80, narrow_keys=48)


def backward_sweeps(variant: Variant, problem: Problem) -> tuple[Sweep, ...]:
    fused = not problem.deterministic and mean_keys_seen(problem) >= 1024
    if max(variant.dim, variant.dim_v) <= 64:
        if fused:
            return (Sweep("qkv", block=128),)
        return Sweep("q", block=128, narrow=64, stages=4, owned_stages=2, stage_output=True), Sweep("kv", block=128, narrow=64, stages=3, owned_stages=2, stage_output=True)
    if max(variant.dim, variant.dim_v) <= 128:
        if fused:
            return (Sweep("qkv", stages=3),)
        return Sweep("q", block=128, narrow=64, stage_output=True), Sweep("kv", stages=3, stage_output=True)
    return Sweep("q", block=48), Sweep("k", block=48), Sweep("v", block=80, narrow=48)
