"""Picks the top-k key blocks for each query block, and compares the result with dense attention."""

import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from rich.table import Table
from torch import Tensor
from typer import Option

from flash3 import BlockMask, flash_attn_func

ON_GPU = torch.cuda.is_available()
HEAD_DIM = 128
PASSAGE = 300  # tokens on one topic; blocks do not line up with it
TOPICS = 32


def top_k_blocks(q: Tensor, k: Tensor, count: int, size: int) -> BlockMask:
    """Scores each pair of blocks by its mean query and mean key, head by head, and keeps a row's best."""
    scores = torch.einsum("bqhd,bkhd->bhqk", means(q, size), means(k, size))
    layout = torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(count).indices, True)
    return BlockMask(layout, size)


def means(x: Tensor, size: int) -> Tensor:
    """(B, S, H, D) to (B, blocks, H, D). A short last block is padded with zeros."""
    if x.shape[1] % size:
        x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % size))
    return x.unflatten(1, (-1, size)).mean(2)


def passages(seqlen: int, heads: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Made-up inputs whose tokens attend mostly to passages on their own topic. Noise is not sparse."""
    topics = torch.randn(TOPICS, heads, HEAD_DIM, device=device)
    topic = torch.randint(TOPICS, (seqlen // PASSAGE + 1,), device=device).repeat_interleave(PASSAGE)[:seqlen]
    q, k, v = torch.randn(3, 1, seqlen, heads, HEAD_DIM, device=device)
    q, k = (x + topics[topic] for x in (q, k))
    return q.bfloat16(), k.bfloat16(), v.bfloat16()


def milliseconds(call: Callable[[], object]) -> float:
    repeats, wait = (20, torch.cuda.synchronize) if ON_GPU else (1, lambda: None)
    call()  # may compile
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return 1e3 * (time.perf_counter() - start) / repeats


def main(
    seqlen: Annotated[int, Option(min=1)] = 16384 if ON_GPU else 4096,
    heads: Annotated[int, Option(min=1)] = 16 if ON_GPU else 1,
    block_size: Annotated[int, Option(help="64 or 128.")] = 128,
    seed: int = 0,
) -> None:
    """Time block-sparse attention at several densities, and measure its error against dense attention."""
    if block_size not in (64, 128):
        raise typer.BadParameter(f"must be 64 or 128, got {block_size}", param_hint="--block-size")
    torch.manual_seed(seed)
    q, k, v = passages(seqlen, heads, "cuda" if ON_GPU else "cpu")
    dense = partial(flash_attn_func, q, k, v)
    exact, dense_ms = dense().float(), milliseconds(dense)

    machine = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{seqlen} tokens, {heads} heads of {HEAD_DIM}, {machine}. Dense attention: {dense_ms:.2f} ms")
    table = Table("Blocks kept", "Choosing, ms", "Attention, ms", "Speed-up with both", "Error", box=None)
    blocks = -(-seqlen // block_size)
    for count in sorted({max(blocks // share, 1) for share in (1, 2, 4, 8, 16)}, reverse=True):
        choose = partial(top_k_blocks, q, k, count, block_size)
        sparse = partial(dense, block_mask=choose())
        times = milliseconds(choose), milliseconds(sparse)
        error = (sparse() - exact).norm() / exact.norm()
        speed_up = dense_ms / sum(times)
        table.add_row(f"{count} of {blocks}", *(f"{x:.2f}" for x in (*times, speed_up)), f"{error:.2%}")
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
