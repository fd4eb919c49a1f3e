"""Attention straight from its definition, sharing no code with flash3, and the tolerance to judge by."""

import math
from collections import defaultdict

import torch

MAX_SCORES = 2**24  # in one step, which bounds the memory that a test needs


def visible(rows, keys, device, causal=False, window_size=(-1, -1)):
    left, right = (None if side is None or side < 0 else min(side, rows + keys) for side in window_size)
    seen = torch.ones(rows, keys, dtype=torch.bool, device=device)
    if left is not None:
        seen = seen.triu(keys - rows - left)
    if causal or right is not None:
        seen = seen.tril(keys - rows + (0 if causal else right))
    return seen


def attention(q, k, v, softmax_scale=None, **mask):
    """(B, S, H, D) tensors to (out, lse), computed in their own dtype. The LSE is (B, S, H)."""
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    seen = visible(q.shape[1], k.shape[1], q.device, **mask)
    blind = ~seen.any(-1, keepdim=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k * scale).masked_fill(~seen & ~blind, -math.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).masked_fill(blind, 0), v)
    return out, scores.logsumexp(-1).masked_fill(blind.T, -math.inf).mT


def solve(case, dtype, grad, **options):
    """Every result of a case, by name, computed in `dtype` and laid out as flash3 returns it."""
    q, k, v, dout = (x.detach().flatten(0, -3) for x in (case.q, case.k, case.v, case.dout))
    dlse = None if case.dlse is None else case.dlse.mT.flatten(0, -2)
    shapes = {"out": dout, "dq": q, "dk": k, "dv": v} if grad else {"out": dout}
    results = {name: x.new_zeros(x.shape, dtype=dtype) for name, x in shapes.items()}
    results["lse"] = q.new_full(q.shape[:2], -math.inf, dtype=dtype)
    for rows, keys in equal_length_batches(case):
        inputs = [x.to(dtype).requires_grad_(grad) for x in (q[rows], k[keys], v[keys])]
        out, lse = attention(*inputs, **options)
        results["out"][rows], results["lse"][rows] = out.detach(), lse.detach()
        if grad:
            seeds = [dout[rows].to(dtype), torch.zeros_like(lse) if dlse is None else dlse[rows].to(dtype)]
            dq, dk, dv = torch.autograd.grad((out, lse), inputs, seeds)
            results["dq"][rows], results["dk"][keys], results["dv"][keys] = dq, dk, dv
    like = {"out": case.dout, "dq": case.q, "dk": case.k, "dv": case.v}
    lse = results.pop("lse").view(case.q.shape[:-1]).mT
    return {"lse": lse} | {name: x.view(like[name].shape) for name, x in results.items()}


def equal_length_batches(case):
    """Yields row indices (B, Sq) and (B, Sk) of sequences that can be computed together."""
    groups = defaultdict(list)
    for (first_q, rows), (first_k, keys) in zip(case.spans_q, case.spans_k, strict=True):
        if rows and keys:
            groups[rows, keys].append((first_q, first_k))
    for (rows, keys), firsts in groups.items():
        step = max(1, MAX_SCORES // (case.q.shape[-2] * max(rows, 16) * max(keys, 16)))
        for first in torch.tensor(firsts).to(case.q.device, non_blocking=True).split(step):
            offsets = torch.arange(max(rows, keys), device=first.device)
            yield first[:, :1] + offsets[:rows], first[:, 1:] + offsets[:keys]


def assert_accurate(name, actual, exact, plain, slack=1):
    """FlashAttention-3's rule: at most twice the error of plain PyTorch in the same dtype, plus rounding.

    The floor is for results that cancel to exactly zero, as dq does when there is one key.
    """
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype), name
    if actual.numel():
        rounded = exact.to(actual.dtype)
        rounding = (rounded + 0.3 - 0.3 - rounded).abs().max()
        floor = {torch.float64: 1e-12, torch.float32: 1e-5}.get(actual.dtype, 1e-4)
        allowed = slack * (2 * (plain - exact).abs().max() + 2 * rounding + floor)
        error, allowed = torch.stack([(actual.double() - exact).abs().max(), allowed]).tolist()
        assert error <= allowed, f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed"


def assert_lse_accurate(actual, exact, dtype):
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    rtol, atol = {torch.float64: (1e-12, 1e-12), torch.float32: (1e-5, 1e-5)}.get(dtype, (1e-5, 1e-3))
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol, msg=lambda text: f"lse: {text}")
