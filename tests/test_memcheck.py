"""compute-sanitizer's memcheck on every kind of kernel. Run as a module, this file is what it watches."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from flash3 import dispatch
from flash3.hopper import tiling
from flash3.problem import E4M3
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


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.backward
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("dim", [64, 72, 128, 256])
def test_no_kernel_leaves_its_tensors(dim):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--kernel-name=kns=flash3",
        "--report-api-errors=no",
    ]
    result = subprocess.run(
        [*sanitizer, sys.executable, "-m", __name__, str(dim)],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


if __name__ == "__main__":
    launch_everything(int(sys.argv[1]))
