"""The examples, run as a user runs them, at a size that suits a CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TINY = ("--steps", "20", "--batch", "2", "--context", "48", "--layers", "1", "--heads", "2")


def example(name, *arguments):
    command = [sys.executable, "-m", f"examples.{name}", *arguments]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=ROOT, env=on_cpu, capture_output=True, text=True, check=False)


def train_gpt(*arguments):
    return example("train_gpt", *TINY, *arguments)


def test_gpt_learns_with_flash3_as_it_does_with_sdpa(tmp_path):
    done = train_gpt("--plot", tmp_path / "curves.png")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"last loss ([\d.]+)", done.stdout)]
    gaps = [float(gap) for gap in re.findall(r"(\S+) at most", done.stdout)]
    assert len(losses) == len(gaps) == 5
    assert max(losses) < 5  # guessing costs ln 256 = 5.55
    assert all(gap < 1e-4 for gap in gaps[:3])
    assert all(0 < gap < 1e-2 for gap in gaps[3:])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_gpt_refuses_a_text_shorter_than_its_context(tmp_path):
    (tmp_path / "short.txt").write_text("too short")
    done = train_gpt(tmp_path / "short.txt")
    assert done.returncode == 2
    assert "9 bytes" in done.stderr


def test_the_top_blocks_come_close_to_dense_attention():
    done = example("block_sparse", "--seqlen", "2000", "--block-size", "64")
    assert done.returncode == 0, done.stderr
    errors = [float(error) for error in re.findall(r"([\d.]+)%", done.stdout)]
    assert len(errors) == 5
    assert errors == sorted(errors)
    assert errors[0] == 0
    assert errors[1] < 2
