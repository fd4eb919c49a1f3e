"""Attention straight from its definition, sharing no code with flash3, and the tolerance to judge by."""

import math
from collections import defaultdict

import numpy as np
import torch

MAX_SCORES = 2**24  # in one step, which bounds the memory that a test needs
PAIR_FACTORS = [[pow(0x93D765DD, power, 2**32) for power in powers] for powers in ((0, 1), (2, 3))]
AXES = {"dbias": ("sequences", "heads", "rows", "keys"), "dsinks": ("heads",)}


def visible(rows, keys, device, causal=False, window_size=(-1, -1)):
    left, right = (None if side is None or side < 0 else min(side, rows + keys) for side in window_size)
    seen = torch.ones(rows, keys, dtype=torch.bool, device=device)
    if left is not None:
        seen = seen.triu(keys - rows - left)
    if causal or right is not None:
        seen = seen.tril(keys - rows + (0 if causal else right))
    return seen


def attention(q, k, v, softmax_scale=None, sinks=None, keep=None, **terms):
    """(B, S, H, D) tensors to (out, lse), with products in their own dtype. The LSE is (B, S, H).

    `keep` is dropout's factor on each weight.
    """
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    scores, seen = shaped(torch.einsum("bqhd,bkhd->bhqk", q, k * scale), **terms)
    scores = scores.masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)), -1)
    blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., : k.shape[1]]
    out = torch.einsum("bhqk,bkhd->bqhd", (weights if keep is None else weights * keep).to(v.dtype), v)
    return out, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf).mT.to(q.dtype)


def shaped(
    scores, softcap=0, alibi_slopes=None, attention_chunk=0, attn_mask=None, blocks=None, skipped=0, **window
):
    """(B, H, Sq, Sk) scores after their terms, and which are seen. The first `skipped` keys are left out.

    Slopes are (B, H), and attn_mask and blocks have an entry for each score. Terms take 32 bits or more.
    """
    rows, keys = scores.shape[-2:]
    seen = visible(rows, keys, scores.device, **window)
    j = skipped + torch.arange(keys, device=scores.device)
    p = skipped + keys - rows + torch.arange(rows, device=scores.device)[:, None]
    wide = torch.promote_types(scores.dtype, torch.float32)
    if softcap:
        scores = softcap * torch.tanh(scores.to(wide) / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(wide)[..., None, None] * (p - j).abs()
    if attention_chunk:
        seen = seen & (j // attention_chunk == p // attention_chunk)
    if attn_mask is not None and attn_mask.is_floating_point():
        scores = scores + attn_mask.to(wide)
    elif attn_mask is not None:
        seen = seen & attn_mask
    return scores, seen if blocks is None else seen & blocks


def mix(x):
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def dropout_draws(seed, sequences, heads, rows, keys):
    """The uint32 that dropout compares with its threshold, as a NumPy array (B, H, Sq, Sk)."""
    first, second = np.array(seed, np.int64).astype(np.uint32)
    b, h, i, j = (x.astype(np.uint32) for x in np.ix_(sequences, range(heads), range(rows), range(keys)))
    row, column = mix(mix(mix(first + b) + h) ^ (i >> 1)) | 1, mix(mix(second + b) ^ (j >> 1)) | 1
    return row * column * np.array(PAIR_FACTORS, np.uint32)[i & 1, j & 1]


def dropout_mask(p, *arguments):
    return torch.from_numpy(dropout_draws(*arguments) >= np.uint64(round(p * 2**32)))


def terms_of(case, sequences, rows, keys, block_mask=None, dropout_p=0, seed=None, **options):
    """flash3's options as `attention` takes them, for some sequences of these lengths."""
    batch, heads = len(case.spans_q), case.q.shape[-2]

    def part(x):
        return x.expand(batch, heads, case.q.shape[-3], case.k.shape[-3])[sequences, :, :rows, :keys]

    if options.get("alibi_slopes") is not None:
        options["alibi_slopes"] = options["alibi_slopes"].expand(batch, heads)[sequences]
    if options.get("attn_mask") is not None:
        options["attn_mask"] = part(options["attn_mask"])
    if block_mask is not None:
        size, layout = block_mask.block_size, torch.atleast_2d(block_mask.layout)
        for axis, length in ((-2, case.q.shape[-3]), (-1, case.k.shape[-3])):
            if layout.shape[axis] != 1:
                layout = layout.repeat_interleave(size, axis).narrow(axis, 0, length)
        options["blocks"] = part(layout)
    if dropout_p:
        kept = dropout_mask(dropout_p, seed.tolist(), sequences, heads, rows, keys).to(case.q.device)
        options["keep"] = kept.to(torch.float64) / (1 - dropout_p)
    return options


def learned(options):
    """The options that want a gradient, by the gradient's name."""
    names = (("dbias", "attn_mask"), ("dsinks", "sinks"))
    return {gradient: name for gradient, name in names if getattr(options.get(name), "requires_grad", False)}


def solve(case, dtype, grad, **options):
    """Every result of a case, by name, computed in `dtype` and laid out as flash3 returns it."""
    q, k, v, dout = (x.detach().flatten(0, -3) for x in (case.q, case.k, case.v, case.dout))
    dlse = None if case.dlse is None else case.dlse.mT.flatten(0, -2)
    shapes = {"out": dout, "dq": q, "dk": k, "dv": v} if grad else {"out": dout}
    results = {name: x.new_zeros(x.shape, dtype=dtype) for name, x in shapes.items()}
    results["lse"] = q.new_full(q.shape[:2], -math.inf, dtype=dtype)
    wanted, wide = learned(options), torch.promote_types(dtype, torch.float32)
    leaves = {name: options[name].detach().to(wide).requires_grad_(grad) for name in wanted.values()}
    for sequences, rows, keys in equal_length_batches(case, keyless=options.get("sinks") is not None):
        inputs = [x.to(dtype).requires_grad_(grad) for x in (q[rows], k[keys], v[keys])]
        out, lse = attention(
            *inputs, **terms_of(case, sequences, rows.shape[1], keys.shape[1], **options | leaves)
        )
        results["out"][rows], results["lse"][rows] = out.detach(), lse.detach()
        if grad:
            seeds = [dout[rows].to(dtype), torch.zeros_like(lse) if dlse is None else dlse[rows].to(dtype)]
            torch.autograd.backward((out, lse), seeds)
            results["dq"][rows], results["dk"][keys], results["dv"][keys] = (x.grad for x in inputs)
    like = {"out": case.dout, "dq": case.q, "dk": case.k, "dv": case.v}
    lse = results.pop("lse").view(case.q.shape[:-1]).mT
    results = {"lse": lse} | {name: x.view(like[name].shape) for name, x in results.items()}
    for gradient, name in wanted.items() if grad else ():
        total = torch.zeros_like(leaves[name]) if leaves[name].grad is None else leaves[name].grad
        results[gradient] = total if dtype != case.q.dtype else total.to(options[name].dtype)
    return results


def equal_length_batches(case, keyless=False):
    """Yields the numbers, and row indices (B, Sq) and (B, Sk), of sequences that can be computed together."""
    groups = defaultdict(list)
    for index, ((first_q, rows), (first_k, keys)) in enumerate(zip(case.spans_q, case.spans_k, strict=True)):
        if rows and (keys or keyless):
            groups[rows, keys].append((index, first_q, first_k))
    for (rows, keys), members in groups.items():
        step = max(1, MAX_SCORES // (case.q.shape[-2] * max(rows, 16) * max(keys, 16)))
        for some in torch.tensor(members).split(step):
            first = some[:, 1:].to(case.q.device, non_blocking=True)
            offsets = torch.arange(max(rows, keys), device=first.device)
            yield some[:, 0].tolist(), first[:, :1] + offsets[:rows], first[:, 1:] + offsets[:keys]


def assert_accurate(name, actual, exact, plain, slack=1, margin=0, axes=None):
    """FlashAttention-3's rule: at most twice the error of plain PyTorch in the same dtype, plus rounding.

    The floor is for results that cancel to exactly zero, as dq does when there is one key.
    """
    assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype), name
    if actual.numel():
        rounded = exact.to(actual.dtype)
        rounding = (rounded + 0.3 - 0.3 - rounded).abs().max()
        floor = {torch.float64: 1e-12, torch.float32: 1e-5}.get(actual.dtype, 1e-4)
        allowed = slack * (2 * (plain - exact).abs().max() + 2 * rounding + floor + margin)
        error = (actual.double() - exact).abs()
        wrong = ~(error <= allowed)
        axes = axes or AXES.get(name, ("sequences", "rows", "heads", "columns"))[-wrong.ndim :]
        assert not wrong.any(), f"{name} may be off by {allowed:.3g}: {where(wrong, error, axes)}"


def sum_margin(exact, dtype):
    """For the gradients of a bias and of sinks, which sum many rows' deltas, each from a rounded output.

    They may have so few entries that plain PyTorch's largest error is small by luck.
    """
    return 2 * torch.finfo(dtype).eps * (exact.abs().max() + 1) if exact.numel() else 0


def assert_lse_accurate(actual, exact, dtype):
    assert actual.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    rtol, atol = {torch.float64: (1e-12, 1e-12), torch.float32: (1e-5, 1e-5)}.get(dtype, (1e-5, 1e-3))
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=atol, msg=lambda text: f"lse: {text}")


def where(wrong, error, names=("rows", "heads", "columns")):
    axes = zip(names, wrong.nonzero().T, wrong.shape, strict=False)
    places = ", ".join(f"{name} {_runs(found.unique().tolist())} of {size}" for name, found, size in axes)
    errors = error[wrong]
    worst, nans = errors.nan_to_num(0).max(), errors.isnan().sum()
    return f"{len(errors)} are wrong, {nans} of them NaN, by up to {worst:.3g}, in {places}"


def _runs(numbers):
    present = set(numbers)
    firsts, lasts = ([n for n in numbers if n + step not in present] for step in (-1, 1))
    runs = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    return " ".join(runs[:6]) + " ..." * (len(runs) > 6)
