"""The three kinds of call. Each runs on the device of its tensors, and judges its runs on the host.

Each row is judged by the norm of its error against its own size. That ratio varies little, however few rows
there are, and is about 1 for a row that is wrong.
"""

from dataclasses import dataclass, replace
from unittest.mock import patch

import torch

import flash3
from flash3.portable.cache_path import PortableCache
from tests import eight_bit, reference, serving
from tests.cases import Case, assert_same_bits, compute, unused_rows
from tests.serving import E4M3
from tests.soak.memory import GuardedMemory, wrote_only_inside

# The error of a row as a part of its size, and that of the LSE.
BOUNDS = {torch.bfloat16: (0.025, 0.005), torch.float16: (0.008, 0.005), torch.float32: (1e-4, 1e-4)}
EIGHT_BIT_BOUNDS = (0.2, 0.15)  # a sum in fewer bits flips some roundings, each by up to an eighth
ROTATED_LSE = 0.04  # the kernels round rotated queries to 16 bits
FLOOR = 2e-4  # for float16's underflow


@dataclass
class Attention:
    case: Case
    grad: bool
    options: dict

    def run(self):
        return compute(self.case, self.grad, **self.options)

    def judge(self, runs, seed):
        options = {name: x for name, x in self.options.items() if name not in ("out", "deterministic")}
        with GuardedMemory(seed):
            expected = eight_bit.simulate(self.case, self.grad, **options)
        sizes = self._sizes(options) if self.grad else {}
        is_8bit = "precision" in options or self.case.q.dtype == E4M3
        for results in runs:
            compare(results, expected, *EIGHT_BIT_BOUNDS if is_8bit else BOUNDS[self.case.q.dtype], sizes)
            for name in results.keys() & {"out", "dq", "dk", "dv"}:
                spans = self.case.spans_k if name in ("dk", "dv") else self.case.spans_q
                padding = results[name].masked_select(unused_rows(results[name], spans))
                assert not padding.any(), f"{name} is not zero in the padding"
            assert "out" not in self.options or wrote_only_inside(results["out"]), "wrote beside out"
        if self.options["deterministic"]:
            assert_same_bits(*runs)

    def _sizes(self, options):
        """What the gradients would measure if dP - delta never cancelled, as their roundings never do.

        With v = 0 and dlse = 1, dS is P itself. Otherwise it is P times about sqrt(dim_v).
        """
        case = self.case.map(torch.Tensor.float)
        case = replace(case, v=torch.zeros_like(case.v), dlse=torch.ones(case.q.shape[:-1]).mT)
        sizes = compute(case, True, **options | {"dropout_p": 0.0, "precision": None})
        factor = 2 * case.v.shape[-1] ** 0.5 / (1 - options.get("dropout_p", 0))
        sizes = {name: x.float() for name, x in sizes.items() if name not in ("out", "lse")}
        for name in sizes.keys() & {"dbias", "dsinks"}:  # sums of weights, whose errors add as squares
            sizes[name] = sizes[name].minimum(sizes[name].abs().sqrt())
        return {name: x if name == "dv" else factor * x for name, x in sizes.items()}


@dataclass
class OnACache:
    call: serving.Call

    def run(self):
        out, lse = flash3.flash_attn_with_kvcache(**self.call.arguments, return_lse=True)
        return {"out": out, "lse": lse, "memory": self.call.memory}

    def judge(self, runs, seed):
        """The portable path is given the cache as a run left it, since an append may round either way."""
        memories = [serving.bits(results.pop("memory")) for results in runs]
        assert torch.equal(*memories), "the runs left different caches"
        call, before = self.call, self.call.memory.clone()
        serving.bits(call.memory).copy_(memories[0])
        serving.verify_cache(call, before)
        arguments = call.arguments | {"out": None, "deterministic": False}
        if call["q"].dtype != E4M3:
            wide = (name for name in ("q", "k", "v", "qv", "k_cache", "v_cache") if call[name] is not None)
            arguments |= {name: call[name].float() for name in wide if call[name].dtype != E4M3}
        with patch.object(PortableCache, "_append"):
            out, lse = flash3.flash_attn_with_kvcache(**arguments, return_lse=True)
        for results in runs:
            bound, lse_bound = BOUNDS[results["out"].dtype]
            compare(
                results,
                {"out": out, "lse": lse},
                bound,
                ROTATED_LSE if "rotary_cos" in arguments else lse_bound,
            )
            assert call["out"] is None or wrote_only_inside(results["out"]), "wrote beside out"
        if call["deterministic"]:
            assert_same_bits(*runs)


@dataclass
class Combine:
    outs: torch.Tensor
    lses: torch.Tensor

    def run(self):
        return dict(zip(("out", "lse"), flash3.flash_attn_combine(self.outs, self.lses), strict=True))

    def judge(self, runs, seed):
        expected = Combine(self.outs.double(), self.lses.double()).run()
        for results in runs:
            compare(results, expected, *BOUNDS[self.outs.dtype])


def compare(results, expected, bound, lse_bound, sizes=None):
    """A result's rows count as no smaller than those of its namesake in `sizes`."""
    assert {name: x.shape for name, x in results.items()} == {name: x.shape for name, x in expected.items()}
    for name, wanted in expected.items():
        actual, wanted = results[name].float(), wanted.float()
        if name == "lse":
            error, allowed = (actual - wanted).abs().where(actual != wanted, 0), lse_bound
        else:
            measure = torch.abs if name in ("dbias", "dsinks") else lambda x: x.norm(dim=-1)
            size = measure(wanted)
            size = size.maximum(measure(sizes[name])) if name in (sizes or ()) else size
            error, allowed = measure(actual - wanted), bound * size + FLOOR
        wrong = ~(error <= allowed)
        assert not wrong.any(), (
            f"{name}, in tolerances: {reference.where(wrong, error / allowed, _axes(name, error))}"
        )


def _axes(name, x):
    rows = ("sequences", "heads", "rows") if name == "lse" else ("sequences", "rows", "heads")
    return reference.AXES.get(name, rows)[-x.ndim :]
