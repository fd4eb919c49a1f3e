"""Checks a result against float64 attention on a few whole heads, so that no wrong answer gets timed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.profiling.workloads import Case, Direction, Inputs

TOLERANCE = 0.03  # several times BF16's rounding, and well below what one wrong row in a block costs
TOLERANCE_8BIT = 0.15  # e4m3 costs about 5.5% on normal inputs
BLOCK = 64  # rows that share an error figure
CHUNK = 1024  # queries whose scores the reference holds at a time

Output = Tensor | Sequence[Tensor]  # out, or (dq, dk, dv)


class Sample(NamedTuple):
    """One KV head of one sequence, with the query heads that read it."""

    start: int
    stop: int
    head: int
    heads_kv: int

    def of(self, tensor: Tensor) -> Tensor:
        """This sample's part of any input, output or gradient, as float64 (heads, rows, dim)."""
        rows = tensor.detach().flatten(0, -3)[self.start : self.stop]
        return rows.chunk(self.heads_kv, dim=1)[self.head].transpose(0, 1).double()


class Reference:
    """The exact answer on the first, last, longest and shortest sequence, computed once for many checks."""

    def __init__(self, case: Case, inputs: Inputs, direction: Direction) -> None:
        self.samples = _samples(case)
        answers = [_exact(case, inputs, sample, direction) for sample in self.samples]
        self.expected = [_rows(parts) for parts in zip(*answers, strict=True)]
        like = inputs[:3] if direction == Direction.BACKWARD else [inputs.dout]
        self.shapes = [tensor.shape for tensor in like]

    def error(self, output: Output) -> float:
        """The worst relative RMS error of a block of rows; infinite if any element at all is not finite."""
        tensors = [output] if isinstance(output, Tensor) else output
        if [t.shape for t in tensors] != self.shapes or not all(t.isfinite().all() for t in tensors):
            return math.inf
        actual = [_rows([sample.of(tensor) for sample in self.samples]) for tensor in tensors]
        return max(map(_block_error, actual, self.expected))


def check(case: Case, inputs: Inputs, output: Output) -> float:
    """The error of `out` or of `(dq, dk, dv)`. A right answer stays below TOLERANCE."""
    direction = Direction.FORWARD if isinstance(output, Tensor) else Direction.BACKWARD
    return Reference(case, inputs, direction).error(output)


def _samples(case: Case) -> list[Sample]:
    lengths, offsets, heads = case.lengths, case.offsets, case.heads_kv
    picks = {
        (0, 0),
        (len(lengths) - 1, heads - 1),
        (lengths.index(max(lengths)), heads // 2),
        (lengths.index(min(lengths)), heads // 2),
    }
    return [Sample(offsets[sequence], offsets[sequence + 1], head, heads) for sequence, head in sorted(picks)]


def _exact(case: Case, inputs: Inputs, sample: Sample, direction: Direction) -> list[Tensor]:
    q, k, v, dout = (sample.of(tensor) for tensor in inputs[:4])
    out, dq, dk, dv = (torch.zeros_like(tensor) for tensor in (dout, q, k, v))
    scale = case.dim**-0.5
    positions = torch.arange(q.shape[1], device=q.device)
    for start in range(0, len(positions), CHUNK):
        rows = slice(start, start + CHUNK)
        hidden = ~case.sees(positions[rows, None], positions)
        p = (scale * q[:, rows] @ k.mT).masked_fill_(hidden, -math.inf).softmax(-1)
        out[:, rows] = p @ v
        if direction == Direction.BACKWARD:
            ds = p * (dout[:, rows] @ v.mT - (dout[:, rows] * out[:, rows]).sum(-1, keepdim=True))
            dq[:, rows] = ds @ k * scale
            dk += (ds.mT @ q[:, rows]).sum(0) * scale
            dv += (p.mT @ dout[:, rows]).sum(0)
    return [dq, dk, dv] if direction == Direction.BACKWARD else [out]


def _rows(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(0, 1) for part in parts])


def _block_error(actual: Tensor, expected: Tensor) -> float:
    def block_rms(rows: Tensor) -> Tensor:
        squares = torch.nn.functional.pad(rows.square().mean(1), (0, -len(rows) % BLOCK))
        return squares.view(-1, BLOCK).mean(1).sqrt()

    # Inputs are of order one, so the added 1e-3 matters only where the exact answer is (nearly) zero.
    return (block_rms(actual - expected) / (block_rms(expected) + 1e-3)).max().item()
