"""The steps of an 8-bit recipe, in float32. Tensors here are (rows, heads, dim), across the whole batch."""

import math
from functools import cache

import torch
from torch import Tensor

from flash3.kernels.quant.format import (
    CENTRE_SAMPLES,
    CODES_PER_OCTAVE,
    LARGEST,
    LEAST_PEAK,
    SIGNS,
    TOP_CODE,
    padded,
)
from flash3.portable.sequences import Sequences, take


def centre_of(k: Tensor, keys: Sequences) -> Tensor:
    """The mean of evenly spaced keys of each sequence, (batch, heads, dim)."""
    used = keys.used[:, None]
    sample = torch.arange(CENTRE_SAMPLES, device=k.device)
    count = used.clamp(1, CENTRE_SAMPLES)
    rows = (keys.first[:, None] + sample * used // count).where(sample < used, -1)
    return take(k, rows).sum(1) / count[..., None]


@cache
def rotation(dim: int, device: torch.device) -> Tensor:
    """The (dim, padded dim) matrix that pads, flips signs and transforms. Its transpose undoes it."""
    size = padded(dim)
    odd = size // (size & -size)
    index = torch.arange(odd, dtype=torch.float64, device="cpu")
    angles = 2 * math.pi / odd * index.outer(index)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    signs = matrix.new_tensor([-1 if SIGNS >> column & 1 else 1 for column in range(dim)])
    return (signs[:, None] * matrix[:dim] / math.sqrt(size)).to(device, torch.float32)


def round_rows(x: Tensor, format: str, sequences: Sequences, span: int) -> Tensor:
    """Quantises and dequantises, with a scale for each head and each `span` rows of a sequence."""
    leader = sequences.row - (sequences.position % span).where(sequences.is_used, 0)
    row_peak = x.abs().amax(-1)
    peak = row_peak.scatter_reduce(0, leader[:, None].expand_as(row_peak), row_peak, "amax")
    peak = peak[leader, :, None].clamp(min=LEAST_PEAK)
    largest = torch.full_like(peak, LARGEST[format])  # PyTorch divides a scalar by way of a reciprocal
    return _round(x * (largest / peak), format) * (peak / largest)


def round_weights(p: Tensor) -> Tensor:
    """One block's softmax weights as e4m3 holds them: each one's byte is its rounded logarithm."""
    top = p.amax(-1, keepdim=True).clamp_(min=torch.finfo(p.dtype).tiny)
    codes = ((p / top).log2_() * CODES_PER_OCTAVE + TOP_CODE).nan_to_num_(0).clamp_(min=0).round_()
    return codes.to(torch.uint8).view(torch.float8_e4m3fn).to(p.dtype).mul_(top / LARGEST["e4m3"])


def _round(x: Tensor, format: str) -> Tensor:
    x = x.clamp(-LARGEST[format], LARGEST[format])
    return x.round_() if format == "int8" else x.to(torch.float8_e4m3fn).to(x.dtype)
