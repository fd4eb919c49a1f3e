"""For tests of `flash3.activate`: counts flash3's passes, and lets a CPU stand in for a Hopper GPU."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from flash3.hopper.path import HopperPath
from flash3.integrations import pytorch, pytorch_ops
from flash3.portable.path import PortablePath
from tests.cases import GPU, HOPPER

aten = torch.ops.aten
BOTH_PASSES = {"forward": 1, "backward": 1}
needs_the_override = pytest.mark.skipif(
    not HOPPER and (GPU or not torch.version.cuda), reason="needs Hopper, or a CUDA build of torch and no GPU"
)


@contextmanager
def counted_passes():
    """Counts the passes that the Hopper kernels run, or without a GPU the portable path."""
    path, counts = HopperPath if GPU else PortablePath, Counter()

    def counting(name):
        method = getattr(path, name)

        def run(*arguments, **keywords):
            counts[name] += 1
            return method(*arguments, **keywords)

        return patch.object(path, name, run)

    with counting("forward"), counting("backward"):
        yield counts


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """What PyTorch's function does on a GPU once it has chosen flash."""
    assert attn_mask is None
    return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]


def _original_forward(query, *arguments, **keywords):
    """PyTorch's kernel, on a CPU: it computes nothing, and is known by its zeros."""
    lse = torch.zeros(query.shape[:-1]).mT
    state = torch.zeros(2, dtype=torch.uint64)
    return torch.zeros_like(query), lse, state, state[0].clone(), query.new_empty(0)


def _original_backward(grad_out, query, key, value, *arguments, **keywords):
    return tuple(torch.zeros_like(x) for x in (query, key, value))


@contextmanager
def hopper_or_stand_in():
    """Without a GPU, sends CPU tensors through PyTorch's own CUDA wrappers of SDPA to the override."""
    with ExitStack() as stack:
        if not GPU:
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for name in (
                "_scaled_dot_product_flash_attention",
                "_scaled_dot_product_flash_attention_backward",
            ):
                library.impl(
                    name,
                    torch.library.get_kernel(f"aten::{name}", "CUDA").call_boxed,
                    "CPU",
                    with_keyset=True,
                )
            for name in pytorch_ops.KERNELS:
                if hasattr(aten, name):
                    original = _original_backward if "backward" in name else _original_forward
                    library.impl(name, original, "CompositeExplicitAutograd")
            stack.enter_context(
                patch.multiple(pytorch_ops, DISPATCH_KEY="CPU", is_hopper=lambda device: True)
            )
            stack.enter_context(patch.object(pytorch, "has_hopper", lambda: True))
            stack.enter_context(patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention))
        yield
