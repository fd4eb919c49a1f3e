"""How each contender attends to a KV cache.

Whatever a server would build once a step (masks, lengths, schedules, e4m3 queries) is built outside the call.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

import flash3
from flash3.problem import E4M3
from flash3.profiling.peers import CONTENDERS, Attend, import_fa4, pinned, refuse, through_sdpa
from flash3.profiling.serving.workloads import CacheCase, CacheInputs


class Form(NamedTuple):
    """One way to call a contender."""

    contender: str
    build: Callable[[CacheCase, CacheInputs], Attend]
    enters: Callable[[CacheCase], bool] = lambda case: True


def _kvcache_api(
    module: Any, case: CacheCase, inputs: CacheInputs, e4m3_queries: bool, **options: Any
) -> Attend:
    """Binds a case to the function that flash3 and FlashAttention-3 have in common."""
    tensors = {
        "cache_seqlens": inputs.cache_seqlens,
        "page_table": inputs.page_table,
        "qv": inputs.qv,
        "q_descale": inputs.descale if e4m3_queries else None,
        "k_descale": inputs.descale,
        "v_descale": inputs.descale,
    }
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    attend: Attend = partial(module.flash_attn_with_kvcache, causal=case.causal, **given | options)
    if not e4m3_queries:
        return attend
    queries = inputs.q.to(E4M3)
    return lambda q, k, v: attend(queries, k, v)


def ours(case: CacheCase, inputs: CacheInputs, e4m3_queries: bool = False, **options: Any) -> Attend:
    """flash3's public call, with the lengths on the device; `options` may name a tiling or a split count."""
    return _kvcache_api(flash3, case, inputs, e4m3_queries, **options)


def ours_contiguous(case: CacheCase, inputs: CacheInputs) -> Attend:
    """`flash_attn_func` on the same keys and values, which are put in order outside the timed call."""
    ordered = {cache: inputs.gather(cache)[:, : case.longest] for pair in inputs.caches for cache in pair}
    return lambda q, k, v: flash3.flash_attn_func(q, ordered[k], ordered[v], causal=case.causal)


def fa2(case: CacheCase, inputs: CacheInputs) -> Attend:
    """PyTorch's flash operator, which splits the keys by itself and aligns a causal mask bottom-right."""
    _require_dense(case)
    forward = torch.ops.aten._flash_attention_forward
    lengths = (None, None, case.queries, case.longest)
    return lambda q, k, v: forward(q, k, v, *lengths, 0.0, case.causal, False)[0]


def sdpa(case: CacheCase, inputs: CacheInputs) -> Attend:
    """SDPA's own causal mask is aligned top-left, so this one is given as a bias."""
    _require_dense(case)
    if not case.causal:
        return through_sdpa(case)
    bias = torch.where(case.sees(case.longest, inputs.q.device), 0.0, -math.inf).to(case.dtype)
    return through_sdpa(case, attn_mask=bias[None, None])


def cudnn(case: CacheCase, inputs: CacheInputs) -> Attend:
    return pinned(sdpa(case, inputs), SDPBackend.CUDNN_ATTENTION)


def fa3(module: str, case: CacheCase, inputs: CacheInputs, **options: Any) -> Attend:
    """It chooses its splits and whether to pack query heads. An e4m3 cache needs e4m3 queries."""
    return _kvcache_api(import_module(module), case, inputs, case.e4m3, num_splits=0, **options)


def fa3_planned(module: str, case: CacheCase, inputs: CacheInputs) -> Attend:
    """With its schedule made beforehand, as by a server that shares one among all layers."""
    schedule = import_module(module).get_scheduler_metadata(
        batch_size=len(case.lengths),
        max_seqlen_q=case.queries,
        max_seqlen_k=inputs.gather(inputs.caches[0][0], slice(1)).shape[1],
        num_heads_q=case.heads,
        num_heads_kv=case.heads_kv,
        headdim=case.dim,
        headdim_v=case.dim_v,
        cache_seqlens=inputs.cache_seqlens,
        qkv_dtype=E4M3 if case.e4m3 else case.dtype,
        page_size=case.page_size,
        causal=case.causal,
        num_splits=0,
    )
    return fa3(module, case, inputs, scheduler_metadata=schedule)


def fa4(case: CacheCase, inputs: CacheInputs) -> Attend:
    """Given the lengths only where the cache's shape does not tell them."""
    refuse(case.e4m3, "no e4m3 cache on Hopper")
    refuse(case.latent, "no qv on Hopper")
    module = import_fa4()
    function = module.flash_attn_func
    if not _full(case):
        function = partial(
            module.flash_attn_varlen_func, seqused_k=inputs.cache_seqlens, page_table=inputs.page_table
        )
    return lambda q, k, v: function(q, k, v, causal=case.causal, num_splits=0)[0]


def _full(case: CacheCase) -> bool:
    """The cache is a dense batch, and the lengths add nothing to its shape."""
    return not case.ragged and not case.page_size


def _require_dense(case: CacheCase) -> None:
    refuse(not _full(case), "no unequal lengths or pages")
    refuse(case.e4m3, "no e4m3 cache")
    refuse(case.latent, "no qv")


def _is_paged_prefill(case: CacheCase) -> bool:
    return bool(case.page_size) and all(length == case.queries for length in case.lengths)


def _fa3_forms(name: str) -> dict[str, Form]:
    module = CONTENDERS[name].module
    return {
        name: Form(name, partial(fa3, module)),
        f"{name}-planned": Form(name, partial(fa3_planned, module)),
        f"{name}-fixed": Form(name, partial(fa3, module, cache_seqlens=None), _full),
    }


FORMS = {
    "flash3": Form("flash3", ours),
    "flash3-e4m3": Form("flash3", partial(ours, e4m3_queries=True), lambda case: case.e4m3),
    "flash3-contiguous": Form("flash3", ours_contiguous, _is_paged_prefill),
    "fa2": Form("fa2", fa2),
    "cudnn": Form("cudnn", cudnn),
    **_fa3_forms("fa3"),
    **_fa3_forms("fa3-full"),
    "fa4": Form("fa4", fa4),
    "sdpa": Form("sdpa", sdpa),
}


def cache_entrants(names: Sequence[str], case: CacheCase) -> list[str]:
    """The forms that a lineup's contenders take on this case."""
    return [
        form for name in names for form, each in FORMS.items() if each.contender == name and each.enters(case)
    ]
