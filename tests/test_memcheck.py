"""compute-sanitizer's memcheck and synccheck. Run as a module, this file is what they watch."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

import flash3
from flash3.hopper import waves
from flash3.problem import E4M3
from tests import serving, terms
from tests.cases import compute, dense, fusing, int32, planning_with
from tests.test_combine import parts
from tests.test_precompile import loaded  # noqa: F401
from tests.test_tiling import MASKS, awkward

pytestmark = pytest.mark.backward


def whole_tiles():
    return planning_with(waves, "GAIN", 0)


def launch_everything(dim):
    case = awkward(dim=dim)
    lying = replace(
        case, lengths=case.lengths | {"cu_seqlens_k": int32([9, -4, 2**30, 700, 5, 5, 1400, 900])}
    )
    for each in (case.with_dlse(), lying, dense(2, 197, 333, heads=3, dim=dim)):
        for mask in MASKS:
            compute(each, True, **mask)
            with fusing():
                compute(each, True, **mask)
        compute(each, True, precision="int8", causal=True)
        compute(each.map(lambda x: x.to(E4M3)), False)


def launch_on_caches(**sizes):
    requests = [*serving.appending(serving.MIXED), serving.Request(1, 3000, 1, 37)]
    for page in (None, 1, 16, 48):
        call = serving.build(requests, page=page, capacity=3001, indexed=True, rotary=64, **sizes).unguarded()
        lies = {name: x.clone() for name, x in call.arguments.items() if x.dtype == torch.int32}
        for lie in lies.values():
            lie.view(-1)[:6] = int32([9, -4, 2**30, 13, 2**31 - 1, -(2**31)])
        for mask in ({"causal": True}, {"window_size": (90, 3)}):
            for changes in ({}, *({name: lie} for name, lie in lies.items())):
                serving.run(call.with_(**mask, **changes))


def launch_terms(name):
    """Masks are exactly as large as they must be, so that a read past a short last tile is caught."""
    sizes, options = terms.COMBINATIONS[name]
    for case in terms.layouts(name, **sizes):
        if case.lengths:
            lies = {
                side: int32([2**30, -4, 9, 700, 2**31 - 1, 5, 0, 1][: len(x)])
                for side, x in case.lengths.items()
            }
            compute(replace(case, lengths=lies), True, **options(case))
        for mask in MASKS:
            compute(case.with_dlse(), True, **options(case), **mask)
            with fusing():
                compute(case, True, **options(case), **mask)


def launch_masks():
    for rows, keys in ((1, 1), (65, 63), (197, 333)):
        case = dense(2, rows, keys, heads=4, heads_kv=2)
        for axes in ("bhqk", "b11k", "1hq1", "11qk"):
            for mask in (terms.boolean(case, axes), terms.bias(case, axes).requires_grad_()):
                compute(case, True, attn_mask=mask)


def launch_terms_in_8_bits():
    case = awkward(dim=128)
    compute(case, False, precision="fp8", softcap=20.0, attention_chunk=100, **terms.by_head(case))


def launch_terms_on_caches():
    sizes = (0, 0), (2996, 37), (300, 0), (60, 3), (1, 0), (9, 0)
    for page, rows in product((None, 16), (4, 5)):  # four make a thin tile
        requests = [serving.Request(rows, cached, rows, leftpad) for cached, leftpad in sizes]
        call = serving.build(requests, page=page, capacity=3008, causal=True).unguarded()
        for keys in (3008, rows):
            shaped = call.with_(**terms.on_a_cache(len(requests), rows, keys))
            serving.run(shaped)
            for name in ("cache_seqlens", "cache_leftpad"):
                serving.run(shaped.with_(**{name: int32([9, -4, 2**30, 3006, 2**31 - 1, -(2**31)])}))


def launch_each_kind():
    """Once each, with enough tiles that some CTAs take several."""
    for dim in (64, 128, 256):
        compute(awkward(dim=dim), True, causal=True)
        with whole_tiles():
            compute(awkward(dim=dim), False, causal=True)
    case = awkward(dim=128)
    with fusing():
        compute(case, True, causal=True)
        compute(dense(2, 300, heads=32), True, causal=True)  # which is folded
    compute(dense(1, 2100, 70, heads=1, dim=72, dim_v=64), True)  # whose one tile of keys is split into parts
    for precision in ("fp8", "int8"):
        compute(case, precision == "int8", precision=precision, causal=True)
    compute(case.map(lambda x: x.to(E4M3)), False)
    case = dense(3, 197, 333, heads=24)
    compute(case, True, attn_mask=terms.patchy(case))
    compute(case, True, attn_mask=terms.bias(case, "1hqk").requires_grad_(), deterministic=True)
    requests = [*serving.appending(serving.MIXED), serving.Request(1, 3000, 1, 37)]
    for kind in ({}, {"cache_dtype": E4M3}, {"dtype": E4M3}, LATENT):
        for page in (1, 16):  # gathered, and copied by TMA
            serving.run(serving.build(requests, page=page, causal=True, **kind).unguarded())
    for kind in ({}, {"cache_dtype": E4M3}):  # thin tiles, some split; and all warps guess together
        serving.run(serving.build(serving.decodes(*range(1, 700, 10), 9000), **kind).unguarded())
    for dtype in (torch.bfloat16, torch.float32):
        flash3.flash_attn_combine(*parts(3, (2, 37), dim=72, dtype=dtype))


LATENT = {"heads": 16, "heads_kv": 1, "dim": 64, "dim_v": 512, "latent": True}
LAUNCHES = {str(dim): partial(launch_everything, dim) for dim in (64, 72, 128, 256)} | {
    "cache": launch_on_caches,
    "cache-72": partial(launch_on_caches, dim=72),
    "cache-e4m3": partial(launch_on_caches, dtype=E4M3),
    "cache-mla": partial(launch_on_caches, **LATENT),
    "each-kind": launch_each_kind,
    "masks": launch_masks,
    "terms-8bit": launch_terms_in_8_bits,
    "terms-cache": launch_terms_on_caches,
    **{f"terms-{name}": partial(launch_terms, name) for name in terms.COMBINATIONS},
}


def sanitized(test):
    needs_it = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
    return pytest.mark.hopper(pytest.mark.large(needs_it(test)))


def assert_clean(launches, *options):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode=1",
        "--kernel-name=kns=flash3",
        "--report-api-errors=no",
    ]
    result = subprocess.run(
        [*sanitizer, *options, sys.executable, "-m", __name__, launches],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has its own bounds
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


@sanitized
@pytest.mark.parametrize("launches", LAUNCHES)
def test_no_kernel_leaves_its_tensors(launches):
    assert_clean(launches, "--tool=memcheck")


@sanitized
def test_no_kernel_misuses_a_barrier():
    assert_clean("each-kind", "--tool=synccheck", "--num-cuda-barriers=128")


def test_each_kind_of_kernel_is_watched(loaded, monkeypatch):  # noqa: F811
    monkeypatch.setattr("flash3.hopper.combine.launching", lambda *arguments: None)
    launch_each_kind()
    sources = "".join(x.read_text() for x in (Path(__file__).parents[1] / "kernels").rglob("*.py"))
    entries = {name for kernel in loaded for name in vars(type(kernel)) if name.startswith("flash3_")}
    assert entries == set(re.findall(r"def (flash3_\w+)", sources))
    variants = [kernel.variant for kernel in loaded if hasattr(kernel, "variant")]
    assert {x.format or x.cache for x in variants} == {"", "e4m3", "int8", "plain", "latent"}
    assert {x.e4m3_queries for x in variants if x.cache == "e4m3"} == {False, True}
    assert {x.sweep.gradients for x in loaded if hasattr(x, "sweep")} == {"q", "kv", "qkv"}
    assert any(x.sweep.paired for x in loaded if hasattr(x, "sweep"))


if __name__ == "__main__":
    # PyTorch's own thread for backward passes can abort a process that ends right after one.
    with torch.autograd.set_multithreading_enabled(False):
        LAUNCHES[sys.argv[1]]()
    torch.cuda.synchronize()
