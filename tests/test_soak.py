"""Seeded random calls of every kind against the portable path. `--soak 5000` makes many more."""

import gc
from unittest.mock import patch

import pytest
import torch

from flash3.hopper import chain, plan, tiling
from tests import cases, eight_bit, serving, terms
from tests.cases import forget_plans, randn
from tests.soak import draws, rounds
from tests.soak.calls import Attention
from tests.soak.memory import GuardedMemory

pytestmark = pytest.mark.backward

ROUND = len(draws.VARIANTS)


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        count, alone = map(metafunc.config.getoption, ("soak", "soak_seed"))
        shards = [range(first, min(first + ROUND, count)) for first in range(0, count, ROUND)]
        shards = [range(seed, seed + 1) for seed in alone] or shards
        metafunc.parametrize("seeds", shards, ids=lambda seeds: f"{seeds[0]}-{seeds[-1]}")


@pytest.fixture(autouse=True)
def _build_on_the_host_and_fuse_early(monkeypatch):
    for module in (cases, eight_bit, serving, terms):
        monkeypatch.setattr(module, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(tiling, "mean_keys_seen", lambda problem: 30 * plan.mean_keys_seen(problem))
    monkeypatch.setattr(chain, "LARGE", 2**15)
    forget_plans(monkeypatch)


@pytest.fixture
def soak(capfd):
    """From calls by seed to their faults."""

    def faults(calls):
        with capfd.disabled(), rounds.watchdog():
            rounds.streams()
            before = torch.cuda.memory_allocated()
            runs = rounds.run_twice(calls)
        if torch.cuda.memory_allocated() > before:
            gc.collect()
        grown = torch.cuda.memory_allocated() - before
        return [*rounds.faults(calls, runs), *[f"the GPU holds {grown} bytes more"] * (grown > 0)]

    return faults


def test_random_calls_match_the_portable_path(soak, seeds):
    faults = soak({seed: draws.draw(seed) for seed in seeds})
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_one_wrong_row_is_reported_with_its_seed(soak, name):
    def spoiled(call, run=Attention.run):
        results = run(call)
        results[name][1, 150, 0] *= 0.7
        return results

    with patch.object(Attention, "run", spoiled):
        (fault,) = soak({7: Attention(cases.dense(2, 300), True, {"deterministic": False})})
    assert fault.startswith("--soak-seed 7")
    assert f"{name}, in tolerances: 1 are wrong" in fault
    assert "sequences 1 of 2, rows 150 of 300, heads 0 of 2" in fault


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
@pytest.mark.parametrize(("step", "intact"), [(-1, False), (0, True), (14, True), (15, False)])
def test_a_write_next_to_an_allocation_is_seen(allocate, step, intact):
    like = randn(3, 5).to(rounds.DEVICE)
    with GuardedMemory(0) as memory:
        x = allocate(like)
    x.as_strided((), (), x.storage_offset() + step).fill_(0)
    assert bool(memory.intact()) == intact
