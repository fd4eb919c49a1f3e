"""The later layers of a decoding step must launch just what a full call would. No kernel runs here."""

from unittest.mock import Mock

import pytest
import torch

pytest.importorskip("cutlass", reason="the compiler runs only on Linux")
pytest.importorskip("transformers")

from flash3 import cache_dispatch, dispatch
from flash3.hopper import cache, compiler, serving
from flash3.integrations.transformers_attention import attend
from flash3.integrations.transformers_masks import Pattern
from flash3.kernels.serving.layout import Addresses
from tests.cases import CARD

BATCH, KEYS, DIM = 2, 24, 64
OUT, WORKSPACE = map(Addresses._fields.index, ("out", "workspace"))


@pytest.fixture
def launches(monkeypatch):
    """With the CPU passing for a Hopper GPU."""
    monkeypatch.setattr(dispatch, "is_hopper", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: CARD)
    monkeypatch.setattr(cache, "launcher", lambda kernel: kernel)
    monkeypatch.setattr(compiler, "constant", lambda values: values)
    monkeypatch.setattr(cache_dispatch, "_plans", {})
    monkeypatch.setattr(cache_dispatch, "attend", Mock(side_effect=cache_dispatch.attend))
    monkeypatch.setattr(serving, "launching", Mock())
    with torch.no_grad():
        yield serving.launching


def zeros(heads, rows, offset=0):
    flat = torch.zeros(offset + BATCH * heads * rows * DIM, dtype=torch.bfloat16, device="cpu")
    return flat[offset:].view(BATCH, heads, rows, DIM)


def layer():
    return zeros(4, 1), zeros(2, KEYS), zeros(2, KEYS)


def new_mask(**fields):
    mask = torch.zeros(BATCH, 1, 1, KEYS, device="cpu")
    mask.flash3_pattern = Pattern(causal=True, **fields)
    return mask


def launch(launches, tensors, mask, **options):
    """The launch's arguments, less the addresses of what it allocates, and the output's layout."""
    out, _ = attend(None, *tensors, mask, **options)
    device, kernel, geometry, at, *rest = launches.call_args.args
    assert at[OUT] == out.data_ptr()
    assert bool(at[WORKSPACE]) != options.get("deterministic", False)  # which never splits
    given = [address for index, address in enumerate(at) if index not in (OUT, WORKSPACE)]
    return device, kernel, geometry, given, rest, out.shape, out.stride(), out.dtype


@pytest.mark.parametrize("options", [{}, {"scaling": 0.3, "softcap": 5.0}, {"deterministic": True}])
@pytest.mark.parametrize("kind", ["plain", "window", "static", "padded"])
def test_a_repeat_is_the_full_call(launches, kind, options):
    fields = {
        "plain": {},
        "window": {"left": 7},
        "static": {"used": torch.full((BATCH,), 9, dtype=torch.int32, device="cpu")},
        "padded": {"attn_mask": torch.ones(BATCH, 1, 1, KEYS, dtype=torch.bool, device="cpu")},
    }[kind]
    mask, first, second = new_mask(**fields), layer(), layer()
    launch(launches, first, mask, **options)
    repeated = launch(launches, second, mask, **options)
    assert cache_dispatch.attend.call_count == 1
    assert repeated == launch(launches, second, new_mask(**fields), **options)


@pytest.mark.parametrize("change", ["scaling", "softcap", "sinks", "heads", "strides", "address", "dtype"])
def test_a_layer_that_differs_makes_a_full_call(launches, change):
    mask, (q, k, v) = new_mask(), layer()
    tensors, options = {
        "scaling": ((q, k, v), {"scaling": 0.5}),
        "softcap": ((q, k, v), {"softcap": 5.0}),
        "sinks": ((q, k, v), {"s_aux": torch.zeros(4, device="cpu")}),
        "heads": ((zeros(8, 1), k, v), {}),
        "strides": ((q, k, zeros(2, 2 * KEYS)[:, :, :KEYS]), {}),
        "address": ((zeros(4, 1, offset=1), k, v), {}),
        "dtype": ((q.float(), k, v), {}),
    }[change]
    launch(launches, (q, k, v), mask)
    launch(launches, tensors, mask, **options)
    assert cache_dispatch.attend.call_count == 2


def test_a_call_that_copies_its_queries_is_not_repeated(launches):
    mask = new_mask()
    for _ in range(2):
        launch(launches, layer(), mask, scaling=-0.5)
    assert cache_dispatch.attend.call_count == 2
