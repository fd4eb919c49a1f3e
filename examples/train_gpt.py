"""Trains a small byte-level GPT with flash3, in 16 and 8 bits, and with two SDPA backends, from one seed."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from typer import Argument, Option

from flash3 import flash_attn_func

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # causal, on (B, S, H, D)

ON_GPU = torch.cuda.is_available()
HEAD_DIM = 64
VOCABULARY = 256
LEARNING_RATE = 1e-3
PRECISIONS = ("fp8", "int8")
UNTIMED_STEPS = 2  # these compile kernels and grow the allocator's pool


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def attentions() -> dict[str, Attention]:
    name, backend = ("cuDNN", SDPBackend.CUDNN_ATTENTION) if ON_GPU else ("math", SDPBackend.MATH)
    return {
        "flash3": partial(flash_attn_func, causal=True),
        f"SDPA {name}": partial(sdpa, backend),
        "SDPA flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
        **{f"flash3 {each}": partial(flash_attn_func, causal=True, precision=each) for each in PRECISIONS},
    }


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding."""
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), dim=-1)


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        x = x + self.mix(self.attention(rotate(q, angles), rotate(k, angles), v).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, attention) for _ in range(layers))
        self.logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each token from those before it."""
        x = self.embed(tokens[:, :-1])
        frequencies = torch.logspace(0, -4, HEAD_DIM // 2, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None, None] * frequencies
        for block in self.blocks:
            x = block(x, angles)
        return F.cross_entropy(self.logits(x).flatten(0, 1), tokens[:, 1:].flatten())


@dataclass(frozen=True)
class Run:
    losses: Tensor
    tokens_per_second: float
    peak_bytes: int | None  # known only on a GPU

    def __str__(self) -> str:
        memory = f", peak {self.peak_bytes / 2**20:,.0f} MiB" if self.peak_bytes else ""
        return f"last loss {self.losses[-1]:.3f}, {self.tokens_per_second:,.0f} tokens/s{memory}"


def draw_batches(text: bytes, steps: int, batch: int, context: int) -> Tensor:
    """Random excerpts as (steps, batch, context + 1) bytes."""
    excerpts = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, 1)
    return excerpts[torch.randint(len(excerpts), (steps, batch))]


def schedule(step: int, steps: int) -> float:
    """A linear warm-up over the first tenth, under a cosine decay."""
    return min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * step / steps)) / 2


def train(name: str, model: GPT, batches: Tensor) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(schedule, steps=len(batches)))
    losses = torch.zeros(len(batches), device=batches.device)
    if ON_GPU:
        gc.collect()  # the last run's model must not count
        torch.cuda.reset_peak_memory_stats()
    for step in track(range(len(batches)), name, console=Console(stderr=True), transient=True):
        if step == UNTIMED_STEPS:
            losses.cpu()  # waits for the device
            began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
            loss = model(batches[step].long())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses[step] = loss.detach()
    losses = losses.cpu()
    speed = batches[UNTIMED_STEPS:, :, 1:].numel() / (time.perf_counter() - began)
    return Run(losses, speed, torch.cuda.max_memory_allocated() if ON_GPU else None)


def gaps(runs: dict[str, Run]) -> dict[str, Tensor]:
    """The absolute difference in loss at every step, between the exact runs and from 8 bits to flash3."""
    ours, first, second, *rounded = runs
    pairs = [(ours, first), (ours, second), (first, second), *((name, ours) for name in rounded)]
    return {f"{a} vs {b}": (runs[a].losses - runs[b].losses).abs() for a, b in pairs}


def draw(runs: dict[str, Run], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    curves, distances = figure.subplots(1, 2)
    # The curves coincide, so each is thinner than the one under it.
    colours = ("#d62728", "#6baed6", "black", "#e6ab02", "#1b9e77")
    for (name, run), colour, width in zip(runs.items(), colours, (6, 4, 2.4, 1.2, 0.5), strict=True):
        curves.plot(run.losses, color=colour, linewidth=width, label=f"{name}: {run}")
    colours = ("#d62728", "#f4a582", "dimgray", *colours[3:])
    for (pair, gap), colour in zip(gaps(runs).items(), colours, strict=True):
        distances.plot(gap, color=colour, linewidth=1, label=f"{pair}: mean {gap.mean():.1e}")
    curves.set(xlabel="step", ylabel="training loss, nats a byte")
    distances.set(xlabel="step", ylabel="absolute difference in loss")
    distances.margins(y=0.5)
    distances.set_ylim(bottom=0)
    for axes in (curves, distances):
        axes.legend(frameon=False, fontsize=9, loc="upper right")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(
    file: Annotated[
        Path | None, Argument(exists=True, dir_okay=False, help="Default: Python's documentation topics.")
    ] = None,
    steps: Annotated[int, Option(min=UNTIMED_STEPS + 1)] = 200,
    batch: Annotated[int, Option(min=1)] = 8 if ON_GPU else 4,
    context: Annotated[int, Option(min=1, help="Bytes in a sequence.")] = 4096 if ON_GPU else 128,
    layers: Annotated[int, Option(min=1)] = 4,
    heads: Annotated[int, Option(min=1, help=f"The model is {HEAD_DIM} times as wide.")] = 8 if ON_GPU else 2,
    seed: int = 0,
    plot: Annotated[Path, Option(dir_okay=False, help="Where the picture goes.")] = Path("training.png"),
) -> None:
    """Train one GPT five times, changing only its attention, and plot the loss curves."""
    text = file.read_bytes() if file else "\n".join(topics.values()).encode()
    if len(text) <= context:
        raise typer.BadParameter(f"the text has {len(text)} bytes; --context {context} needs {context + 1}")
    device = "cuda" if ON_GPU else "cpu"
    machine = torch.cuda.get_device_name() if ON_GPU else "CPU"
    title = f"{layers} layers, {heads} heads of {HEAD_DIM}, {batch} x {context} bytes a step, {machine}"
    print(title)
    runs = {}
    for name, attention in attentions().items():
        torch.manual_seed(seed)
        batches = draw_batches(text, steps, batch, context).to(device)
        runs[name] = train(name, GPT(layers, heads, attention).to(device), batches)
        print(f"{name}: {runs[name]}")
    for pair, gap in gaps(runs).items():
        print(f"{pair}: losses differ by {gap.mean():.1e} on average, {gap.max():.1e} at most")
    draw(runs, title, plot)
    print(f"Saved {plot}")


if __name__ == "__main__":
    typer.run(main)
