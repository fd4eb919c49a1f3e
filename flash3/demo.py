"""`flash3 demo`: one causal attention call on the best path present, measured."""

import math
import os
from collections.abc import Callable
from itertools import accumulate
from time import perf_counter
from typing import Annotated

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor
from typer import Option

import flash3

CHECKED_ROWS = 64


def demo(
    seqlen: Annotated[int | None, Option(min=1, help="Default: 8192 on a GPU, 2048 on a CPU.")] = None,
    dim: Annotated[int, Option(min=1, max=256, help="Head dim.")] = 128,
) -> None:
    """Run causal attention on the best path present, and show its error, speed and memory."""
    gpu = torch.cuda.is_available()
    device, batch, heads = ("cuda", 2, 16) if gpu else ("cpu", 1, 4)
    seqlen = seqlen or (8192 if gpu else 2048)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, batch, seqlen, heads, dim, dtype=torch.bfloat16, device=device)

    def call() -> Tensor:
        out: Tensor = flash3.flash_attn_func(q, k, v, causal=True)
        return out

    with Console(stderr=True).status("Running; a Hopper GPU compiles its kernel the first time"):
        error, plain_error = _errors(call(), q, k, v)
        seconds, peak = _seconds(call, device, repeats=20 if gpu else 3), _peak_bytes(call, device)
    flops, scores = 2 * batch * heads * seqlen * (seqlen + 1) * dim, batch * heads * seqlen**2 * q.itemsize
    show(
        {
            "Device": torch.cuda.get_device_name() if gpu else "CPU",
            "Problem": f"causal, bfloat16, batch {batch}, {seqlen} tokens, {heads} heads of {dim}",
            "Path": flash3.explain(q, k, v, causal=True),
            "Error": f"{error:.1e} against float64 (standard attention in bfloat16: {plain_error:.1e})",
            "Speed": f"{seconds * 1e3:.3f} ms, {flops / seconds / 1e12:.3g} TFLOP/s",
            "Memory": f"{peak / 2**20:.1f} MiB with the output (a score matrix: {scores / 2**20:.1f} MiB)",
        }
    )


def show(facts: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for row in facts.items():
        table.add_row(*row)
    Console(markup=False).print(table)


def _errors(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[float, float]:
    """The largest error of `out` and of standard attention, on rows spread along one head."""
    out, q, k, v = (x[0, :, 0] for x in (out, q, k, v))
    rows = torch.linspace(0, len(q) - 1, CHECKED_ROWS, dtype=torch.float64, device=q.device).long()
    future = torch.arange(len(k), device=q.device) > rows[:, None]

    def standard(dtype: torch.dtype) -> Tensor:
        scores = q[rows].to(dtype) @ k.to(dtype).T / math.sqrt(q.shape[-1])
        return scores.masked_fill(future, -math.inf).softmax(-1) @ v.to(dtype)

    exact = standard(torch.float64)
    return float((out[rows] - exact).abs().max()), float((standard(q.dtype) - exact).abs().max())


def _seconds(call: Callable[[], Tensor], device: str, repeats: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (perf_counter() - start) / repeats


def _peak_bytes(call: Callable[[], Tensor], device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler complains that there is no GPU
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    return max(accumulate(int(event.self_cpu_memory_usage) for event in profile.function_events))
