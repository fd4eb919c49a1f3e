"""The counters through which a launch's CTAs take tickets and find the last split of a tile.

Each launch leaves them at zero, so launches that cannot overlap share them: those of one stream, or of one
stream of one graph. A graph can be replayed on any stream, so it must have its own.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from cuda.bindings import driver
from torch import Tensor

from flash3.kernels.config import SLABS_PER_CONSUMER

SPARES = 256  # zeroed ahead for graphs, which then need no kernel to do it

_taken: dict[tuple[int, int, int], Tensor] = {}
_spares: dict[int, list[Tensor]] = {}


def counters(device: int, stream: int) -> Tensor:
    capturing = torch._C._cuda_isCurrentStreamCapturing()  # which also gives a new thread its CUDA context
    key = device, stream, int(driver.cuStreamGetCaptureInfo(stream)[2]) if capturing else -1
    if (found := _taken.get(key)) is not None:
        return found
    spares, current = _spares.setdefault(device, []), torch.cuda.current_stream(device)
    if not capturing:
        # This thread's allocations may be going to a private pool that allows nothing to outlive the call,
        # as when torch.compile warms a CUDA graph up.
        with ThreadPoolExecutor(1) as other_thread:
            _taken[key], *more = other_thread.submit(_zeros, current, 1 + SPARES * (not spares)).result()
        spares += more
    elif spares:
        _taken[key] = spares.pop()
    else:
        return _zeros(current, 1)[0]
    return _taken[key]


def _zeros(stream: torch.cuda.Stream, count: int) -> Tensor:
    size = 1 + 3 * SLABS_PER_CONSUMER * torch.cuda.get_device_properties(stream.device).multi_processor_count
    with torch.cuda.stream(stream):
        return torch.zeros(count, size, dtype=torch.int32, device=stream.device)
