"""Causal attention over one sequence that is split among GPUs, by PyTorch's context_parallel on flash3.

torchrun --nproc-per-node 2 -m examples.context_parallel
"""

import os
from typing import Annotated

import torch
import torch.distributed as dist
import torch.nn.functional as F
import typer
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from typer import Option

import flash3

HEAD_DIM = 128
RESULTS = ("out", "dq", "dk", "dv")


def attend(q: Tensor, k: Tensor, v: Tensor, dout: Tensor) -> list[Tensor]:
    """Stands for a model's forward and backward passes, which need not know about the other GPUs."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, is_causal=True)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def differences(mesh: DeviceMesh, seqlen: int, heads: int) -> dict[str, float]:
    """How far this rank's share of each result is from what one GPU computes, relative to its norm."""
    torch.manual_seed(0)  # every rank starts from the whole sequence
    shape = (1, heads, seqlen, HEAD_DIM)
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=mesh.device_type) for _ in range(4)]
    with flash3.activate():
        expected = attend(*inputs)
        buffers = inputs + expected  # each is cut down, in place, to this rank's tokens
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * len(buffers)):
            pairs = zip(RESULTS, attend(*inputs), expected, strict=True)
            return {name: float((x - y).float().norm() / y.float().norm()) for name, x, y in pairs}


def main(
    seqlen: Annotated[int, Option(min=1, help="A multiple of twice the number of GPUs.")] = 65536,
    heads: Annotated[int, Option(min=1)] = 16,
) -> None:
    """Run attention forward and backward across the GPUs, and compare it with one GPU's results."""
    if "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        raise SystemExit("This needs GPUs: torchrun --nproc-per-node 2 -m examples.context_parallel")
    ranks = int(os.environ["WORLD_SIZE"])
    if seqlen % (2 * ranks):
        raise typer.BadParameter(f"must be a multiple of {2 * ranks}, got {seqlen}", param_hint="--seqlen")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    found = differences(init_device_mesh("cuda", (ranks,)), seqlen, heads)
    print(f"Rank {dist.get_rank()} differs by", ", ".join(f"{x:.2%} in {name}" for name, x in found.items()))
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(main)
