"""Tensors shaped like results: new ones, and checks on a caller's `out` and the backward pass's inputs."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from flash3.arguments import check_tensor
from flash3.problem import out_dtype


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def allocator(like: Tensor) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """Takes (shape, strides, dtype). Inductor's skips the dispatcher, which is most of the cost, but so it
    knows only the current device, and no dispatch mode sees it."""
    if (
        like.is_cuda
        and like.get_device() == torch._C._cuda_getDevice()
        and not torch._C._len_torch_dispatch_stack()
    ):
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined, no-any-return, unused-ignore]
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def empty_results(q: Tensor, dim_v: int) -> tuple[Tensor, Tensor]:
    """(out, lse) as an operator returns them."""
    *batch, rows, heads, _ = q.shape
    out = q.new_empty((*batch, rows, heads, dim_v), dtype=out_dtype(q.dtype))
    return out, q.new_empty((*batch, heads, rows), dtype=lse_dtype(q.dtype))


def check_like(
    name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    check_tensor(name, x)
    if x.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(x.shape)}")
    check_device(name, x, device)


def check_device(name: str, x: Tensor, device: torch.device) -> None:
    if x.device != device:
        raise ValueError(f"{name} must be on {device}, with the other tensors, got {x.device}")


def check_writable(out: Tensor, inputs: Mapping[str, Tensor]) -> None:
    """Refuses an `out` whose writes could land on each other, or on an input that is still being read."""
    check_unexpanded("out", out)
    storage = out.untyped_storage()
    for name, x in inputs.items():
        if x.untyped_storage() is storage and _overlap(_extent(out), _extent(x)):
            raise ValueError(f"out overlaps the memory that {name} spans; pass a separate tensor")


def check_unexpanded(name: str, x: Tensor) -> None:
    if not x.is_contiguous() and _overlaps_itself(x):
        raise ValueError(
            f"{name} overlaps itself, with strides {x.stride()}; pass a tensor that is not expanded"
        )


def _overlaps_itself(x: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _extent(x: Tensor) -> range:
    """The addresses from the tensor's first byte to its last."""
    last = sum(stride * (size - 1) for stride, size in zip(x.stride(), x.shape, strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize) if x.numel() else range(0)


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
