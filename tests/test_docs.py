"""Runs the Python blocks of the README and the docs. A page's blocks run in order, and share their names."""

import re
from pathlib import Path

import pytest
import torch

import flash3
from flash3.problem import E4M3
from tests.cases import DEVICE, randn

ROOT = Path(__file__).parents[1]
TESTED_ELSEWHERE = ("pytorch.md", "transformers.md")
NEED_HOPPER = ("benchmarks.md", "kernels.md")
FRAGMENTS = ("8bit.md", "kernels.md", "training.md")  # these take the prelude's names for granted


def blocks(page):
    """Each is padded to its place in the page, so that a traceback shows the right line."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def prelude():
    q, k, v = randn(3, 2, 256, 4, 128)
    heads, like = 2, {"device": DEVICE, "dtype": torch.bfloat16}
    return {
        "torch": torch,
        "flash3": flash3,
        **{"q": q, "k": k, "v": v, "q_e4m3": q.to(E4M3), "k_e4m3": k.to(E4M3), "v_e4m3": v.to(E4M3)},
        **dict.fromkeys(("sq", "sk", "sv"), torch.ones(2, 4, device=DEVICE)),
        "heads": heads,
        "x": randn(2, 256, heads * 64),
        "qkv_projection": torch.nn.Linear(heads * 64, 3 * heads * 64, **like),
        "out_projection": torch.nn.Linear(heads * 64, heads * 64, **like),
    }


PAGES = [
    pytest.param(page, id=page.name, marks=[pytest.mark.hopper] * (page.name in NEED_HOPPER))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name not in TESTED_ELSEWHERE and blocks(page)
]


@pytest.mark.large
@pytest.mark.backward
@pytest.mark.parametrize("page", PAGES)
def test_a_page_runs(page):
    names = prelude() if page.name in FRAGMENTS else {}
    for block in blocks(page):
        exec(compile(block, page, "exec"), names)
    if isinstance(out := names.get("out"), torch.Tensor):
        assert out.isfinite().all()


def test_the_tours_edit_still_applies():
    removed = re.findall(r"^-( {4}.*)$", (ROOT / "docs/tour.md").read_text(), re.MULTILINE)
    assert removed
    assert set(removed) <= set((ROOT / "kernels/softmax.py").read_text().splitlines())
