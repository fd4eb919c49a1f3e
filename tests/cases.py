"""Builds inputs, runs flash3 on them and compares. Padding and fresh memory always hold NaN."""

import math
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash3
from flash3 import dispatch, repeats
from flash3.hopper import tiling
from tests import reference

GPU = torch.cuda.is_available()
HOPPER = GPU and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda" if GPU else "cpu")
CARD = SimpleNamespace(name="NVIDIA H100", multi_processor_count=132)  # for tests that fake one


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    spans_q: list  # each sequence's (first row, used rows), counting rows across the whole batch
    spans_k: list
    lengths: dict = field(default_factory=dict)  # flash3's length arguments
    dlse: torch.Tensor | None = None

    @property
    def qkv(self):
        return self.q, self.k, self.v

    def map(self, change):
        return replace(self, **{name: change(getattr(self, name)) for name in ("q", "k", "v", "dout")})

    def with_dlse(self):
        dlse = randn(*self.q.shape[:-1], 1, dtype=torch.promote_types(self.q.dtype, torch.float32))
        return replace(self, dlse=poison_padding(dlse, self.spans_q).squeeze(-1).mT)


@dataclass
class Rows:
    """How one side, the queries or the keys, is laid out."""

    shape: tuple
    spans: list
    cu_seqlens: list | None = None
    seqused: list | None = None


def packed(sizes, used=None, before=0, after=0):
    bounds = list(accumulate(sizes, initial=before))
    return Rows((bounds[-1] + after,), list(zip(bounds[:-1], used or sizes, strict=True)), bounds, used)


def padded(used, size):
    return Rows((len(used), size), [(b * size, rows) for b, rows in enumerate(used)], None, used)


def full(batch, size):
    return replace(padded([size] * batch, size), seqused=None)


def dense(batch, rows_q, rows_k=None, **sizes):
    return ragged(full(batch, rows_q), full(batch, rows_q if rows_k is None else rows_k), **sizes)


def ragged(rows_q, rows_k=None, *, heads=2, heads_kv=None, dim=64, dim_v=None, dtype=torch.bfloat16):
    rows_k, heads_kv, dim_v = rows_k or rows_q, heads_kv or heads, dim_v or dim

    def tensor(rows, *tail):
        return poison_padding(randn(*rows.shape, *tail, dtype=dtype), rows.spans)

    lengths = {
        f"{kind}_{side}": int32(values)
        for side, rows in (("q", rows_q), ("k", rows_k))
        for kind, values in (("cu_seqlens", rows.cu_seqlens), ("seqused", rows.seqused))
        if values is not None
    }
    q, dout = tensor(rows_q, heads, dim), tensor(rows_q, heads, dim_v)
    k, v = tensor(rows_k, heads_kv, dim), tensor(rows_k, heads_kv, dim_v)
    return Case(q, k, v, dout, rows_q.spans, rows_k.spans, lengths)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def unused_rows(x, spans):
    unused = torch.ones(x.shape[:-2].numel(), dtype=torch.bool)
    for first, rows in spans:
        unused.numpy()[first : first + rows] = False
    return unused.view(*x.shape[:-2], 1, 1).to(x.device, non_blocking=True)


def poison_padding(x, spans):
    return x.masked_fill_(unused_rows(x, spans), math.nan)


class PoisonedMemory(TorchDispatchMode):
    """Fills every uninitialised allocation with set bits: NaN as a float, -1 as an integer."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or each test process would spend seconds importing it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if "empty" in func.__name__:
            result.untyped_storage().fill_(255)
        return result


def attend(q, k, v, lengths, **options):
    if lengths:
        return flash3.flash_attn_varlen_func(q, k, v, **{"cu_seqlens_q": None} | lengths, **options)
    return flash3.flash_attn_func(q, k, v, **options)


def compute(case, grad, attend=attend, **options):
    """flash3's results by name: out and lse, and with `grad` also dq, dk and dv.

    An attn_mask or sinks that require a gradient then add dbias or dsinks.
    """
    inputs = {
        name: x.detach().requires_grad_(grad) for name, x in zip(("dq", "dk", "dv"), case.qkv, strict=True)
    }
    for gradient, name in reference.learned(options).items():
        inputs[gradient] = options[name] = options[name].detach().requires_grad_(grad)
    out, lse = attend(inputs["dq"], inputs["dk"], inputs["dv"], case.lengths, return_lse=True, **options)
    results = {"out": out.detach(), "lse": lse.detach()}
    if grad:
        outputs, seeds = ([out], [case.dout]) if case.dlse is None else ([out, lse], [case.dout, case.dlse])
        results |= zip(inputs, torch.autograd.grad(outputs, list(inputs.values()), seeds), strict=True)
    return results


def run(case, grad, **options):
    with PoisonedMemory():
        return compute(case, grad, **options)


def verify(case, results, slack=1, **options):
    """Compares results with the reference. Padding must be exactly zero."""
    grad = "dq" in results
    exact = reference.solve(case, torch.float64, grad, **options)
    plain = reference.solve(case, case.q.dtype, grad, **options)
    for name, actual in results.items():
        if name == "lse":
            reference.assert_lse_accurate(actual, exact[name], case.q.dtype)
            continue
        if name in ("dbias", "dsinks"):
            margin = reference.sum_margin(exact[name], case.q.dtype)
            reference.assert_accurate(name, actual, exact[name], plain[name], slack, margin)
            continue
        reference.assert_accurate(name, actual, exact[name], plain[name], 1 if name == "out" else slack)
        if case.lengths:
            unused = unused_rows(actual, case.spans_k if name in ("dk", "dv") else case.spans_q)
            assert not actual.masked_select(unused).any(), f"{name} is not zero in the padding"


def check(case, grad, *, deterministic=False, tiling=None, slack=1, **options):
    """Runs a case, verifies the results and returns them. `slack` widens the gradients' tolerance."""
    seed = next_seed() if options.get("dropout_p") else None
    results = run(case, grad, deterministic=deterministic, tiling=tiling, **options)
    assert all(x.is_contiguous() for x in results.values())
    verify(case, results, slack, seed=seed, **options)
    return results


def forget_plans(monkeypatch):
    monkeypatch.setattr(dispatch, "_plans", {})
    monkeypatch.setattr(repeats, "_known", {})


@contextmanager
def planning_with(module, name, value):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(module, name, value)
        forget_plans(monkeypatch)
        yield


def fusing():
    """Makes short sequences take the backward sweep that long ones do, unless they are deterministic."""
    return planning_with(tiling, "mean_keys_seen", lambda problem: math.inf)


def next_seed():
    """The seed that the next call with dropout will draw."""
    with torch.random.fork_rng([torch.cuda.current_device()] if GPU else []):
        return flash3.dropout_seed(DEVICE)


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    for name in expected:
        assert torch.equal(results[name], expected[name]), f"{name} differs"
