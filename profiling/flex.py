"""A case as FlexAttention takes it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import flash3
from flash3.profiling.workloads import Case, Inputs

MAX_EAGER_ROWS = 8192  # up to here a mask fits in memory whole, which is quicker than compiling its builder


def compiled_flex(case: Case, inputs: Inputs, mode: str) -> Callable[..., Tensor]:
    """Compiled for this one shape. A ragged batch is one sequence under a document mask."""
    torch.compiler.reset()  # past a few recompilations, torch.compile would fall back to eager
    config.donated_buffer = False  # the backward pass is timed on a retained graph
    options: dict[str, Any] = {"enable_gqa": case.heads != case.heads_kv}
    if case.terms.alibi:
        options["score_mod"] = _alibi(inputs.options["alibi_slopes"], case.causal)
    if case.terms.sparse:
        options["block_mask"] = _from_layout(inputs.options["block_mask"], case.longest)
    elif case.masked or case.ragged:
        options["block_mask"] = _from_positions(case, inputs.q.device)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = ((tensor[None] if case.ragged else tensor).transpose(1, 2) for tensor in qkv)
        out: Any = flex_attention(q, k, v, **options)
        return torch.transpose(out, 1, 2).squeeze(0) if case.ragged else torch.transpose(out, 1, 2)

    # With the transposes inside, the compiled backward pass takes dout as it lies, and does not copy it.
    return torch.compile(attend, dynamic=False, fullgraph=True, mode=mode)


def _alibi(slopes: Tensor, causal: bool) -> Callable[..., Tensor]:
    def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score - slopes[head] * (query - key if causal else (query - key).abs())

    return add_bias


def _from_layout(mask: flash3.BlockMask, length: int) -> BlockMask:
    """Declares every kept block full, so that the kernel tests no element."""
    counts = mask.layout.sum(-1, dtype=torch.int32)
    indices = mask.layout.int().argsort(dim=-1, descending=True, stable=True).int()
    partial = torch.zeros_like(counts), torch.zeros_like(indices)
    built: BlockMask = BlockMask.from_kv_blocks(
        *partial, counts, indices, mask.block_size, seq_lengths=(length, length)
    )
    return built


def _from_positions(case: Case, device: torch.device) -> BlockMask:
    (left, right), windowed = case.reach, case.windowed
    owner = torch.repeat_interleave(torch.tensor(case.lengths, device=device))

    def within_reach(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query - left) & (key <= query + right) if windowed else key <= query + right

    def within_sequence(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return within_reach(batch, head, query, key) & (owner[query] == owner[key])

    keep, rows = (within_sequence, len(owner)) if case.ragged else (within_reach, case.longest)
    create = create_block_mask if rows <= MAX_EAGER_ROWS else torch.compile(create_block_mask)
    return create(keep, None, None, rows, rows, device)
