"""What `flash3.activate` changes in PyTorch, and that all of it can be undone."""

import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.compiler.config
from torch.nn import attention
from torch.nn.attention import SDPBackend, varlen

import flash3
from flash3.integrations import pytorch, pytorch_ops, pytorch_selection, pytorch_varlen
from tests.test_examples import ROOT

needs_a_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")


@pytest.fixture
def hopper(monkeypatch):
    """Registers the CUDA kernels whether or not there is a GPU to run them."""
    monkeypatch.setattr(pytorch, "has_hopper", lambda: True)
    pytorch_selection._settle_priorities()


def settings():
    return {
        "kernels": [torch._C._dispatch_dump(f"aten::{name}") for name in pytorch_ops.KERNELS],
        "short cut": torch._C._dispatch_dump(pytorch_varlen.OPERATOR),
        "priorities": torch._C._get_sdp_priority_order(),
        "varlen": varlen._should_use_cudnn,
        "cache": torch.compiler.config.cache_key_tag,
    }


def run(code):
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=180)


@pytest.mark.large
def test_importing_changes_nothing():
    run("""
import sys, torch, torch.nn.attention as attention
def state():
    names = attention.list_flash_attention_impls(), attention.current_flash_attention_impl()
    kernels = torch._C._dispatch_dump("aten::_flash_attention_forward")
    return names, kernels, torch._C._get_sdp_priority_order()
before = state()
import flash3
assert state() == before
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
""")


@pytest.mark.large
@pytest.mark.hopper
def test_the_first_call_of_a_process_goes_to_flash():
    run("""
import torch, flash3
from tests.pytorch import counted_passes
flash3.activate()
made_a_context = torch._C._cuda_hasPrimaryContext(0)
q = torch.randn(2, 2, 256, 64, dtype=torch.bfloat16, device="cuda")
with counted_passes() as passes:
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
assert passes == {"forward": 1}
assert not made_a_context
""")


@needs_a_cuda_build
def test_everything_is_undone(hopper):
    original = torch._C._get_sdp_priority_order()
    torch._C._set_sdp_priority_order(sorted(original, key=lambda x: x != SDPBackend.CUDNN_ATTENTION.value))
    before = settings()
    for _ in range(2):
        with warnings.catch_warnings(action="error", category=UserWarning), flash3.activate():
            assert attention.current_flash_attention_impl() == "flash3"
            assert all(now != before[name] for name, now in settings().items())
            assert settings()["priorities"][0] == SDPBackend.FLASH_ATTENTION.value
            assert torch.backends.cuda.cudnn_sdp_enabled()
        assert attention.current_flash_attention_impl() is None
        assert settings() == before
    torch._C._set_sdp_priority_order(original)


@needs_a_cuda_build
def test_pytorchs_own_switches_work(hopper):
    before = settings()
    with flash3.activate():
        attention.restore_flash_attention_impl()
        assert settings() == before
        attention.activate_flash_attention_impl("flash3")
        assert settings() != before
    assert settings() == before


@needs_a_cuda_build
def test_varlen_attn_keeps_cudnn_on_other_gpus_and_on_request(hopper, monkeypatch):
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda index: True)
    monkeypatch.setattr(pytorch_selection, "is_hopper", lambda device: device.index == 0)
    with flash3.activate():
        assert [varlen._should_use_cudnn(index) for index in (0, 1)] == [False, True]
        with attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            assert varlen._should_use_cudnn(0)


def test_nothing_changes_without_a_hopper_gpu(monkeypatch):
    monkeypatch.setattr(pytorch, "has_hopper", lambda: False)
    before = settings()
    with flash3.activate():
        assert settings() == before


def test_only_the_outermost_activation_deactivates_and_only_once():
    with flash3.activate() as outer:
        with flash3.activate():
            pass
        assert attention.current_flash_attention_impl() == "flash3"
    with flash3.activate():
        outer.deactivate()
        assert attention.current_flash_attention_impl() == "flash3"
    assert attention.current_flash_attention_impl() is None


def test_the_previous_implementation_comes_back_even_after_an_error(monkeypatch):
    handle = SimpleNamespace(remove=lambda: None)
    monkeypatch.setitem(attention._registry._FLASH_ATTENTION_IMPLS, "other", lambda: handle)
    attention.activate_flash_attention_impl("other")
    with pytest.raises(KeyError), flash3.activate():
        raise KeyError
    assert attention.current_flash_attention_impl() == "other"
    attention.restore_flash_attention_impl()
