"""One of two ranks that share a device: `python -m tests.ring_rank RANK FILE`. Prints JSON."""

import json
import sys
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh

from examples.context_parallel import differences
from tests.cases import DEVICE
from tests.pytorch import counted_passes, hopper_or_stand_in


def through_the_host(collective):
    def run(x, *arguments, **keywords):
        result = collective(x.cpu(), *arguments, **keywords)
        return (result.wait() if hasattr(result, "wait") else result).to(x.device)

    return run


def main(rank, file):
    # context_parallel gathers K and V, and passes their gradients on by all_to_all. NCCL refuses two ranks
    # on one GPU, and gloo does not have all of these for CUDA tensors.
    for name in ("all_gather_tensor", "all_gather_single", "permute_tensor"):
        if hasattr(collectives, name):
            setattr(collectives, name, through_the_host(getattr(collectives, name)))
    store = dist.FileStore(file, 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    with hopper_or_stand_in(), counted_passes() as passes:
        found = differences(mesh, seqlen=520, heads=2)
    dist.monitored_barrier()
    dist.destroy_process_group()
    print(json.dumps({"differences": found, "passes": passes}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
