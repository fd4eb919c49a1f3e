"""Launches the kernel that merges partial results."""

from torch import Tensor

from flash3.hopper import cache, plan
from flash3.hopper.operands import addresses, launching, layout, walkable
from flash3.kernels.combine import Combine, Geometry
from flash3.kernels.sequence import RowLayout


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """For a head dim that is a multiple of 8."""
    outs, lses, dtype = walkable(outs), lses.contiguous(), plan.DTYPES[outs.dtype]
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    heads, rows = lse.shape[-2:]
    strides = outs.stride(0) * outs.itemsize, lse.numel() * lse.itemsize
    geometry = Geometry(
        layout(outs[0]), layout(out), RowLayout(heads * rows, rows), *strides, len(outs), out.numel() // 8
    )
    launcher = cache.launcher(Combine(dtype))
    with cache.first_launch:
        launching(
            out.device, lambda _, stream: launcher(geometry, *addresses((outs, lses, out, lse)), stream)
        )
    return out, lse
