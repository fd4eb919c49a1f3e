"""Where the soak's tensors lie: among NaN, with any strides, and between guard bands."""

from dataclasses import fields, is_dataclass, replace

import torch

from tests.cases import PoisonedMemory
from tests.serving import bits

BAND = 2**14  # bytes


class GuardedMemory(PoisonedMemory):
    """Also puts a band of set bits on each side of every allocation, and fixes dropout's seed.

    Threads share torch's generator, so what a call drew from it would depend on the others.
    """

    def __init__(self, seed):
        super().__init__()
        self.seed, self.bands = seed, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = super().__torch_dispatch__(func, types, args, kwargs), func.__name__
        if "randint" in name:
            return torch.arange(self.seed, self.seed + 2, dtype=result.dtype, device=result.device)
        if ("empty" in name or "zeros" in name) and result.numel():
            slab = _set_bits(result.untyped_storage().nbytes() + 2 * BAND, result.device)
            self.bands += slab[:BAND], slab[-BAND:]
            result = _view(slab.untyped_storage(), result, BAND // result.itemsize)
            return result.zero_() if "zeros" in name else result
        return result

    def intact(self):
        """A tensor, so that nothing waits for the device."""
        return torch.cat(self.bands).min() == 255 if self.bands else True


def scattered(x, rng):
    """The same values, often with their axes in another order, gaps between them or an odd address."""
    order = list(range(x.ndim))
    if rng.random() < 0.5:
        shuffled = x.ndim - (rng.random() < 0.9)
        order[:shuffled] = rng.sample(order[:shuffled], shuffled)
    gaps, offset = [0] * x.ndim, 256
    if rng.random() < 0.4:
        gaps = [*(rng.choice([0, 0, 1]) for _ in order[1:]), rng.choice([0, 16, 16, 3])]
        offset += rng.choice([0, 0, 0, 1])
    strides, size = [0] * x.ndim, 1
    for axis in reversed(order):
        strides[axis], size = size, size * max(x.shape[axis] + gaps[axis], 1)
    memory = _set_bits((size + 2 * offset) * x.itemsize, x.device).view(x.dtype)
    return memory.as_strided(x.shape, strides, offset).copy_(x)


def wrote_only_inside(x):
    """Of a tensor from `scattered`."""
    x = moved(x, x.device)
    bits(x).fill_(-1)
    return _bytes(x.untyped_storage()).min() == 255


def moved(tree, device):
    """Copies tensors with all of their storage, so that strides, padding and aliases stay as they are.

    It does not wait: a copy on the host is ready once the stream has finished.
    """
    copies = {}

    def copy(x):
        storage = x.untyped_storage()
        if storage not in copies:
            copies[storage] = _bytes(storage).to(device, non_blocking=True, copy=True).untyped_storage()
        return _view(copies[storage], x, x.storage_offset()).requires_grad_(x.requires_grad)

    return _mapped(copy, tree)


def _mapped(change, x):
    if isinstance(x, torch.Tensor):
        return change(x)
    if isinstance(x, dict):
        return {name: _mapped(change, item) for name, item in x.items()}
    if is_dataclass(x):
        return replace(x, **{field.name: _mapped(change, getattr(x, field.name)) for field in fields(x)})
    return x


def _set_bits(count, device):
    return torch.full((count,), 255, dtype=torch.uint8, device=device)


def _bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _view(storage, like, offset):
    view = torch.empty(0, dtype=like.dtype, device=storage.device)
    return view.set_(storage, offset, like.shape, like.stride())
