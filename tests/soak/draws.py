"""From a seed to a call. The seed picks a kernel variant from a fixed list, and all the rest at random."""

import math
import random
from functools import partial

import torch

from tests import eight_bit, serving, terms
from tests.cases import full, packed, padded, ragged
from tests.serving import E4M3, Request
from tests.soak.calls import Attention, Combine, OnACache
from tests.soak.memory import scattered
from tests.test_combine import parts

AXES = ("bhqk", "b1qk", "1hqk", "11qk", "b11k", "1h1k", "bhq1")
MASK_VIEWS = (torch.clone, *(view for name, view in terms.VIEWS.items() if "expanded" not in name))

# Each makes one option from (rng, case).
TERMS = {
    "softcap": lambda rng, case: {"softcap": rng.uniform(1, 30)},
    "alibi": lambda rng, case: {
        "alibi_slopes": terms.slopes(*rng.choice([(), (len(case.spans_q),)]), case.q.shape[-2])
    },
    "chunk": lambda rng, case: {"attention_chunk": 1 + length(rng, 300)},
    "sinks": lambda rng, case: {"sinks": terms.sinks(case.q.shape[-2]).requires_grad_()},
    "dropout": lambda rng, case: {"dropout_p": rng.uniform(0.01, 0.5)},
    "boolean": lambda rng, case: {
        "attn_mask": rng.choice(MASK_VIEWS)(rng.choice([terms.boolean, terms.patchy])(case, rng.choice(AXES)))
    },
    "bias": lambda rng, case: {"attn_mask": bias(rng, case).requires_grad_(rng.random() < 0.7)},
    "blocks": lambda rng, case: {
        "block_mask": terms.blocks(case, rng.choice(AXES), rng.choice([64, 128]), rng.uniform(0.4, 1))
    },
}
SCORES = ("softcap", "alibi", "chunk", "sinks")


def length(rng, longest):
    """Tiny, next to the edge of a tile, or anything."""
    edge = 16 * rng.randint(1, max(longest // 16, 1)) + rng.randint(-1, 1)
    return min(rng.choice([rng.randint(0, 9), edge, rng.randint(1, longest)]), longest)


def batch_of(rng):
    """(sequences, longest, heads, heads_kv). A crowd has more tiles than the GPU has SMs."""
    kind = rng.choices(["small", "medium", "long", "crowd"], [50, 33, 5, 12])[0]
    batch, longest, heads_kv, groups = {
        "small": (rng.randint(1, 4), 70, rng.randint(1, 2), [1, 2, 3, 4, 7]),
        "medium": (rng.randint(1, 3), 280, 1, [1, 2, 3]),
        "long": (1, 1100, 1, [1, 2]),
        "crowd": (rng.randint(25, 50), 4, 6, [1]),
    }[kind]
    return batch, longest, heads_kv * rng.choice(groups), heads_kv


def rows(rng, batch, longest, kind):
    def gap():
        return rng.choice([0, 0, 1, longest // 4])

    used = [length(rng, longest) for _ in range(batch)]
    if kind == "dense":
        return full(batch, max(*used, 1))
    if kind == "padded":
        return padded(used, max(*used, 1) + gap())
    if rng.random() < 0.5:
        return packed(used, before=gap(), after=gap())
    return packed([size + gap() for size in used], used)


def bias(rng, case):
    axes = rng.choice(AXES)
    return rng.choice(MASK_VIEWS)(
        terms.bias(case, axes).masked_fill(terms.boolean(case, axes, 0.1), -math.inf)
    )


def common_options(rng, dim, sharpest=2):
    def side():
        return rng.choice([-1, length(rng, 200)])

    return {
        "causal": rng.random() < 0.4,
        "window_size": rng.choice([(-1, -1), (side(), side())]),
        "softmax_scale": rng.choice([None, rng.choice([1, 1, -1]) * rng.uniform(0.3, sharpest) * dim**-0.5]),
        "deterministic": rng.random() < 0.3,
    }


def attention(rng, dim, *names, dim_v=None, dtype=torch.bfloat16, mode=None):
    batch, longest, heads, heads_kv = batch_of(rng)
    kinds = ["dense", "padded"] + 2 * ["packed"] * {"boolean", "bias", "blocks"}.isdisjoint(names)
    sides = rng.choice([["dense"] * 2, [rng.choice(kinds)] * 2, rng.choices(kinds, k=2)])
    layouts = [rows(rng, batch, longest, kind) for kind in sides]
    if sides[0] == sides[1] and rng.random() < 0.3:
        layouts[1] = layouts[0]
    short = 0 if mode else rng.choice([0, 0, 0, 8, rng.randint(1, 15)])  # head dims that share the kernel
    sizes = {"heads": heads, "heads_kv": heads_kv, "dim": dim - short, "dim_v": (dim_v or dim) - short}
    case, options = ragged(*layouts, **sizes, dtype=dtype), common_options(rng, dim, 1 if mode else 2)
    for name in names:
        options |= TERMS[name](rng, case)
    if mode:
        case, selection, _ = eight_bit.prepare(case, mode)
        options |= selection
    grad = mode != "e4m3" and rng.random() < 0.6
    if grad and rng.random() < 0.3:
        case = case.with_dlse()
    if not grad and rng.random() < 0.4:
        options["out"] = scattered(torch.full_like(case.dout, math.nan), rng)
    return Attention(case.map(lambda x: scattered(x, rng)), grad, options)


def requests_of(rng, batch, longest, uniform):
    """`uniform` gives all of them as many queries, as a mask needs."""
    appends, pads = rng.random() < 0.5, rng.random() < 0.3
    most = rng.choice([1, 6, min(longest, 150)])
    queries = [1 + length(rng, most) // 2] * batch if uniform else [length(rng, most) for _ in range(batch)]
    cached = [length(rng, 3 * longest) for _ in range(batch)]
    return [
        Request(count, slots, rng.choice([count, length(rng, most)]) * appends, length(rng, slots + 1) * pads)
        for count, slots in zip(queries, cached, strict=True)
    ]


def on_a_cache(rng, dim, shaped=False, **variant):
    batch, longest, heads, heads_kv = batch_of(rng)
    if latent := variant.get("latent"):
        batch, longest, heads, heads_kv = min(batch, 3), min(longest, 100), rng.choice([1, 5, 16]), 1
    requests, page = requests_of(rng, batch, longest, shaped), rng.choice([None, 1, 5, 16, 16, 48, 64, 256])
    rotates = any(r.new for r in requests) and rng.random() < 0.5
    options = common_options(rng, dim + variant.get("dim_v", 0)) | {
        "page": page if batch < 10 or page != 256 else 32,
        "storage": rng.choice(["separate", "latent"] if latent else list(serving.STORAGE)),
        "indexed": rng.random() < 0.3,
        "pack": not shaped and rng.random() < 0.5,
        "rotary": 16 * rng.randint(1, dim // 16) * rotates,
        "rotary_interleaved": rng.random() < 0.5,
        "num_splits": rng.choice([0, 0, 1, rng.randint(2, 9)]),
    }
    scaled = "qkv" if variant.get("dtype") == E4M3 else "kv" if variant.get("cache_dtype") == E4M3 else ""
    options |= serving.descales(*scaled, batch=batch, heads_kv=heads_kv)
    call = serving.build(requests, heads=heads, heads_kv=heads_kv, dim=dim, **variant, **options)
    if shaped:
        capacity = call["k_cache"].shape[1] * (call["page_table"].shape[1] if page else 1)
        count = requests[0].queries
        call = call.with_(**terms.on_a_cache(batch, count, rng.choice([capacity, count]), heads))
    call = call.with_(**{x: scattered(call[x], rng) for x in ("q", "k", "v", "qv") if call[x] is not None})
    if rng.random() < 0.3 and "q" not in scaled:
        out = call["q"].new_full((*call["q"].shape[:-1], call["v_cache"].shape[-1]), math.nan)
        call = call.with_(out=scattered(out, rng))
    return OnACache(call)


def combine(rng):
    shape = (*rng.choice([(), (rng.randint(1, 3),)]), 1 + length(rng, 60))
    dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
    outs, lses = parts(1 + length(rng, 12), shape, rng.randint(1, 4), 8 * rng.randint(1, 20), dtype)
    return Combine(scattered(outs, rng), scattered(lses, rng))


def _attention(dim, *names, **variant):
    return lambda rng: attention(rng, dim, *names, **variant)


# Other tests compile the kernels of all these.
VARIANTS = {
    "64": _attention(64),
    "80": _attention(80),
    "128": _attention(128),
    "192-128": _attention(192, dim_v=128),
    "256": _attention(256),
    "f16-128": _attention(128, dtype=torch.float16),
    "softcap-64": _attention(64, "softcap"),
    "alibi-128": _attention(128, "alibi"),
    "chunk-64": _attention(64, "chunk"),
    "dropout-64": _attention(64, "dropout"),
    "boolean-64": _attention(64, "boolean"),
    "bias-64": _attention(64, "bias"),
    "blocks-128": _attention(128, "blocks"),
    "scores-128": _attention(128, *SCORES, "dropout"),
    "all-bias-256": _attention(256, *SCORES, "dropout", "bias", "blocks"),
    "all-boolean-f16-80": _attention(80, *SCORES, "dropout", "boolean", "blocks", dtype=torch.float16),
    "fp8-128": _attention(128, mode="fp8"),
    "fp8-scores-128": _attention(128, *SCORES, mode="fp8"),
    "int8-64": _attention(64, mode="int8"),
    "e4m3-128": _attention(128, mode="e4m3"),
    "cache-64": partial(on_a_cache, dim=64),
    "cache-128": partial(on_a_cache, dim=128),
    "cache-scores-128": partial(on_a_cache, dim=128, shaped=True),
    "cache-e4m3-128": partial(on_a_cache, dim=128, cache_dtype=E4M3),
    "cache-e4m3-queries-128": partial(on_a_cache, dim=128, dtype=E4M3),
    "cache-latent": partial(on_a_cache, dim=64, dim_v=512, latent=True),
    "combine": combine,
}


def variant_of(seed):
    return list(VARIANTS)[seed % len(VARIANTS)]


def draw(seed):
    torch.default_generator.manual_seed(seed)
    return VARIANTS[variant_of(seed)](random.Random(seed))
