"""Runs a case in 8 bits, and judges it against float64 or against the portable simulation.

A mode is a `precision`, or "e4m3" for inputs that are cast beforehand and come with descales.
"""

from dataclasses import replace

import pytest
import torch

from flash3 import dispatch
from flash3.arguments import Options
from flash3.portable.eight_bit import PortableEightBit
from flash3.problem import E4M3, Descales, Lengths, Terms
from flash3.recipe import to_recipe
from tests import reference
from tests.cases import DEVICE, compute, run, unused_rows

PRECISIONS = pytest.mark.parametrize("mode", ["fp8", "int8"])
MODES = pytest.mark.parametrize("mode", ["fp8", "int8", "e4m3"])
JUDGES = pytest.mark.parametrize("judge", ["float64", pytest.param("simulation", marks=pytest.mark.hopper)])

# On normal inputs: the relative RMS error of out and the gradients, and the LSE's largest error. Rounding P
# costs 2.4%, V brings that to 3.5%, and Q and K in e4m3 to 5.3%.
BOUNDS = {"P alone": (0.035, 0.03), "int8": (0.05, 0.08), "e4m3": (0.075, 0.25)}
# A kernel sums in fewer bits than the simulation, which flips a few roundings.
SIMULATION_BOUNDS = (0.012, 0.05)
WORST_ROW = 5  # times the bound


def prepare(case, mode, descales=None):
    """The case to run, the options that select the mode, and the case whose exact answer is right."""
    if mode != "e4m3":
        return case, {"precision": mode}, case
    shape = len(case.spans_q), case.k.shape[-2]
    if descales is None:
        descales = {f"{name}_descale": 0.5 + 0.6 * torch.rand(shape, device=DEVICE) for name in "qkv"}
    cast = replace(case, **{name: getattr(case, name).to(E4M3) for name in "qkv"}, dout=case.dout.bfloat16())

    def descaled(name, spans):
        x = getattr(cast, name).float().contiguous()
        if (descale := descales.get(f"{name}_descale")) is not None:
            by_head = descale.to(DEVICE).expand(shape).repeat_interleave(x.shape[-2] // shape[1], 1)
            for (first, rows), factors in zip(spans, by_head, strict=True):
                x.flatten(0, -3)[first : first + rows] *= factors[:, None]
        return x

    q, k, v = descaled("q", case.spans_q), descaled("k", case.spans_k), descaled("v", case.spans_k)
    return cast, descales, replace(cast, q=q, k=k, v=v)


def problem_of(
    case, softmax_scale=None, causal=False, window_size=(-1, -1), precision=None, attention_chunk=0, softcap=0
):
    options = Options(softmax_scale, causal, window_size, False, None, precision, attention_chunk, softcap)
    return dispatch.plan(*case.qkv, Lengths(**case.lengths), options).problem


def simulate(case, grad, q_descale=None, k_descale=None, v_descale=None, **options):
    """The portable path's results on any device. In float32, the same values take it by themselves."""
    if case.q.dtype != E4M3:
        return compute(case.map(torch.Tensor.float), grad, **options)
    terms = Terms(options.pop("alibi_slopes", None), options.pop("sinks", None))
    problem, lengths = problem_of(case, **options), Lengths(**case.lengths)
    shape, path = (problem.batch, problem.heads_kv), PortableEightBit(problem)
    descales = Descales(
        *(x if x is None else x.to(DEVICE).expand(shape) for x in (q_descale, k_descale, v_descale))
    )
    out, lse = path.attend(path.quantize(*case.qkv, lengths, descales), lengths, None, True, terms)
    return {"out": out, "lse": lse}


def rms(x):
    return x.double().square().mean().sqrt().item()


def compare(results, expected, bound, lse_bound, floor=0.0):
    """`floor` is the least size that errors are relative to, for results that may cancel to zero."""
    torch.testing.assert_close(
        results["lse"].double(),
        expected["lse"].double(),
        rtol=0,
        atol=lse_bound,
        msg=lambda text: f"lse: {text}",
    )
    for name in results.keys() - {"lse", "dsinks"}:
        actual, wanted = results[name].double(), expected[name].double()
        assert actual.shape == wanted.shape, name
        if actual.numel():
            error, size = rms(actual - wanted), max(rms(wanted), floor)
            assert error <= bound * size, (
                f"{name} is off by {error:.3g} in {size:.3g}; {bound:.1%} is allowed"
            )


def compare_dsinks(actual, exact, case, sinks, bound):
    """Each is a sum over rows that may cancel by luck, so it is judged by the size of its terms."""
    delta = (case.dout * exact["out"]).sum(-1).mT - (0 if case.dlse is None else case.dlse)
    terms = ((sinks.detach()[:, None] - exact["lse"]).exp() * delta).masked_fill(exact["lse"].isneginf(), 0)
    allowed = 4 * bound * terms.movedim(-2, 0).flatten(1).norm(dim=1)
    error = (actual - exact["dsinks"]).abs()
    assert (error <= allowed).all(), f"dsinks is off by {error.tolist()}; {allowed.tolist()} is allowed"


def verify(case, results, mode, slack=1, floor=0.0, **options):
    """Compares with float64, as a whole and row by row. Padding must be exactly zero."""
    exact = reference.solve(case, torch.float64, "dq" in results, **options)
    bound, lse_bound = BOUNDS["P alone" if mode == "e4m3" else to_recipe(mode).format]
    compare(results, exact, slack * bound, slack * lse_bound, floor)
    if "dsinks" in results:
        compare_dsinks(results["dsinks"], exact, case, options["sinks"], slack * bound)
    if results["out"].numel():
        sizes, errors = (x.norm(dim=-1) for x in (exact["out"], results["out"] - exact["out"]))
        assert (errors <= WORST_ROW * slack * bound * sizes.clamp(min=rms(sizes))).all(), (
            "a row of out is off"
        )
    for name in results.keys() - {"lse", "dsinks"}:
        unused = unused_rows(results[name], case.spans_k if name in ("dk", "dv") else case.spans_q)
        assert not results[name].masked_select(unused).any(), f"{name} is not zero in the padding"


def check(case, mode, judge="float64", grad=False, *, descales=None, slack=1, floor=0.0, **options):
    """Runs a case, has it judged and returns the results. `slack` widens every bound."""
    case, selection, meaning = prepare(case, mode, descales)
    results = run(case, grad, **selection, **options)
    assert results["out"].dtype == case.dout.dtype
    assert all(x.is_contiguous() for x in results.values())
    if judge == "float64":
        verify(meaning, results, mode, slack, floor, **options)
    else:
        simulated = simulate(case, grad, **selection, **options)
        compare(results, simulated, *(slack * bound for bound in SIMULATION_BOUNDS), floor)
    return results
