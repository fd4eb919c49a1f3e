"""Calls on a cache under CUDA graphs, streams, torch.compile and autocast, and what they cost the host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import flash3
from flash3 import cache_dispatch, cache_ops
from flash3.arguments import Options
from flash3.cache_arguments import CacheOptions
from flash3.cache_problem import CacheOperands
from flash3.portable import cache_path
from flash3.portable.mask import RangeMask
from tests.cases import DEVICE, HOPPER, randn
from tests.serving import (
    E4M3,
    LONG,
    MIXED,
    Request,
    appending,
    assert_same_bits,
    bits,
    build,
    check,
    decodes,
    descales,
    run,
    verify,
    verify_cache,
)
from tests.test_portable import Watcher
from tests.test_torch_compile import compiled

DTYPES = pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [(torch.bfloat16, None), (E4M3, None), (torch.float32, None), (torch.float32, E4M3)],
    ids=str,
)
REPLAYS = {  # each batch has as many requests and queries as the first
    "decode": [decodes(16, 16), decodes(4000, 0), decodes(1, 4096), decodes(2000, 2100)],
    "append": [decodes(16, 16, new=1), decodes(4000, 0, new=1), decodes(255, 4095, new=1)],
    "mixed": [
        [Request(1, 9), Request(99, 99), Request(100, 100)],
        [Request(0, 0), Request(200, 4000), Request(0, 50)],
        [Request(198, 198), Request(1, 4096), Request(1, 1)],
    ],
}


def attend(call):
    return flash3.flash_attn_with_kvcache(**call.arguments, return_lse=True)


def capture(call, pool=None):
    attend(call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        results = attend(call)
    return graph, results


def overwrite(call, new):
    for name, x in call.arguments.items():
        if isinstance(x, torch.Tensor):
            x.copy_(new[name])
    call.requests, call.spans_q, call.spans_new = new.requests, new.spans_q, new.spans_new


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("replays", REPLAYS)
def test_a_graph_replays_with_other_lengths_and_tables(replays, page, dtype, cache_dtype):
    options = {"page": page, "capacity": 4096, "dtype": dtype, "cache_dtype": cache_dtype, "causal": True}
    options |= {"rotary": 64, "indexed": True} if replays == "append" else {}
    call, *others = (build(requests, **options) for requests in REPLAYS[replays])
    graph, results = capture(call)
    for new in others:
        overwrite(call, new)
        before = call.memory.clone()
        graph.replay()
        verify_cache(call, before)
        verify(call, results)


@pytest.mark.gpu
def test_a_graph_reports_a_fault_and_recovers():
    call = build(decodes(4095, 100, new=1), capacity=4096)
    graph, results = capture(call)
    for length, call.faulty in ((4096, {0}), (4095, set())):
        call["cache_seqlens"][0], call.requests[0] = length, Request(1, length, 1)
        before = call.memory.clone()
        graph.replay()
        verify_cache(call, before)
        verify(call, results)


@pytest.mark.gpu
def test_graphs_in_one_pool_replay_in_any_order():
    requests = [Request(4, length) for length in (LONG // 3, 7, 0, 3000, 64)]
    calls = [build(requests[:batch], causal=True) for batch in (5, 4, 3, 2, 1)]
    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(call, pool) for call in calls]
    for index in (2, 0, 4, 4, 1, 3, 0):
        graph, results = graphs[index]
        for x in results:
            x.fill_(torch.nan)
        graph.replay()
        assert_same_bits(results, check(calls[index]))


@pytest.mark.gpu
@DTYPES
def test_no_call_waits_for_the_device(dtype, cache_dtype):
    scales = descales(*"kv", batch=len(MIXED)) if E4M3 in (dtype, cache_dtype) else {}
    call = build(appending(MIXED), dtype=dtype, cache_dtype=cache_dtype, indexed=True, rotary=64, **scales)
    call = call.with_(max_seqlen_q=call["cu_seqlens_q"].diff().max(), page_table=call["page_table"].long())
    attend(call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = attend(call)
        attend(call.with_(cache_seqlens=0, k=None, v=None, rotary_cos=None, rotary_sin=None))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    verify(call, results)


@pytest.mark.gpu
def test_two_streams_share_no_workspace():
    calls = [build(decodes(LONG // 3, 900, new=1), rotary=64) for _ in range(2)]
    expected, runs = [check(call) for call in calls], []
    torch.cuda.synchronize()
    for call in calls:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(30_000_000)  # lets both queues fill, so that their kernels overlap
            runs.append([attend(call) for _ in range(10)])
    torch.cuda.synchronize()
    for repeats, wanted in zip(runs, expected, strict=True):
        for results in repeats:
            assert_same_bits(results, wanted)


def test_a_thread_that_has_made_no_cuda_call():
    call = build(decodes(5, 40, new=1), rotary=64)
    expected = check(call)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(attend, call).result(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_cache_on_a_device_that_is_not_current():
    call = build(decodes(5, LONG, new=1), rotary=64)
    moved = {name: x.to("cuda:1") for name, x in call.arguments.items() if isinstance(x, torch.Tensor)}
    assert_same_bits([x.to("cuda:0") for x in attend(call.with_(**moved))], check(call))
    assert torch.cuda.current_device() == 0


@pytest.mark.hopper
def test_memory_does_not_grow_with_the_cache():
    def peak(capacity):
        call = build(decodes(capacity - 1, 5, new=1), capacity=capacity, storage="side by side")
        attend(call)
        torch.cuda.reset_peak_memory_stats()
        attend(call)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    assert peak(2**16) <= peak(2**14)


def test_the_portable_path_copies_no_cache_and_reads_no_value(monkeypatch):
    """As on a GPU, where every block of keys is visited and masked."""
    monkeypatch.setattr(cache_path, "RangeMask", lambda ranges, _, *sizes: RangeMask(ranges, None, *sizes))
    requests = [Request(1, 20_000, 1), Request(3, 9, 3, 2)]
    call = build(
        requests,
        capacity=40_000,
        dtype=torch.float32,
        dim=16,
        storage="side by side",
        indexed=True,
        rotary=16,
    )
    with Watcher(call.memory) as watcher:
        results = attend(call)
    verify(call, results)
    assert not {"_local_scalar_dense.default", "nonzero.default"} & watcher.operators
    assert watcher.largest < call["k_cache"].numel() // 4


def test_new_lengths_and_tables_reuse_the_plan(monkeypatch):
    monkeypatch.setattr(cache_dispatch, "_plans", {})
    for length in (0, 5, 40):
        call = build(decodes(length, length), capacity=64)
        check(call.with_(cache_seqlens=length, max_seqlen_q=length))
    assert len(cache_dispatch._plans) == 1


def test_a_path_gets_tensors_that_are_ready_as_they_are():
    call = build(decodes(5, 40), cache_dtype=E4M3)
    table, descale = call["page_table"][:, :3], randn(1, dtype=torch.float32).expand(2, 2)
    operands = CacheOperands(call["q"], call["k_cache"], call["v_cache"], 5, table, k_descale=descale)
    plan = cache_dispatch.plan(operands, CacheOptions(Options(None, False, (-1, -1), False, None), 0))
    assert plan.ready(operands) is operands


@pytest.mark.parametrize("page", [None, 16])
def test_explain(page):
    call = build(MIXED, page=page, indexed=True, causal=True, num_splits=3)
    q, k, v = (call.arguments.pop(name) for name in ("q", "k_cache", "v_cache"))
    with Watcher() as watcher:
        reason, *tiling = flash3.explain(q, k, v, **call.arguments).splitlines()
    assert reason.startswith("Hopper path" if HOPPER else "Portable path")
    assert tiling
    assert not watcher.operators


def test_autocast_leaves_the_cache_alone():
    call = build(decodes(5, 40, new=1), rotary=64)
    expected = check(call)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same_bits(run(call.with_(**{name: call[name].float() for name in "qkv"})), expected)
        with pytest.raises(TypeError, match="k_cache and v_cache must both have q's dtype"):
            run(call.with_(k_cache=call["k_cache"].float(), v_cache=call["v_cache"].float()))


@pytest.mark.large
@pytest.mark.parametrize("new", [0, 1])
@pytest.mark.parametrize("as_int", [False, True])
def test_one_compiled_graph_serves_every_length(new, as_int):
    function = compiled(flash3.flash_attn_with_kvcache)
    for lengths, stance in (([150] * 3, "default"), ([300] * 5, "fail_on_recompile")):
        call = build(decodes(*lengths, new=new), rotary=64 * new, window_size=(50, 0), num_splits=3)
        call = call.with_(cache_seqlens=lengths[0]) if as_int else call
        traced = call.unguarded()
        with torch.compiler.set_stance(stance):
            results = function(**traced.arguments, return_lse=True)
        assert_same_bits(results, check(call))
        assert_same_bits((traced["k_cache"], traced["v_cache"]), (call["k_cache"], call["v_cache"]))


@pytest.mark.large
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
def test_inductor_appends_in_place_to_views_of_one_buffer(cache_dtype, monkeypatch):
    call = build(appending(MIXED), storage="stacked", cache_dtype=cache_dtype, causal=True)
    others = {name: x for name, x in call.arguments.items() if not name.endswith("_cache")}
    layers = torch.stack([bits(call[name]) for name in ("k_cache", "v_cache")] * 3).view(cache_dtype)
    layers, addresses, original = layers.unflatten(0, (3, 2)).clone(), [], cache_dispatch.attend

    def layer(layers, others):
        return flash3.flash_attn_with_kvcache(
            k_cache=layers[1, 0], v_cache=layers[1, 1], **others, return_lse=True
        )

    def spy(operands, *rest):
        addresses.extend(x.data_ptr() for x in operands[1:3])
        return original(operands, *rest)

    expected = check(call)
    monkeypatch.setattr(cache_dispatch, "attend", spy)
    assert_same_bits(compiled(layer, "inductor")(layers, others), expected)
    assert addresses == [x.data_ptr() for x in layers[1]]
    assert_same_bits(layers[1], (call["k_cache"], call["v_cache"]))


@pytest.mark.large
def test_a_compiled_paged_varlen_call_under_autocast():
    call = build(MIXED, causal=True)
    out = torch.zeros_like(call["q"])
    lengths = {"cu_seqlens_q": call["cu_seqlens_q"], "seqused_k": call["cache_seqlens"]}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        compiled(flash3.flash_attn_varlen_func)(
            call["q"].float(),
            call["k_cache"],
            call["v_cache"],
            **lengths,
            page_table=call["page_table"],
            causal=True,
            out=out,
        )
    assert torch.equal(out, check(call)[0])


@pytest.mark.large
@pytest.mark.parametrize("appends", [False, True])
def test_opcheck(appends):
    caches, new = (randn(2, 40, 2, 64), randn(2, 40, 2, 64)), {name: randn(2, 3, 2, 64) for name in "kv"}
    operands = CacheOperands(randn(2, 8, 3, 64).transpose(1, 2), *caches, 9, **new if appends else {})
    flat = cache_ops.flatten(operands, CacheOptions(Options(None, True, (-1, -1), False, None), 0))
    report = torch.library.opcheck(cache_ops.append_op if appends else cache_ops.read_op, flat)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("dim", "dtype", "expected"), [(128, torch.bfloat16, 128), (80, torch.bfloat16, 64), (64, E4M3, 64)]
)
def test_the_size_of_a_fetch_suits_the_head(dim, dtype, expected):
    fetch_bytes = pytest.importorskip("flash3.hopper.serving").fetch_bytes
    assert fetch_bytes(torch.empty(1, dim, dtype=dtype)) == expected
