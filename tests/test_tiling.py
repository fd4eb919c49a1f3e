"""Every way of cutting up the work gives the same attention, and an impossible one is refused."""

from dataclasses import replace

import pytest

import flash3
from flash3 import Tiling
from flash3.hopper import tiling
from flash3.kernels.config import SHARED_BYTES, Features, Variant
from tests.cases import GPU, check, dense, packed, ragged

DIMS = range(16, 257, 16)
MASKS = [{}, {"causal": True}, {"window_size": (70, 20)}]
SWITCHES = [
    {"warpgroups": 1},
    {"warpgroups": 3},
    {"block_keys": 16},
    {"block_keys": 176, "narrow_keys": 48},
    {"narrow_keys": 0},
    {"stages": 5},
    {"q_stages": 3},
    {"q_in_registers": True},
    {"stage_output": True},
    {"stage_output": True, "streaming": True},
    {"ascending": True, "narrow_keys": 0},
    {"ascending": True, "narrow_keys": 0, "warpgroups": 3, "block_keys": 32, "pingpong": False},
    {"pingpong": False},
    {"overlap": False},
    {"lazy_rescale": False},
    {"paced": True},
    {"polynomial_exps": 3},
    {"specialised": False},
    {"specialised": False, "warpgroups": 3, "persistent": False, "pingpong": False},
    {"persistent": False},
    {"persistent": False, "across_sequence": False},
    {"deferred_division": False, "lazy_rescale": False},
]


def awkward(**sizes):
    """Empty, tiny and long sequences, with unequal sides, unused rows and margins."""
    queries = packed([0, 1, 700, 65, 130, 9, 400], used=[0, 1, 651, 65, 0, 9, 400], before=3, after=5)
    keys = packed([5, 300, 810, 0, 64, 3, 257], used=[5, 300, 777, 0, 64, 3, 257], after=11)
    return ragged(queries, keys, heads=6, heads_kv=2, **sizes)


def test_the_table_fits_every_pair_of_head_dims():
    for variant in (Variant("bf16", dim, dim_v) for dim in DIMS for dim_v in DIMS):
        for sliding in (False, True):
            tiling.forward_tiling(variant, sliding).check(variant)
        for sweeps in tiling.backward_choices(variant, deterministic=False):
            assert sorted("".join(sweep.gradients for sweep in sweeps)) == ["k", "q", "v"]
            assert all(sweep.shared_bytes(variant) <= SHARED_BYTES for sweep in sweeps)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"warpgroups": 4}, "warpgroups must be an integer from 1 to 3, got 4"),
        ({"block_keys": 100}, "block_keys must be a multiple of 16"),
        ({"block_keys": 128.0}, "block_keys must be a multiple of 16"),
        ({"narrow_keys": 24}, "narrow_keys must be a multiple of 16"),
        ({"stages": 1}, "stages must be an integer from 2"),
        ({"q_stages": 0}, "q_stages must be an integer from 1"),
        ({"polynomial_exps": 17}, "polynomial_exps must be an integer from 0 to 16"),
        ({"across_sequence": False}, "needs persistent=False"),
        ({"deferred_division": False}, "needs lazy_rescale=False"),
        ({"ascending": True}, "ascending needs narrow_keys=0"),
        ({"ascending": True, "narrow_keys": 0, "specialised": False}, "ascending needs specialised"),
        ({"stages": 4}, "bytes of shared memory"),
        ({"warpgroups": 3}, "registers a thread"),
    ],
)
def test_an_impossible_tiling_is_refused_with_its_cause(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Tiling(**fields).check(Variant("bf16", 128, 128))


def test_three_warpgroups_cannot_have_the_widest_outputs():
    Tiling(3, 32, 0).check(Variant("bf16", 192, 192))
    with pytest.raises(ValueError, match=r"134 registers for one WGMMA .* there are 128"):
        Tiling(3, 32, 0).check(Variant("bf16", 208, 208))


KINDS = {
    "8 bits": Variant("bf16", 128, 128, "int8"),
    "cache": Variant("bf16", 128, 128, cache="plain"),
    "e4m3 cache": Variant("bf16", 64, 64, cache="e4m3"),
    "latent": Variant("bf16", 64, 512, cache="latent"),
    "dropout": Variant("bf16", 128, 128, features=Features(dropout=True)),
    "sparse": Variant("bf16", 128, 128, features=Features(blocks=True, sparse=True)),
}


@pytest.mark.parametrize(
    ("kind", "fields", "demand"),
    [
        ("8 bits", {"block_keys": 64}, "8 bits need block_keys=128"),
        ("8 bits", {"narrow_keys": 48}, "8 bits need narrow_keys to be a multiple of 32"),
        ("8 bits", {"overlap": True}, "8 bits need overlap=False"),
        ("8 bits", {"paced": True}, "8 bits need .* paced=False"),
        ("8 bits", {"specialised": False}, "need specialised"),
        ("cache", {"persistent": False}, "a cache needs persistent=True"),
        ("cache", {"tensor_sums": True}, "a cache needs .*tensor_sums=False"),
        ("cache", {"ascending": True, "narrow_keys": 0}, "ascending needs .*no cache"),
        ("cache", {"traced": True}, "a cache needs .*traced=False"),
        ("dropout", {"thin": True}, "thin needs a cache"),
        ("latent", {"thin": True}, "thin needs a cache, and no qv"),
        ("cache", {"thin": True}, "thin needs warpgroups=1"),
        ("cache", vars(tiling.THIN) | {"block_keys": 96}, "thin needs block_keys to be a multiple of 64"),
        ("dropout", {"tensor_sums": True}, "dropout needs tensor_sums=False"),
        ("e4m3 cache", {"block_keys": 80}, "an e4m3 cache needs block_keys to be a multiple of 32"),
        ("latent", {"warpgroups": 1}, "qv needs warpgroups=2"),
        ("latent", {"block_keys": 80}, "qv needs .* block_keys <= 64"),
        ("latent", {"overlap": True}, "qv needs overlap"),
        ("latent", {"pingpong": True}, "qv needs .*pingpong"),
        ("latent", {"q_in_registers": True}, "qv needs .*q_in_registers"),
        ("latent", {"stage_output": True}, "qv needs .*stage_output"),
        ("sparse", {"block_keys": 96}, "block mask needs block_keys of 64 or 128"),
        ("sparse", {"narrow_keys": 64}, "block mask needs .* narrow_keys=0"),
    ],
    ids=str,
)
def test_each_kind_of_kernel_refuses_what_it_cannot_do(kind, fields, demand):
    variant = KINDS[kind]
    usual = tiling.serving_tiling(variant) if variant.cache else tiling.forward_tiling(variant, False)
    usual.check(variant)
    with pytest.raises(ValueError, match=f"{demand}.*, got Tiling"):
        replace(usual, **fields).check(variant)


@pytest.mark.hopper
def test_a_call_refuses_an_impossible_tiling():
    with pytest.raises(ValueError, match="shared memory"):
        flash3.flash_attn_func(*dense(1, 9, dim=256).qkv, tiling=Tiling())


@pytest.mark.hopper
@pytest.mark.parametrize("switch", SWITCHES, ids=str)
def test_each_switch_of_the_forward_kernel(switch):
    for mask in MASKS:
        options = mask | {"tiling": replace(Tiling(), **switch)}
        check(awkward(), False, **options)
        check(dense(40, 300, heads=4), False, **options)  # several tiles a CTA


@pytest.mark.hopper
@pytest.mark.backward
@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (40, 40), (72, 72), (128, 128), (64, 128)])
def test_the_fused_backward_sweep(dim, dim_v):
    assert "'qkv'" in flash3.explain(*dense(1, 9, dim=dim, dim_v=dim_v).qkv)
    for mask in MASKS:
        check(awkward(dim=dim, dim_v=dim_v).with_dlse(), True, **mask)
        check(dense(40, 300, heads=4, dim=dim, dim_v=dim_v), True, **mask)


@pytest.mark.backward
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_too_few_tiles_of_keys_to_fill_the_card(causal, deterministic):
    lengths = (2100, 2200) if GPU else (210, 220)
    check(dense(1, *lengths, heads=4, heads_kv=1), True, causal=causal, deterministic=deterministic)
