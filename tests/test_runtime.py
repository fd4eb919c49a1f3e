"""Processes, threads, streams, devices and CUDA graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from tests.cases import (
    GPU,
    assert_same_bits,
    check,
    compute,
    dense,
    full,
    int32,
    packed,
    padded,
    ragged,
    verify,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def python(source, cwd):
    done = subprocess.run([sys.executable, "-c", source], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def capture(case, grad, pool=None, **options):
    compute(case, grad, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        results = compute(case, grad, **options)
    return graph, results


def overwrite(case, new):
    for name in ("q", "k", "v", "dout"):
        getattr(case, name).copy_(getattr(new, name))
    for name, x in case.lengths.items():
        x.copy_(new.lengths[name])


@pytest.mark.large
def test_importing_loads_no_compiler_and_starts_no_context(pytestconfig):
    source = """
import sys, flash3, torch
print({"cutlass", "torch._dynamo", "triton"} & sys.modules.keys(), torch.cuda.is_initialized())
"""
    assert python(source, pytestconfig.rootpath) == "set() False"


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.backward
def test_the_first_backward_pass_of_a_process(pytestconfig):
    """Autograd's thread has made no CUDA call yet, so it has no current context."""
    source = """
import flash3, torch
q, dout = torch.randn(2, 1, 128, 2, 64, dtype=torch.bfloat16, device="cuda")
v = torch.randn_like(q, requires_grad=True)
flash3.flash_attn_func(q, q, v, window_size=(0, 0)).backward(dout)
print(torch.allclose(v.grad, dout, rtol=0.01))
"""
    assert python(source, pytestconfig.rootpath) == "True"


@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_threads_run_at_once(grad, own_streams):
    cases = [dense(2, 150 + 37 * (i // 2), heads=4) for i in range(4)]

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()) if own_streams else nullcontext():
            return [compute(case, grad, causal=True, deterministic=True) for _ in range(20 if GPU else 2)]

    synchronize = torch.cuda.synchronize if GPU else torch.cpu.synchronize
    synchronize()
    with ThreadPoolExecutor(len(cases)) as pool:
        runs = list(pool.map(work, cases))
    synchronize()
    for case, (first, *others) in zip(cases, runs, strict=True):
        verify(case, first, causal=True)
        assert all(torch.stack([x[name] for x in others]).eq(first[name]).all() for name in first)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream(grad):
    case, new, side = dense(1, 256), dense(1, 256), torch.cuda.Stream()
    compute(case, grad)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(30_000_000)  # a kernel on any other stream would overtake the copies
        overwrite(case, new)
        results = compute(case, grad)
    torch.cuda.synchronize()
    verify(new, results)


@pytest.mark.gpu
def test_two_streams_share_no_state(grad):
    cases, streams = [dense(6, 600, heads=8) for _ in range(2)], [torch.cuda.Stream() for _ in range(2)]
    expected = [check(case, grad, causal=True, deterministic=True) for case in cases]
    torch.cuda.synchronize()
    runs = []
    for case, stream in zip(cases, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(30_000_000)  # lets both queues fill, so that their kernels overlap
            runs.append([compute(case, grad, causal=True, deterministic=True) for _ in range(5)])
    torch.cuda.synchronize()
    for repeats, wanted in zip(runs, expected, strict=True):
        for results in repeats:
            assert_same_bits(results, wanted)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_a_device_that_is_not_current(grad):
    check(dense(1, 128), grad)
    check(dense(1, 128).map(lambda x: x.to("cuda:1")), grad)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("fails", [False, True])
def test_a_launch_borrows_its_device_and_that_devices_stream(monkeypatch, fails):
    """Every Hopper launch takes this way, which a machine with one GPU can check only on a simulation."""
    pytest.importorskip("cutlass")
    from flash3.hopper import operands

    history, launches = [0], []

    def exchange(index):
        history.append(index)
        return history[-2]

    def launch(counters, stream):
        launches.append((history[-1], stream))
        if fails:
            raise RuntimeError("no launch")

    runtime = Mock(_cuda_exchangeDevice=exchange, _cuda_maybeExchangeDevice=exchange)
    runtime._cuda_getCurrentRawStream = lambda index: f"stream of {index}"
    monkeypatch.setattr(operands, "torch", Mock(_C=runtime))
    monkeypatch.setattr(operands, "counters", Mock())
    with pytest.raises(RuntimeError, match="no launch") if fails else nullcontext():
        operands.launching(torch.device("cuda", 1), launch)
    assert (launches, history) == ([(1, "stream of 1")], [0, 1, 0])


@pytest.mark.gpu
@DTYPES
def test_no_call_waits_for_the_device(grad, dtype):
    case, hint = ragged(packed([70, 130], [60, 130]), dtype=dtype), int32(130)
    compute(case, grad, causal=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = compute(case, grad, causal=True, max_seqlen_q=hint, max_seqlen_k=hint)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    verify(case, results, causal=True)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "layouts",
    [
        [(full(1, 256),)] * 3,
        [(full(2, 1), padded(used, 4096)) for used in ([16, 16], [4000, 0], [1, 4096])],
        [(packed(sizes, after=900 - sum(sizes)),) for sizes in ([9, 9, 9], [0, 900, 0], [300, 1, 450])],
    ],
    ids=["dense", "cache", "packed"],
)
def test_a_graph_replays_on_new_values_and_lengths(grad, layouts, deterministic, dtype):
    case, *others = (ragged(*rows, heads=8, dim=128, dtype=dtype) for rows in layouts)
    graph, results = capture(case, grad, causal=True, deterministic=deterministic)
    for new in others:
        overwrite(case, new)
        graph.replay()
        verify(new, results, causal=True)


@pytest.mark.gpu
def test_graphs_in_one_pool_replay_in_any_order(grad):
    cases = [
        ragged(full(batch, 4), padded([300, 7, 0, 129, 64][:batch], 300), heads=8)
        for batch in (5, 4, 3, 2, 1)
    ]
    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(case, grad, pool, causal=True, deterministic=True) for case in cases]
    for index in (2, 0, 4, 4, 1, 3, 0):
        graph, results = graphs[index]
        for x in results.values():
            x.fill_(torch.nan)
        graph.replay()
        assert_same_bits(results, compute(cases[index], grad, causal=True, deterministic=True))
