import os
import zlib
from unittest.mock import Mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from flash3.hopper import waves
from tests.cases import GPU, HOPPER, forget_plans, fusing

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=1000, phases=list(Phase))
settings.load_profile("quick")

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each worker starts a pool of its own
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--soak", type=int, default=54, help="how many random calls tests/test_soak.py makes")
    parser.addoption("--soak-seed", type=int, action="append", default=[], help="makes only this one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and not HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _seed_and_share_the_gpu():
    torch.manual_seed(0)
    yield
    if torch.cuda.memory_reserved() > 2**29:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _half_take_whole_tiles(request):
    """Small inputs get narrow tiles, and would never try several warpgroups on one."""
    with pytest.MonkeyPatch.context() as patch:
        if HOPPER and zlib.crc32(request.node.nodeid.encode()) % 2 and "keeps_widths" not in request.keywords:
            patch.setattr(waves, "GAIN", 0)
            forget_plans(patch)
        yield


@pytest.fixture(
    params=[pytest.param(False, id="forward"), pytest.param(True, id="backward", marks=pytest.mark.backward)]
)
def grad(request):
    """Runs a test twice: on the forward pass alone, then with gradients."""
    return request.param


@pytest.fixture
def _launches_attention(monkeypatch):
    """On Hopper, fails a test that launches none of flash3's attention kernels."""
    launches = Mock()
    if HOPPER:
        from flash3.hopper import forward, operands, serving

        launches.side_effect = operands.launching
        for module in (forward, serving):
            monkeypatch.setattr(module, "launching", launches)
    yield
    assert launches.called == HOPPER


@pytest.fixture
def fused():
    with fusing():
        yield
