"""The group `interfaces`: what each way of reaching flash3 costs beyond the direct call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash3
from flash3.compat import fa2, fa3, vllm
from flash3.profiling.check import TOLERANCE
from flash3.profiling.comparison import attempt, judged
from flash3.profiling.continuous import time_paired
from flash3.profiling.results import INTERFACES, Comparison
from flash3.profiling.timing import host_us
from flash3.profiling.workloads import CASES, Case, Inputs

LARGE = CASES["llama-8k"]
SMALL = replace(LARGE, lengths=(128,))

Call = Callable[[], Any]


class Interface(NamedTuple):
    bind: Callable[[Case, Inputs], Call]
    packed: bool = False
    output: Callable[[Any], Tensor] = lambda out: out  # in the direct call's layout; not timed


def _direct(case: Case, x: Inputs) -> Call:
    if case.ragged:
        return partial(flash3.flash_attn_varlen_func, x.q, x.k, x.v, x.cu_seqlens, x.cu_seqlens, causal=True)
    return _dense(flash3.flash_attn_func, case, x)


def _dense(function: Callable[..., Any], case: Case, x: Inputs) -> Call:
    return partial(function, x.q, x.k, x.v, causal=True)


def _heads_first(x: Inputs) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in x[:3]]


def _sdpa(owner: Any) -> Interface:
    def bind(case: Case, x: Inputs) -> Call:
        return partial(owner.scaled_dot_product_attention, *_heads_first(x), is_causal=True, enable_gqa=True)

    return Interface(bind, output=lambda out: out.transpose(1, 2))


def _varlen_attn(case: Case, x: Inputs) -> Call:
    from torch.nn.attention import varlen

    function: Any = varlen.varlen_attn
    grouped = {"enable_gqa": True} if "enable_gqa" in signature(function).parameters else {}
    bounds = x.cu_seqlens, x.cu_seqlens, case.longest, case.longest
    return partial(function, x.q, x.k, x.v, *bounds, window_size=(-1, 0), **grouped)


def _transformers(case: Case, x: Inputs) -> Call:
    from flash3.integrations.transformers_attention import attend

    q, k, v = _heads_first(x)
    return partial(attend, None, q, k, v, None, is_causal=True)


def _vllm(case: Case, x: Inputs) -> Call:
    assert x.cu_seqlens is not None
    bounds = case.longest, x.cu_seqlens, case.longest, x.cu_seqlens
    return partial(vllm.flash_attn_varlen_func, x.q, x.k, x.v, *bounds, causal=True)


BY_NAME = {
    "F.scaled_dot_product_attention": _sdpa(torch.nn.functional),
    "varlen_attn": Interface(_varlen_attn, packed=True),
    "flash3.scaled_dot_product_attention": _sdpa(flash3),
    "cute_fa3": Interface(_transformers, output=lambda pair: pair[0]),
    "compat.fa2": Interface(partial(_dense, fa2.flash_attn_func)),
    "compat.fa3": Interface(partial(_dense, fa3.flash_attn_func)),
    "compat.vllm": Interface(_vllm, packed=True),
}


def direct_cases() -> list[Case]:
    return [replace(case, ragged=packed) for case in (LARGE, SMALL) for packed in (False, True)]


def compare_interfaces() -> Iterator[Comparison]:
    for name in BY_NAME:
        if name != "cute_fa3" or find_spec("transformers"):
            yield attempt(INTERFACES, name, partial(_compare, name))


def _compare(name: str) -> Comparison:
    interface = BY_NAME[name]

    def calls(case: Case) -> tuple[Call, Call]:
        case = replace(case, ragged=interface.packed)
        inputs = case.inputs()
        return interface.bind(case, inputs), _direct(case, inputs)

    with torch.no_grad(), flash3.activate():
        large, small = calls(LARGE), calls(SMALL)
        results = [interface.output(through()) for through, _ in (large, small)]
        expected = [direct() for _, direct in (large, small)]
        gpu = time_paired(*large)
        through_us, direct_us = map(host_us, small)
    run = judged(gpu.ratio * gpu.baseline_us, results, expected, TOLERANCE)
    return Comparison(INTERFACES, name, run, gpu.baseline_us, through_us, direct_us, gpu.margin)
