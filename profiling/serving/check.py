"""Checks a step's output against float64 attention on a few whole requests."""

import math

import torch
from torch import Tensor

from flash3.profiling.check import CHUNK
from flash3.profiling.serving.workloads import CacheCase, CacheInputs


class CacheReference:
    """The exact answer for every head of the first, last, longest and shortest request."""

    def __init__(self, case: CacheCase, inputs: CacheInputs) -> None:
        lengths = case.lengths
        requests = sorted({0, len(lengths) - 1, lengths.index(max(lengths)), lengths.index(min(lengths))})
        self.requests = torch.tensor(requests, device=inputs.q.device)
        self.expected = torch.stack([_exact(case, inputs, request) for request in requests])
        self.shape = (*inputs.q.shape[:-1], case.dim_v)

    def error(self, *outputs: Tensor) -> float:
        """The worst relative RMS error of a row; infinite if any element at all is not finite."""
        if any(out.shape != self.shape or not out.isfinite().all() for out in outputs):
            return math.inf
        sizes = self.expected.norm(dim=-1)
        errors = [((out[self.requests] - self.expected).norm(dim=-1) / sizes).max() for out in outputs]
        return torch.stack(errors).max().item()


def _exact(case: CacheCase, inputs: CacheInputs, request: int) -> Tensor:
    """One request's output, (Sq, H, Dv)."""
    length, q = case.lengths[request], inputs.q[request].double()
    k, v = (
        inputs.gather(cache, slice(request, request + 1))[0, :length].double() for cache in inputs.caches[0]
    )
    if inputs.qv is not None:
        q, k = torch.cat([q, inputs.qv[request].double()], -1), torch.cat([k, v], -1)
    grouped = torch.unflatten(q * case.dim_scores**-0.5, 1, (case.heads_kv, -1))
    parts = []
    for queries, visible in zip(grouped.split(CHUNK), case.sees(length, q.device).split(CHUNK), strict=True):
        p = torch.einsum("qhgd,khd->hgqk", queries, k).masked_fill_(~visible, -math.inf).softmax(-1)
        parts.append(torch.einsum("hgqk,khd->qhgd", p, v).flatten(1, 2))
    return torch.cat(parts)
