"""Checks a result against float64 attention on a few whole heads, so that no wrong answer gets timed."""

import math
from collections.abc import Sequence
from itertools import product, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from flash3.profiling.workloads import Case, Direction, Inputs

TOLERANCE = 0.03  # several times BF16's rounding, and well below what one wrong row in a block costs
TOLERANCE_8BIT = 0.15  # e4m3 costs about 5.5% on normal inputs
BLOCK = 64  # rows that share an error figure
CHUNK = 1024  # queries whose scores the reference holds at a time

Output = Tensor | Sequence[Tensor]  # out, or (dq, dk, dv) and a learned bias's gradient


class Sample(NamedTuple):
    """One KV head of one sequence, with the query heads that read it."""

    sequence: int
    start: int
    stop: int
    head: int
    heads_kv: int

    def of(self, tensor: Tensor) -> Tensor:
        """This sample's part of any input, output or gradient, as float64 (heads, rows, dim)."""
        rows = tensor.detach()[self.sequence if tensor.dim() == 4 else slice(self.start, self.stop)]
        return rows.chunk(self.heads_kv, dim=1)[self.head].transpose(0, 1).double()

    def of_term(self, term: Tensor) -> Tensor:
        """This sample's part of a (B or 1, H or 1, rows, keys) tensor, as (heads or 1, rows, keys)."""
        heads = term.detach()[self.sequence if len(term) > 1 else 0]
        return heads.chunk(self.heads_kv)[self.head] if len(heads) > 1 else heads


class Reference:
    """The exact answer on a case's samples, computed once for many checks.

    A case with dropout needs `factors`, dropout's factors on the weights of each sample.
    """

    def __init__(
        self, case: Case, inputs: Inputs, direction: Direction, factors: Sequence[Tensor] = ()
    ) -> None:
        if case.terms.dropout_p and not factors:
            raise ValueError("a result with dropout can be checked only against the mask that it drew")
        self.samples = samples(case, direction)
        answers = [
            _exact(case, inputs, sample, direction, factor)
            for sample, factor in zip_longest(self.samples, factors)
        ]
        results = list(zip(*answers, strict=True))
        self.expected = [_rows(parts) for parts in results[:3]]
        # A bias's gradient sums over the sequences, which are the outer order of the samples.
        self.expected += [_rows(parts).unflatten(0, (len(case.lengths), -1)).sum(0) for parts in results[3:]]
        like = [*inputs[:3], *inputs.learned] if direction == Direction.BACKWARD else [inputs.dout]
        self.shapes = [tensor.shape for tensor in like]

    def error(self, output: Output) -> float:
        """The worst relative RMS error of a block of rows; infinite if any element at all is not finite."""
        tensors = [output] if isinstance(output, Tensor) else output
        if [t.shape for t in tensors] != self.shapes or not all(t.isfinite().all() for t in tensors):
            return math.inf
        actual = [_rows([sample.of(tensor) for sample in self.samples]) for tensor in tensors[:3]]
        firsts = [sample for sample in self.samples if sample.sequence == 0]
        actual += [_rows([sample.of_term(dbias) for sample in firsts]) for dbias in tensors[3:]]
        return max(map(_block_error, actual, self.expected))


def check(case: Case, inputs: Inputs, output: Output) -> float:
    """The error of `out` or of the gradients. A right answer stays below TOLERANCE."""
    direction = Direction.FORWARD if isinstance(output, Tensor) else Direction.BACKWARD
    return Reference(case, inputs, direction).error(output)


def samples(case: Case, direction: Direction) -> list[Sample]:
    """Heads of the first, last, longest and shortest sequence; for a bias's gradient, of every sequence."""
    lengths, offsets, heads = case.lengths, case.offsets, case.heads_kv
    picks = {
        (0, 0),
        (len(lengths) - 1, heads - 1),
        (lengths.index(max(lengths)), heads // 2),
        (lengths.index(min(lengths)), heads // 2),
    }
    if case.terms.bias_grad and direction == Direction.BACKWARD:
        picks = set(product(range(len(lengths)), (0, heads - 1)))
    return [Sample(index, offsets[index], offsets[index + 1], head, heads) for index, head in sorted(picks)]


def _exact(
    case: Case, inputs: Inputs, sample: Sample, direction: Direction, factor: Tensor | None
) -> list[Tensor]:
    q, k, v, dout = (sample.of(tensor) for tensor in inputs[:4])
    out, dq, dk, dv = (torch.zeros_like(tensor) for tensor in (dout, q, k, v))
    scale, cap = case.dim**-0.5, case.terms.softcap
    dbias = []
    for start in range(0, q.shape[1], CHUNK):
        rows = slice(start, start + CHUNK)
        scores = scale * q[:, rows] @ k.mT
        if cap:
            scores = cap * torch.tanh(scores / cap)
        p = (scores + _bias(case, inputs, sample, rows)).softmax(-1)
        kept = 1 if factor is None else factor[:, rows]
        out[:, rows] = (p * kept) @ v
        if direction == Direction.BACKWARD:
            ds = p * (dout[:, rows] @ v.mT * kept - (dout[:, rows] * out[:, rows]).sum(-1, keepdim=True))
            if inputs.learned:
                dbias.append(ds)
            if cap:
                ds = ds * (1 - (scores / cap).square())
            dq[:, rows] = ds @ k * scale
            dk += (ds.mT @ q[:, rows]).sum(0) * scale
            dv += ((p * kept).mT @ dout[:, rows]).sum(0)
    if direction == Direction.FORWARD:
        return [out]
    return [dq, dk, dv, torch.cat(dbias, 1)] if dbias else [dq, dk, dv]


def _bias(case: Case, inputs: Inputs, sample: Sample, rows: slice) -> Tensor:
    """All that is added to these rows' capped scores, with -inf for a hidden key."""
    length, device = sample.stop - sample.start, inputs.q.device
    keys = torch.arange(case.cross_keys or length, device=device)
    queries = torch.arange(length, device=device)[rows, None]
    seen, bias = case.sees(queries, keys), torch.zeros_like(keys, dtype=torch.float64)
    if (slopes := inputs.options.get("alibi_slopes")) is not None:
        bias = bias - sample.of_term(slopes.view(1, -1, 1, 1)).double() * (queries - keys).abs()
    if case.terms.bias:
        bias = bias + sample.of_term(inputs.options["attn_mask"])[:, rows]
    if case.terms.key_lengths:
        seen = seen & sample.of_term(inputs.options["attn_mask"])
    if blocks := inputs.options.get("block_mask"):
        size = blocks.block_size
        seen = seen & sample.of_term(blocks.layout)[:, queries // size, keys // size]
    return torch.where(seen, bias, -math.inf)


def _rows(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten(0, 1) for part in parts])


def _block_error(actual: Tensor, expected: Tensor) -> float:
    def block_rms(rows: Tensor) -> Tensor:
        squares = torch.nn.functional.pad(rows.square().mean(1), (0, -len(rows) % BLOCK))
        return squares.view(-1, BLOCK).mean(1).sqrt()

    # Inputs are of order one, so the added 1e-3 matters only where the exact answer is (nearly) zero.
    return (block_rms(actual - expected) / (block_rms(expected) + 1e-3)).max().item()
