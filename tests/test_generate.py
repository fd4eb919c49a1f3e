"""examples/generate.py. Its model knows its text by heart, so that rounding decides no token."""

from copy import deepcopy

import pytest
import torch
import typer
from typer.testing import CliRunner

from examples import generate
from tests.cases import DEVICE

pytestmark = [pytest.mark.large, pytest.mark.backward]

COUNT = 24


def test_generation_matches_the_portable_path_token_for_token():
    model = generate.train(200, DEVICE.type)
    prompts = [prompt.encode() for prompt in generate.PROMPTS]
    portable = generate.generate(deepcopy(model).cpu(), prompts, COUNT)
    for prompt, text in zip(prompts, portable, strict=True):
        assert prompt + text in generate.TEXT * 2
        tokens = torch.tensor([list(prompt + text[:-1])], device=DEVICE)
        best = model(tokens, [generate.uncached] * generate.LAYERS)[0, -COUNT:].topk(2)
        assert bytes(best.indices[:, 0].tolist()) == text
        assert (best.values[:, 0] - best.values[:, 1]).min() > 1
    for page_size in (1, 16, 256):
        assert generate.generate(model.bfloat16(), prompts, COUNT, page_size) == portable


def test_the_command():
    app = typer.Typer()
    app.command()(generate.main)
    done = CliRunner().invoke(app, ["Pages", "A", "--steps", "2", "--tokens", "4"])
    assert done.exit_code == 0, done.output
    assert "Pages|" in done.stdout
    assert CliRunner().invoke(app, [""]).exit_code == 2
