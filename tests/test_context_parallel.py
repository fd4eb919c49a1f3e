"""PyTorch's context_parallel on flash3: the example's code, with two ranks against one."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from examples import context_parallel
from tests.pytorch import needs_the_override
from tests.test_examples import ROOT

pytestmark = [pytest.mark.large, pytest.mark.backward]

TIMEOUT = 180  # seconds, with room to compile
TOLERANCE = 0.01  # each side rounds its results to bfloat16, and the ring its partial ones too


def outputs(*commands):
    """Runs Python commands side by side, and stops them all if one takes too long."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        running = []
        for command in commands:
            process = subprocess.Popen(
                [sys.executable, *command], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
            )
            running.append(stack.enter_context(process))
            stack.callback(process.terminate)
        printed = [process.communicate(timeout=TIMEOUT)[0] for process in running]
    assert not any(process.returncode for process in running)
    return printed


@needs_the_override
def test_two_ranks_on_one_device_match_one(tmp_path):
    for printed in outputs(*(["-m", "tests.ring_rank", rank, tmp_path / "store"] for rank in "01")):
        found = json.loads(printed.splitlines()[-1])
        assert found["passes"] == {"forward": 3, "backward": 3}  # the whole sequence, then two ring steps
        assert len(found["differences"]) == 4
        assert all(0 < x < TOLERANCE for x in found["differences"].values()), found


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_the_example_on_two_gpus():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    (printed,) = outputs([*torchrun, "-m", "examples.context_parallel", "--seqlen=2048"])
    percentages = [float(x) for x in re.findall(r"(\S+)% in", printed)]
    assert len(percentages) == 8
    assert all(x < 100 * TOLERANCE for x in percentages)


def test_the_example_says_how_to_launch_it(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.raises(SystemExit, match="torchrun --nproc-per-node"):
        context_parallel.main()
