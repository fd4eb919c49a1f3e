"""Makes PyTorch choose its flash backend, where it would choose cuDNN."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash3.dispatch import is_hopper


@contextmanager
def flash_first() -> Iterator[None]:
    with _first_for_sdpa(), _first_for_varlen(), _own_compile_cache():
        yield


@contextmanager
def _first_for_sdpa() -> Iterator[None]:
    """cuDNN stays enabled, for the calls that no flash backend is offered, such as those with a mask."""
    _settle_priorities()
    before, flash = torch._C._get_sdp_priority_order(), SDPBackend.FLASH_ATTENTION.value
    torch._C._set_sdp_priority_order([flash, *(backend for backend in before if backend != flash)])
    try:
        yield
    finally:
        torch._C._set_sdp_priority_order(before)


def _settle_priorities() -> None:
    """A process's first choice of a CUDA backend overwrites the priorities, so this makes one.

    It shows the CUDA selector a CPU tensor: a CUDA one would create a context on whichever GPU is current.
    """
    x = torch.empty(1, 1, 1, 8, device="cpu")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    with sdpa_kernel(SDPBackend.MATH):
        torch.ops.aten._fused_sdp_choice.default.redispatch(cuda, x, x, x)


@contextmanager
def _first_for_varlen() -> Iterator[None]:
    """Newer releases' `varlen_attn` prefers cuDNN, and has no setting that lasts or reaches other threads."""
    varlen: Any = import_module("torch.nn.attention.varlen")
    before = varlen._should_use_cudnn

    def should_use_cudnn(index: int) -> bool:
        taken = torch.backends.cuda.flash_sdp_enabled() and is_hopper(torch.device("cuda", index))
        return not taken and bool(before(index))

    varlen._should_use_cudnn = torch.compiler.assume_constant_result(should_use_cudnn)
    try:
        yield
    finally:
        varlen._should_use_cudnn = before


@contextmanager
def _own_compile_cache() -> Iterator[None]:
    """A compiled graph has its backend built in, but the priorities are no part of its key on disk."""
    config: Any = import_module("torch.compiler.config")
    before = config.cache_key_tag
    config.cache_key_tag = f"{before}+flash3"
    try:
        yield
    finally:
        config.cache_key_tag = before
