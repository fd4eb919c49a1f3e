"""compute-sanitizer's memcheck on every kind of kernel. Run as a module, this file is what it watches."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from flash3 import dispatch
from flash3.hopper import tiling
from flash3.problem import E4M3
from tests import serving
from tests.cases import compute, dense, int32
from tests.test_tiling import MASKS, awkward


def launch_everything(dim):
    case = awkward(dim=dim)
    lying = replace(
        case, lengths=case.lengths | {"cu_seqlens_k": int32([9, -4, 2**30, 700, 5, 5, 1400, 900])}
    )
    for each in (case.with_dlse(), lying, dense(2, 197, 333, heads=3, dim=dim)):
        for mask in MASKS:
            compute(each, True, **mask)
            with (
                patch.object(tiling, "FUSED_FROM", 0),
                patch.object(dispatch, "_plans", {}),
            ):
                compute(each, True, **mask)
        compute(each, True, precision="int8", causal=True)
        compute(each.map(lambda x: x.to(E4M3)), False)
    torch.cuda.synchronize()


def launch_on_caches(**sizes):
    requests = [*serving.appending(serving.MIXED), serving.Request(1, 3000, 1, 37)]
    for page in (None, 1, 16, 48):
        call = serving.build(requests, page=page, capacity=3001, indexed=True, rotary=64, **sizes).unguarded()
        lies = {name: x.clone() for name, x in call.arguments.items() if x.dtype == torch.int32}
        for lie in lies.values():
            lie.view(-1)[:6] = int32([9, -4, 2**30, 13, 2**31 - 1, -(2**31)])
        for mask in ({"causal": True}, {"window_size": (90, 3)}):
            for changes in ({}, *({name: lie} for name, lie in lies.items())):
                serving.run(call.with_(**mask, **changes))
    torch.cuda.synchronize()


LAUNCHES = {str(dim): partial(launch_everything, dim) for dim in (64, 72, 128, 256)} | {
    "cache": launch_on_caches,
    "cache-72": partial(launch_on_caches, dim=72),
    "cache-e4m3": partial(launch_on_caches, dtype=E4M3),
    "cache-mla": partial(launch_on_caches, heads=16, heads_kv=1, dim=64, dim_v=512, latent=True),
}


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.backward
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("launches", LAUNCHES)
def test_no_kernel_leaves_its_tensors(launches):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--kernel-name=kns=flash3",
        "--report-api-errors=no",
    ]
    result = subprocess.run(
        [*sanitizer, sys.executable, "-m", __name__, launches],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


if __name__ == "__main__":
    LAUNCHES[sys.argv[1]]()
