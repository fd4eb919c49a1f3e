"""The contenders: flash3 and the other attention implementations, each behind one signature.

Whatever a model would build once and reuse (masks, lengths) is built outside the timed call.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flash3
from flash3.problem import E4M3
from flash3.profiling.workloads import FLEX, MASKED, Case, Direction, Inputs, Workload

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # (q, k, v) to out, all laid out as Inputs

MAX_SCORE_BYTES = 4 * 2**30


class UnsupportedError(Exception):
    """The contender has no way to run the case."""


@dataclass(frozen=True)
class Contender:
    build: Callable[[Case, Inputs], Attend]
    module: str = "torch"  # what has to be installed
    backward: bool = True
    default: bool = True  # else it runs only when named
    default_in: str | None = None  # the group in which it is a default all the same
    disk_cache: bool = False  # it compiles on first use, and other processes can reuse the result
    eight_bit_of: str | None = None  # it computes in 8 bits, and joins that contender on 8-bit cases

    @property
    def installed(self) -> bool:
        package = self.module.partition(".")[0]
        return find_spec(package) is not None and find_spec(self.module) is not None


def refuse(condition: bool, reason: str) -> None:
    if condition:
        raise UnsupportedError(reason)


def _terms(inputs: Inputs, *taken: str) -> dict[str, Any]:
    """The case's options, if all are among those that a peer is given."""
    others = [name for name in inputs.options if name not in taken]
    refuse(bool(others), f"not run with {', '.join(others)}")
    return inputs.options


def _flash_api(module: Any, case: Case, inputs: Inputs, **options: Any) -> Callable[..., Any]:
    """Binds a case to FlashAttention's pair of functions, whose versions agree only on keywords."""
    options |= {"causal": case.causal, "window_size": case.window, "deterministic": case.deterministic}
    if not case.ragged:
        return partial(module.flash_attn_func, **options)
    options |= {"cu_seqlens_q": inputs.cu_seqlens, "max_seqlen_q": case.longest}
    options |= {"cu_seqlens_k": inputs.cu_seqlens, "max_seqlen_k": case.longest}
    return partial(module.flash_attn_varlen_func, **options)


def ours(case: Case, inputs: Inputs, **options: Any) -> Attend:
    """flash3's public call; `options` may name a tiling."""
    return _flash_api(flash3, case, inputs, **inputs.options | options)


def ours_quantized(
    case: Case, inputs: Inputs, precision: str, return_lse: bool = False, **options: Any
) -> Attend:
    """On operands that are quantised outside the timed call."""
    operands: Any = flash3.quantize(*inputs[:3], precision, cu_seqlens_q=inputs.cu_seqlens)
    attend = ours(case, inputs, return_lse=return_lse, **options)
    return lambda q, k, v: attend(*operands)[0] if return_lse else attend(*operands)


def in_e4m3(case: Case, inputs: Inputs, build: Callable[[Case, Inputs], Attend]) -> Attend:
    """On inputs that are cast outside the timed call. Being standard normal, they need no descales."""
    operands = [tensor.to(E4M3) for tensor in inputs[:3]]
    attend = build(case, inputs)
    return lambda q, k, v: attend(*operands)


def standard(case: Case, inputs: Inputs, capped: bool = True) -> Attend:
    """Two matmuls around a softmax, with the scores in memory."""
    _terms(inputs)
    refuse(case.ragged, "no ragged batches")
    score_bytes = len(case.lengths) * case.heads * case.longest * case.most_keys * case.dtype.itemsize
    refuse(capped and score_bytes > MAX_SCORE_BYTES, f"scores would take over {MAX_SCORE_BYTES >> 30} GiB")
    positions = torch.arange(case.longest, device=inputs.q.device)
    hidden = ~case.sees(positions[:, None], positions) if case.masked else None

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grouped = torch.unflatten(q * case.dim**-0.5, 2, (case.heads_kv, -1))
        scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k)
        if hidden is not None:
            scores = scores.masked_fill(hidden, -math.inf)
        return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v).flatten(2, 3)

    return attend


def fa2(case: Case, inputs: Inputs) -> Attend:
    """PyTorch's flash backend, through the operator under SDPA, which adds windows and ragged batches."""
    dropout_p = _terms(inputs, "dropout_p").get("dropout_p", 0.0)
    refuse(case.dim != case.dim_v, "no unequal head dims")
    lengths = (inputs.cu_seqlens, inputs.cu_seqlens, case.longest, case.most_keys)
    window = {"window_size_left": case.window[0], "window_size_right": case.window[1]}
    forward = torch.ops.aten._flash_attention_forward
    return lambda q, k, v: forward(q, k, v, *lengths, dropout_p, case.causal, False, **window)[0]


def sdpa(case: Case, inputs: Inputs) -> Attend:
    """SDPA on the backend that PyTorch picks."""
    refuse(case.ragged, "no ragged batches")
    refuse(case.windowed, "no windows")
    refuse(case.deterministic, "no deterministic mode")
    return through_sdpa(case, is_causal=case.causal, **_terms(inputs, "attn_mask", "dropout_p"))


def through_sdpa(case: Workload, **options: Any) -> Attend:
    options["enable_gqa"] = case.heads != case.heads_kv
    return lambda q, k, v: torch.nn.functional.scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options
    ).transpose(1, 2)


def cudnn(case: Case, inputs: Inputs) -> Attend:
    return pinned(sdpa(case, inputs), SDPBackend.CUDNN_ATTENTION)


def efficient(case: Case, inputs: Inputs) -> Attend:
    return pinned(sdpa(case, inputs), SDPBackend.EFFICIENT_ATTENTION)


def pinned(unpinned: Attend, backend: SDPBackend) -> Attend:
    """Pins a function's calls of SDPA to one backend."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return unpinned(q, k, v)

    return attend


def cudnn_ragged(case: Case, inputs: Inputs) -> Attend:
    """cuDNN's ragged kernels, through an operator that PyTorch 2.11 ships but keeps switched off."""
    _terms(inputs)
    refuse(not case.ragged, "only ragged batches")
    refuse(case.windowed, "no windows")
    refuse(case.deterministic, "no deterministic mode")
    lengths = (inputs.cu_seqlens, inputs.cu_seqlens, case.longest, case.longest)
    forward = torch.ops.aten._cudnn_attention_forward
    return lambda q, k, v: forward(q, k, v, None, *lengths, True, 0.0, case.causal)[0]


def fa3(case: Case, inputs: Inputs) -> Attend:
    """FlashAttention-3's C++ kernels as the fa3-fwd wheel builds them."""
    refuse(case.windowed, "built without windows")
    refuse(case.dtype != torch.bfloat16, "built without FP16")
    return _flash_api(import_module("fa3_fwd_interface"), case, inputs, **_terms(inputs, "softcap"))


def fa3_full(case: Case, inputs: Inputs) -> Attend:
    return _flash_api(import_module("flash_attn_interface"), case, inputs, **_terms(inputs, "softcap"))


def import_fa4() -> Any:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read on import
    return import_module("flash_attn.cute")


def fa4(case: Case, inputs: Inputs) -> Attend:
    terms = _terms(inputs, "softcap")  # before the slow import
    out_and_lse = _flash_api(import_fa4(), case, inputs, **terms)
    return lambda q, k, v: out_and_lse(q, k, v)[0]


def flex(case: Case, inputs: Inputs, mode: str = "default") -> Attend:
    _terms(inputs, "alibi_slopes", "block_mask")
    from flash3.profiling.flex import compiled_flex  # loads PyTorch's compiler

    return compiled_flex(case, inputs, mode)


_eight_bit = partial(Contender, backward=False, default=False)
_ours_eight_bit = partial(_eight_bit, disk_cache=True, eight_bit_of="flash3")

CONTENDERS = {
    "flash3": Contender(ours, disk_cache=True),
    "flash3-fp8": _ours_eight_bit(partial(ours_quantized, precision="fp8")),
    "flash3-fp8+lse": _ours_eight_bit(partial(ours_quantized, precision="fp8", return_lse=True)),
    "flash3-int8": _ours_eight_bit(partial(ours_quantized, precision="int8")),
    "flash3-e4m3": _ours_eight_bit(partial(in_e4m3, build=ours)),
    "flash3-fp8+q": _ours_eight_bit(partial(ours, precision="fp8")),
    "flash3-int8+q": _ours_eight_bit(partial(ours, precision="int8")),
    "standard": Contender(standard),
    "fa2": Contender(fa2),
    "cudnn": Contender(cudnn),
    "efficient": Contender(efficient, default=False, default_in=MASKED),
    "fa3": Contender(fa3, "fa3_fwd_interface", backward=False),
    "fa3-fp8": _eight_bit(partial(in_e4m3, build=fa3), "fa3_fwd_interface", eight_bit_of="fa3"),
    "fa3-full": Contender(fa3_full, "flash_attn_interface"),
    "fa4": Contender(fa4, "flash_attn.cute", disk_cache=True),
    "flex": Contender(flex, default=False, default_in=FLEX, disk_cache=True),
    # Never warmed: it would keep the tiles that it chose while other processes were using the GPU.
    "flex-tuned": Contender(partial(flex, mode="max-autotune-no-cudagraphs"), default=False),
    "sdpa": Contender(sdpa, default=False),
    "cudnn-ragged": Contender(cudnn_ragged, default=False),
}


def lineup(*peers: str, group: str = "") -> list[str]:
    """flash3, then the named peers. "default" stands for the group's default peers that are installed."""
    names = ["flash3"]
    for peer in peers:
        if peer == "default":
            usual = (name for name, each in CONTENDERS.items() if each.default or each.default_in == group)
            names += [name for name in usual if CONTENDERS[name].installed]
        elif peer not in CONTENDERS:
            raise ValueError(f"unknown peer {peer!r}; choose from default, {', '.join(CONTENDERS)}")
        elif not CONTENDERS[peer].installed:
            raise ValueError(f"{peer} needs the module {CONTENDERS[peer].module}, which is not installed")
        else:
            names.append(peer)
    return list(dict.fromkeys(names))


def entrants(names: Sequence[str], case: Case, direction: Direction) -> list[str]:
    """Those of a lineup that have this pass. On an 8-bit case, each is followed by its 8-bit forms."""
    chosen = []
    for name in names:
        chosen.append(name)
        if case.eight_bit:
            chosen += [form for form, each in CONTENDERS.items() if each.eight_bit_of == name]
    forward = direction == Direction.FORWARD
    return [name for name in dict.fromkeys(chosen) if forward or CONTENDERS[name].backward]
