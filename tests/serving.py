"""Builds calls on a KV cache, and judges them by a float64 reference that shares no code with flash3.

Every slot that no query may see holds NaN, as do guard bands around the cache. Every entry of the page
table that no query needs is stale: out of range, or the index of a page of NaN.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

import flash3
from tests import reference
from tests.cases import DEVICE, GPU, PoisonedMemory, Rows, full, int32, packed, poison_padding, randn
from tests.reference import where

E4M3 = torch.float8_e4m3fn
GUARD = 2**15  # elements before and after a cache's storage
TERMS = ("attention_chunk", "softcap", "alibi_slopes", "sinks", "attn_mask")
LONG = 30_000 if GPU else 1500  # keys of a request that a GPU splits among many SMs


class Request(NamedTuple):
    queries: int
    cached: int  # slots before the append, counting the left padding
    new: int = 0
    leftpad: int = 0

    @property
    def end(self):
        return max(self.cached, 0) + self.new

    def first_seen(self, window_size, chunk=0):
        """The first slot that one of its queries sees; they see all from there to the end."""
        left = window_size[0]
        start = self.end - self.queries - left if left is not None and left >= 0 else 0
        if chunk:
            start = max(start, self.leftpad + (self.end - self.leftpad - self.queries) // chunk * chunk)
        return min(max(start, self.leftpad, 0), self.end) if self.queries else self.end


def decodes(*lengths, new=0):
    return [Request(1, length, new) for length in lengths]


# A prefill, a chunked one, speculation, single tokens, no query, no key, and fewer keys than queries.
MIXED = [
    Request(*sizes)
    for sizes in [(150, 150), (1, 1), (70, 333), (0, 40), (4, 257), (1, 700), (2, 0), (1, 64), (9, 5), (0, 0)]
]


def appending(requests):
    """The same requests, each bringing the keys of its own queries."""
    return [r._replace(cached=max(r.cached - r.queries, 0), new=min(r.queries, r.cached)) for r in requests]


def _separate(allocate, pages, page, heads, dim, dim_v):
    both = allocate(pages * page * heads * (dim + dim_v)).split(
        [pages * page * heads * x for x in (dim, dim_v)]
    )
    return both[0].view(pages, page, heads, dim), both[1].view(pages, page, heads, dim_v)


def _stacked(allocate, pages, page, heads, dim, dim_v):
    return allocate(2, pages, page, heads, dim).unbind()


def _head_major(allocate, pages, page, heads, dim, dim_v):
    return allocate(pages, 2, heads, page, dim).permute(1, 0, 3, 2, 4).unbind()


def _side_by_side(allocate, pages, page, heads, dim, dim_v):
    return allocate(pages, heads, page, dim + dim_v).transpose(1, 2).split([dim, dim_v], -1)


def _latent(allocate, pages, page, heads, dim, dim_v):
    return allocate(pages, page, heads, dim_v + dim).split([dim_v, dim], -1)[::-1]


STORAGE = {
    "separate": _separate,
    "stacked": _stacked,  # these three are vLLM's
    "head major": _head_major,
    "side by side": _side_by_side,
    "latent": _latent,  # SGLang's, for MLA
}


@dataclass
class Call:
    arguments: dict  # of flash_attn_with_kvcache
    requests: list
    spans_q: list  # each request's (first row, used rows), counting rows across the whole batch
    spans_new: list
    memory: torch.Tensor  # both caches and their guard bands
    faulty: set = field(default_factory=set)  # the requests that must come out as NaN

    def __getitem__(self, name):
        return self.arguments.get(name)

    def with_(self, **changes):
        return replace(self, arguments=self.arguments | changes)

    def nearby(self):
        """A copy on the host if the call is small: waiting for a shared GPU costs more than judging there."""
        scores = self["q"].shape[-2] * sum(r.queries * min(r.end, LONG) for r in self.requests)
        if not GPU or scores > 2**21 or self.memory.numel() > 2**23:
            return self
        memory = self.memory.cpu()

        def moved(x):
            is_view = x.untyped_storage() is self.memory.untyped_storage()
            return _same_view(x, memory) if is_view else x.cpu()

        tensors = {name: moved(x) for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}
        return replace(self.with_(**tensors), memory=memory)

    def unguarded(self):
        """With a copy of each cache in an allocation of its own."""
        return self.with_(k_cache=self["k_cache"].clone(), v_cache=self["v_cache"].clone())

    @property
    def mask(self):
        return {"causal": bool(self["causal"]), "window_size": self["window_size"] or (-1, -1)}

    def first_seen(self, request):
        return request.first_seen(self.mask["window_size"], self["attention_chunk"])

    def places(self, index, slots):
        """Which of a request's slots exist, and the pages and rows of those."""
        pages, page_size = self["k_cache"].shape[:2]
        table = torch.arange(pages)[:, None] if self["page_table"] is None else self["page_table"].cpu()
        entry = index if self["cache_batch_idx"] is None else int(self["cache_batch_idx"][index])
        slots = torch.arange(slots.start, max(slots.stop, slots.start))
        page = torch.full_like(slots, -1)
        if 0 <= entry < len(table):
            inside = slots < table.shape[1] * page_size
            page[inside] = table[entry].long()[slots[inside] // page_size]
        exists = (page >= 0) & (page < pages)
        return exists, (page[exists], slots[exists] % page_size)


def _same_view(x, memory):
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def build(
    requests, *, page=16, capacity=None, storage="separate", indexed=False, pack=False, rotary=None,
    heads=8, heads_kv=2, dim=128, dim_v=None, dtype=torch.bfloat16, cache_dtype=None, latent=False, **options,
):  # fmt: skip
    """`page=None` is a contiguous cache. `indexed` adds a cache_batch_idx, and `rotary` is a rotary dim.

    With a `capacity`, no shape depends on the lengths. Without, there are only as many pages as they need.
    """
    dim_v, batch, roomy = dim_v or dim, len(requests), capacity is not None
    capacity = capacity or max(r.end for r in requests) + 19
    entries = batch + 2 * indexed
    width = -(-capacity // page) if page else 1
    pages = 1 + sum(width if roomy else -(-r.end // page) for r in requests) if page else entries
    memory, caches = _allocate(storage, cache_dtype or dtype, pages, page or capacity, heads_kv, dim, dim_v)

    def tensor(rows, *tail):
        return poison_padding(randn(*rows.shape, *tail, dtype=torch.float64), rows.spans).to(dtype)

    rows_q, rows_new = _rows([r.queries for r in requests], pack), _rows([r.new for r in requests], pack)
    arguments = {"q": tensor(rows_q, heads, dim), "k_cache": caches[0], "v_cache": caches[1]}
    lists = {"cache_seqlens": [r.cached for r in requests], "cu_seqlens_q": rows_q.cu_seqlens}
    if any(r.new for r in requests):
        arguments |= {"k": tensor(rows_new, heads_kv, dim), "v": tensor(rows_new, heads_kv, dim_v)}
        lists["cu_seqlens_k_new"] = rows_new.cu_seqlens
    if any(r.leftpad for r in requests):
        lists["cache_leftpad"] = [r.leftpad for r in requests]
    entry = torch.randperm(entries)[:batch].tolist() if indexed else range(batch)
    if indexed:
        lists["cache_batch_idx"] = entry
    arguments |= {name: int32(values) for name, values in lists.items() if values is not None}
    if latent:
        arguments["qv"] = tensor(rows_q, heads, dim_v)
    if rotary:
        arguments |= rotary_tables(capacity, rotary, torch.bfloat16 if dtype == E4M3 else dtype)
    call = Call(arguments | options, requests, rows_q.spans, rows_new.spans, memory)
    if page:
        call = call.with_(page_table=_page_table(call, entry, entries, width))
    _fill(call)
    return call


def scaled(requests, dtype=torch.bfloat16, cache_dtype=E4M3, **options):
    """A causal call, with a descale for each tensor that is in e4m3."""
    names = "q" * (dtype == E4M3) + "kv" * (cache_dtype == E4M3)
    options = {"causal": True} | descales(*names, batch=len(requests)) | options
    return build(requests, dtype=dtype, cache_dtype=cache_dtype, **options)


def rotary_tables(slots, dim, dtype):
    """Random angles, so that the row next to the right one is no nearer to it than any other."""
    angles = 10 * randn(slots, dim // 2, dtype=torch.float64)
    return {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}


def descales(*names, batch, heads_kv=2):
    return {f"{name}_descale": 0.5 + torch.rand(batch, heads_kv, device=DEVICE) for name in names}


def _rows(sizes, pack) -> Rows:
    return packed(sizes, after=3) if pack or len(set(sizes)) > 1 else full(len(sizes), sizes[0])


def _allocate(storage, dtype, *sizes):
    size = math.prod(sizes[:3]) * sum(sizes[3:])
    memory = torch.empty(size + 2 * GUARD, dtype=dtype, device=DEVICE)
    memory.view(torch.uint8).fill_(255)
    return memory, STORAGE[storage](lambda *shape: memory[GUARD:-GUARD].view(shape), *sizes)


def _page_table(call, entry, entries, width):
    """Pages in random order. Page 0, which a careless index falls back to, is never given out."""
    pages, page_size = call["k_cache"].shape[:2]
    free = 1 + torch.randperm(pages - 1)
    table = torch.tensor([-1, 2**30, 0, pages, -(2**31)])[torch.randint(5, (entries, width))]
    for request, row in zip(call.requests, entry, strict=True):
        start = min(call.first_seen(request), max(request.cached, 0))
        if start < request.end:
            first, stop = start // page_size, -(-request.end // page_size)
            table[row, first:stop], free = free[: stop - first], free[stop - first :]
    return table.to(DEVICE, torch.int32)


def _fill(call):
    host = call.with_(
        **{name: call[name].cpu() for name in ("page_table", "cache_batch_idx") if call[name] is not None}
    )
    seen = (range(call.first_seen(r), r.cached) for r in call.requests)
    places = [host.places(index, slots)[1] for index, slots in enumerate(seen)]
    pages, rows = (torch.cat(each).to(DEVICE, non_blocking=True) for each in zip(*places, strict=True))
    for cache in (call["k_cache"], call["v_cache"]):
        values = randn(len(pages), *cache.shape[2:], dtype=torch.float32)
        bits(cache)[pages, rows] = bits(values.to(cache.dtype))


def run(call, function=flash3.flash_attn_with_kvcache):
    with PoisonedMemory():
        return function(**call.arguments, return_lse=True)


def check(call, function=flash3.flash_attn_with_kvcache):
    """Runs a call, verifies what it did to the cache and what it returned, and returns (out, lse)."""
    before = call.memory.clone()
    results = run(call, function)
    verify_cache(call, before)
    verify(call, results)
    return results


def assert_same_bits(results, expected):
    for name, actual, wanted in zip(("out", "lse"), results, expected, strict=True):
        differs = bits(actual) != bits(wanted)
        assert not differs.any(), (
            f"{name} differs in {differs.sum()} places, from {differs.nonzero()[0].tolist()}"
        )


def verify_cache(call, before):
    """New rows are in their slots, and no other byte has changed."""
    call = call.nearby()
    untouched, before = call.memory.clone(), before.to(call.memory.device)
    for name in ("k", "v") if call["k"] is not None else ():
        cache = call[f"{name}_cache"]
        old, rest = _same_view(cache, before), _same_view(cache, untouched)
        for index in range(len(call.requests)):
            place, exact = _stored(call, name, index)
            _assert_stored(call, name, index, bits(cache)[place].view(cache.dtype), exact)
            bits(rest)[place] = bits(old)[place]
    stray = (bits(untouched) != bits(before)).nonzero().flatten() - GUARD
    assert not len(stray), (
        f"{len(stray)} stray writes, at elements {stray[:8].tolist()} of the caches' storage"
    )


def _stored(call, name, index):
    """Where a request's new keys or values go, and what they are before they are rounded."""
    (first, count), start = call.spans_new[index], max(call.requests[index].cached, 0)
    if call["rotary_cos"] is not None:
        count = max(min(count, len(call["rotary_cos"]) - start), 0)
    rows = call[name].flatten(0, -3)[first : first + count].double()
    if name == "k" and call["rotary_cos"] is not None:
        rows = _rotate(call, rows, torch.arange(start, start + count))
    if call["k_cache"].dtype != call[name].dtype:
        rows = rows / _descale(call, name, index)
    exists, place = call.places(index, range(start, start + count))
    return place, rows[exists].clamp(-448, 448) if call["k_cache"].dtype == E4M3 else rows[exists]


def _assert_stored(call, name, index, stored, exact):
    """A copy is exact. Anything else is the nearest value, give or take the arithmetic before it."""
    info, error = torch.finfo(stored.dtype), (stored.double() - exact).abs()
    rtol, atol = {torch.float64: (1e-12, 1e-12), E4M3: (2**-8, 1e-5)}.get(stored.dtype, (1e-5, 1e-5))
    allowed = exact.abs().clamp(min=info.tiny) * (info.eps / 2 + rtol) + atol
    if stored.dtype == call[name].dtype and (name == "v" or call["rotary_cos"] is None):
        allowed = 0
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"new {name} of request {index}, {call.requests[index]}: {where(wrong, error)}"


def verify(call, results):
    """Compares (out, lse) with attention over the cache as it is now. Reports every request that is wrong."""
    out, lse = results
    q = call["q"]
    assert out.shape == (*q.shape[:-1], call["v_cache"].shape[-1])
    assert out.dtype == (torch.bfloat16 if q.dtype == E4M3 else q.dtype)
    assert lse.shape == q[..., 0].mT.shape
    assert lse.dtype == (torch.float64 if q.dtype == torch.float64 else torch.float32)
    assert lse.is_contiguous()
    assert out is call["out"] or out.is_contiguous()
    call = call.nearby()
    out, lse = (x.to(call.memory.device) for x in (out.flatten(0, -3), lse.mT.flatten(0, -2)))
    unused, faults = torch.ones(len(out), dtype=torch.bool), []
    for index, (first, count) in enumerate(call.spans_q):
        rows = slice(first, first + count)
        unused[rows] = False
        if count:
            found = _faults(call, index, out[rows], lse[rows])
            faults += [f"request {index}, {call.requests[index]}: {fault}" for fault in found]
    if out[unused].any() or not lse[unused].isneginf().all():
        faults.append("rows of no request are not (0, -inf)")
    assert not faults, f"{len(faults)} faults:\n" + "\n".join(faults[:12])


def _faults(call, index, out, lse):
    """Each request has its own tolerance, as the output of a long one is far smaller than a short one's.

    It is twice the error of plain PyTorch in the output's dtype, plus a rounding of the output.
    """
    if index in call.faulty:
        for name, x in (("out", out), ("lse", lse)):
            if not x.isnan().all():
                yield f"{name} should be NaN: {where(~x.isnan(), x.double())}"
        return
    operands = _operands(call, index)
    exact, exact_lse = _attention(call, index, *operands)
    plain, _ = _attention(call, index, *(x.to(out.dtype) for x in operands))
    floor = {torch.float64: 1e-12, torch.float32: 1e-5}.get(out.dtype, 1e-6)
    allowed = 2 * (plain - exact).abs().max() + torch.finfo(out.dtype).eps * exact.abs().max() + floor
    error = (out.double() - exact).abs()
    wrong = ~(error <= allowed) | (exact_lse.isneginf()[..., None] & (out != 0))
    if wrong.any():
        yield f"out may be off by {allowed:.3g}: {where(wrong, error)}"

    rounded_lse = exact_lse  # rotated queries may be rounded to 16 bits
    if call["rotary_cos"] is not None:
        rounded_lse = _attention(call, index, *_operands(call, index, out.dtype))[1]
    allowed = {torch.float64: 1e-11, torch.float32: 2e-5}.get(out.dtype, 1e-3)
    allowed += 2 * float((rounded_lse - exact_lse).nan_to_num(0).abs().max())
    wrong = ~torch.isclose(lse.double(), exact_lse, rtol=min(allowed, 1e-5), atol=allowed)
    if wrong.any():
        yield f"lse may be off by {allowed:.3g}: {where(wrong, (lse - exact_lse).abs())}"


def _operands(call, index, rotated=torch.float64):
    """A request's q, k and v in float64, dequantised, and without the keys that none of its queries sees."""
    request, (first, count) = call.requests[index], call.spans_q[index]
    exists, place = call.places(index, range(call.first_seen(request), request.end))
    assert exists.all(), f"the test should list request {index} as faulty"
    k, v = (
        bits(call[f"{name}_cache"])[place].view(call["k_cache"].dtype).double() * _descale(call, name, index)
        for name in "kv"
    )
    q = call["q"].flatten(0, -3)[first : first + count].double()
    if call["rotary_cos"] is not None:
        windowed = any(side is not None and side >= 0 for side in call.mask["window_size"])
        advances = call["causal"] or call["attention_chunk"] or windowed
        q = (
            _rotate(call, q, max(request.cached, 0) + torch.arange(count) * bool(advances))
            .to(rotated)
            .double()
        )
    if call["qv"] is not None:
        q = torch.cat((q, call["qv"].flatten(0, -3)[first : first + count].double()), -1)
        k = torch.cat((k, v), -1)
    return q * _descale(call, "q", index).repeat_interleave(q.shape[1] // k.shape[1], 0), k, v


def _descale(call, name, index):
    descale, device = call[f"{name}_descale"], call.memory.device
    descale = torch.ones((), device=device) if descale is None else descale.to(device)
    return descale.double().expand(len(call.requests), call["k_cache"].shape[2])[index, :, None]


def _rotate(call, x, positions):
    cos, sin = call["rotary_cos"].double(), call["rotary_sin"].double()
    turn = torch.complex(cos, sin)[positions.clamp(max=len(cos) - 1), None]
    half = cos.shape[1]
    real, imaginary = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    if call["rotary_interleaved"] is False:
        real, imaginary = slice(0, half), slice(half, 2 * half)
    turned, x = torch.complex(x[..., real], x[..., imaginary]) * turn, x.clone()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def _terms(call, index, rows):
    """A request's options as `reference.attention` takes them, over the keys that `_operands` gives."""
    request, batch = call.requests[index], len(call.requests)
    first, terms = call.first_seen(request), {name: call[name] for name in TERMS if call[name] is not None}
    if "alibi_slopes" in terms:
        terms["alibi_slopes"] = terms["alibi_slopes"].expand(batch, -1)[index]
    if "attn_mask" in terms:
        page_size = call["k_cache"].shape[1]
        capacity = page_size * (1 if call["page_table"] is None else call["page_table"].shape[1])
        mask = terms["attn_mask"]
        mask = mask.expand(batch, *call["q"].shape[2:0:-1], mask.shape[-1])[index, :, :rows]
        if mask.shape[-1] in (1, capacity):
            terms["attn_mask"] = mask.expand(-1, -1, capacity)[..., first : request.end]
        else:  # a tree; padding by a negative amount crops
            earlier = request.end - first - rows
            terms["attn_mask"] = F.pad(mask[..., :rows], (earlier, 0), value=mask.dtype == torch.bool)
    return terms | {"skipped": first - request.leftpad}


def _attention(call, index, q, k, v):
    """(out, lse) of one request, in the operands' dtype. A group's heads share k and v, which may be long."""
    scale = q.shape[-1] ** -0.5 if call["softmax_scale"] is None else call["softmax_scale"]
    if any(call[name] is not None for name in TERMS):
        terms = _terms(call, index, len(q))
        out, lse = reference.attention(q[None], k[None], v[None], scale, **call.mask, **terms)
        return out[0], lse[0]
    seen = reference.visible(len(q), len(k), q.device, **call.mask)[:, None, None]
    step = max(reference.MAX_SCORES // (q.shape[1] * max(len(k), 1)), 1)
    outs, lses = [], []
    for rows, sees in zip(q.unflatten(1, (k.shape[1], -1)).split(step), seen.split(step), strict=True):
        scores = torch.einsum("qhgd,khd->qhgk", rows * scale, k).masked_fill(~sees, -math.inf)
        weights = scores.softmax(-1).masked_fill(~sees, 0)
        outs.append(torch.einsum("qhgk,khd->qhgd", weights, v))
        lses.append(scores.logsumexp(-1))
    return torch.cat(outs).flatten(1, 2), torch.cat(lses).flatten(1, 2)
