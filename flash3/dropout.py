"""The seed from which dropout's mask follows. kernels/dropout_format.py says how."""

import torch
from torch import Tensor

_RANGE = torch.iinfo(torch.int32)


def dropout_seed(device: torch.device | str) -> Tensor:
    """Draws a seed, two int32 values, from torch's generator for the device.

    It stays on the device, so each replay of a CUDA graph draws a new one.
    """
    return torch.randint(_RANGE.min, _RANGE.max, (2,), dtype=torch.int32, device=device)
