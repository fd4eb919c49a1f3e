"""Trains a tiny GPT to recite a text, then generates from it with a paged KV cache and a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn
from typer import Argument, Option

from flash3 import flash_attn_func, flash_attn_with_kvcache

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # causal, on q, k and v that are not rotated yet

ON_GPU = torch.cuda.is_available()
LAYERS, HEADS, KV_HEADS, HEAD_DIM = 2, 2, 1, 64
WIDTH = HEADS * HEAD_DIM
VOCABULARY = 256
TEXT = (
    b"A cache keeps the keys and values of every token so far. Pages let it grow without moving. "
    b"A table says where each page lies. Prompts fill the first slots, and every step adds one more. "
)
PROMPTS = ["A cache keeps", "Pages", "A table says where each page lies. Pro"]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], -2)
        x = x + self.mix(attention(q, k, v).flatten(-2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.logits = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, attentions: Sequence[Attention]) -> Tensor:
        """The logits of the token after each. Tokens are (batch, seqlen), or packed as (total,)."""
        x = self.embed(tokens)
        for block, attention in zip(self.blocks, attentions, strict=True):
            x = block(x, attention)
        logits: Tensor = self.logits(x)
        return logits


def rotary_tables(slots: int, like: Tensor) -> tuple[Tensor, Tensor]:
    angles = torch.arange(slots)[:, None] * torch.logspace(0, -4, HEAD_DIM // 2)
    return angles.cos().to(like), angles.sin().to(like)


def uncached(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention over whole sequences, for training."""
    cos, sin = (table[:, None] for table in rotary_tables(q.shape[1], q))

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)

    out: Tensor = flash_attn_func(rotate(q), rotate(k), v, causal=True)
    return out


def train(steps: int, device: str, batch: int = 8, context: int = 64) -> GPT:
    model = GPT().to(device)
    excerpts = torch.tensor(list(TEXT + TEXT[:context]), device=device).unfold(0, context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in track(range(steps), "Training", console=Console(stderr=True), transient=True):
        tokens = excerpts[torch.randint(len(excerpts), (batch,))]
        logits = model(tokens[:, :-1], [uncached] * LAYERS)
        F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


class PagedCache:
    """One pool of pages a layer. Each request gets as many as it will need, from anywhere in the pool."""

    def __init__(self, slots: Sequence[int], page_size: int, like: Tensor) -> None:
        counts = [-(-each // page_size) for each in slots]
        owned = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        self.table = nn.utils.rnn.pad_sequence(list(owned), batch_first=True, padding_value=-1).to(
            like.device
        )
        self.lengths = torch.zeros(len(slots), dtype=torch.int32, device=like.device)
        self.pools = like.new_empty(LAYERS, 2, sum(counts), page_size, KV_HEADS, HEAD_DIM)
        self.cos, self.sin = rotary_tables(max(slots), like)

    def attentions(self, cu_seqlens: Tensor | None = None) -> list[Attention]:
        """Each layer's attention, which also rotates, and appends the new keys and values."""
        return [partial(self._attend, pool, cu_seqlens) for pool in self.pools]

    def _attend(self, pool: Tensor, cu_seqlens: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = flash_attn_with_kvcache(
            q,
            pool[0],
            pool[1],
            k,
            v,
            cache_seqlens=self.lengths,
            page_table=self.table,
            cu_seqlens_q=cu_seqlens,
            cu_seqlens_k_new=cu_seqlens,
            rotary_cos=self.cos,
            rotary_sin=self.sin,
            rotary_interleaved=False,
            causal=True,
        )
        return out


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Records a step without running it. Replays read the lengths that the device holds by then."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.inference_mode()
def generate(model: GPT, prompts: Sequence[bytes], count: int, page_size: int = 16) -> list[bytes]:
    """The `count` likeliest next bytes of each prompt, chosen one at a time."""
    weight = model.embed.weight
    cache = PagedCache([len(prompt) + count for prompt in prompts], page_size, weight)

    # All the prompts go through in one call, packed end to end.
    cu_seqlens = cache.lengths.new_tensor([0, *accumulate(map(len, prompts))])
    logits = model(torch.tensor(list(b"".join(prompts)), device=weight.device), cache.attentions(cu_seqlens))
    cache.lengths += cu_seqlens.diff()
    latest = logits[cu_seqlens[1:] - 1].argmax(-1, keepdim=True)

    def decode() -> None:
        latest.copy_(model(latest, cache.attentions()).argmax(-1))
        cache.lengths += 1

    step: Callable[[], None] = decode
    chosen = [latest.clone()]
    while len(chosen) < count:
        if len(chosen) == 2 and weight.is_cuda:  # one eager step has compiled the kernels
            step = captured(decode)
        step()
        chosen.append(latest.clone())
    return [bytes(row) for row in torch.cat(chosen, 1).tolist()]


def main(
    prompts: Annotated[list[str] | None, Argument(help="Default: three excerpts of the text.")] = None,
    tokens: Annotated[int, Option(min=1, help="Bytes to generate for each prompt.")] = 48,
    page_size: Annotated[int, Option(min=1)] = 16,
    steps: Annotated[int, Option(min=1, help="Of training.")] = 200,
    seed: int = 0,
) -> None:
    """Train a tiny GPT on four sentences, and let it continue the prompts greedily."""
    prompts = prompts or PROMPTS
    if not all(prompts):
        raise typer.BadParameter("a prompt needs a character or more")
    torch.manual_seed(seed)
    model = train(steps, "cuda" if ON_GPU else "cpu").bfloat16()
    for prompt, text in zip(
        prompts, generate(model, [x.encode() for x in prompts], tokens, page_size), strict=True
    ):
        print(f"{prompt}|{text.decode(errors='replace')}")


if __name__ == "__main__":
    typer.run(main)
