"""`flash3 ablate`, with the portable path and a made-up clock in place of the GPU."""

from dataclasses import replace

import pytest
import torch

from flash3.profiling import ablation, command, contest, peers, tuning
from flash3.profiling.ablation import FP8, LADDER, PAPER, PAPER_SHAPE, TABLE, Ablation
from flash3.profiling.selection import parse_shape
from flash3.profiling.workloads import Case
from tests.test_cli import invoke


@pytest.mark.parametrize("dim", ["16", "64", "72", "128", "192/128", "256"])
def test_every_entry_is_possible_and_a_rung_is_one_switch(dim):
    case = parse_shape(f"1,4096,8,{dim}")
    entries = {entry.name: entry for entry in ablation.entries(case)}
    for entry in entries.values():
        if entry.tiling:
            entry.tiling.check(tuning.default_of(case, entry.precision)[0])
    for name, switch in LADDER.items():
        below, above = vars(entries[entries[name].base].tiling), vars(entries[name].tiling)
        assert dict(above.items() - below.items()) == {switch: True}


def test_the_default_shape_is_the_papers():
    assert replace(parse_shape("4,8448,16,128"), dtype=torch.float16).shape == PAPER_SHAPE


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """The kernel without ping-pong gives a wrong answer."""
    inputs = Case.inputs

    def call_of(case, inputs, tiling, precision):
        wrong = tiling.specialised and not tiling.pingpong
        return lambda: peers.ours(case, inputs)(*inputs[:3]) * (1 + wrong)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Case, "inputs", lambda case, _="": inputs(case, "cpu"))
    monkeypatch.setattr(contest, "with_peak_memory", lambda call: (call(), 0))
    monkeypatch.setattr(command, "has_hopper", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a made-up card")
    monkeypatch.setattr(tuning, "call_of", call_of)
    monkeypatch.setattr(tuning, "compile_all", lambda *_: {})
    monkeypatch.setattr(
        ablation, "time_interleaved", lambda calls, samples: {x: 1.0 + (x != FP8) for x in calls}
    )


@pytest.mark.usefixtures("pretend")
def test_a_wrong_kernel_gets_no_time_and_the_rest_is_saved(tmp_path):
    result = invoke("ablate", "1,64,2,128", "--json", "saved.json", "--markdown", "saved.md")
    assert result.exit_code == 1
    assert "FA3: warp specialisation: wrong: off by" in result.stdout
    saved = Ablation.load(tmp_path / "saved.json")
    assert {row.name for row in saved.rows} - saved.tflops.keys() == {"FA3: warp specialisation"}
    assert saved.tflops[FP8] == 2 * saved.tflops[TABLE]
    assert all(f"| {speed} |" in (tmp_path / "saved.md").read_text() for _, speed in PAPER.values())
    assert invoke("ablate", "--load", "saved.json", "--plot", "again.svg").stdout == result.stdout
    assert (tmp_path / "ablation.png").exists()
    assert (tmp_path / "again.svg").exists()


@pytest.mark.parametrize("arguments", ["1,2,3", "1,64,2,512", "--plot x.txt", "--load pyproject.toml"])
def test_bad_arguments_are_refused(arguments):
    assert invoke("ablate", *arguments.split()).exit_code == 2


def test_another_device_is_refused(monkeypatch):
    monkeypatch.setattr(command, "has_hopper", lambda: False)
    assert "needs a Hopper GPU" in invoke("ablate").stderr
