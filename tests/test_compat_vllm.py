"""flash3.compat.vllm, called by keyword as vLLM's attention backends call it."""

import pytest
import torch

from flash3.compat import vllm
from tests import serving, terms
from tests.cases import DEVICE, int32, next_seed, packed, ragged, randn
from tests.compat import DESCALES, ON_THE_KERNELS, check_latent, check_view, spelled
from tests.serving import E4M3, LONG, MIXED, build, decodes, descales
from tests.test_compat_fa3 import PORTABLE, SIGNATURES

SIGNATURE = """q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k=None seqused_k=None q_v=None
    dropout_p=0.0 softmax_scale=None causal=False window_size=None softcap=0.0 alibi_slopes=None
    deterministic=False return_attn_probs=False block_table=None return_softmax_lse=False out=None
    scheduler_metadata=None q_descale=None k_descale=None v_descale=None num_splits=0 fa_version=2 s_aux=None
    cp_world_size=1 cp_rank=0 cp_tot_seqused_k=None"""
NAMES = {
    "k_cache": "k",
    "v_cache": "v",
    "cache_seqlens": "seqused_k",
    "page_table": "block_table",
    "sinks": "s_aux",
    "qv": "q_v",
    "return_lse": "return_softmax_lse",
}
OPTIONS = {
    "scale": lambda: {"softmax_scale": 0.2},
    "window": lambda: {"window_size": [31, 0]},
    "softcap": lambda: {"softcap": 2.0},
    "alibi": lambda: {"alibi_slopes": terms.slopes(8)},
    "sinks": lambda: {"sinks": terms.sinks(8, torch.bfloat16)},
}


def attend(**arguments):
    renamed = {NAMES.get(name, name): x for name, x in arguments.items()}
    return vllm.flash_attn_varlen_func(
        **{"max_seqlen_q": 150, "max_seqlen_k": 700, "fa_version": 3} | renamed
    )


def test_the_signatures():
    assert spelled(vllm.flash_attn_varlen_func) == SIGNATURE.split()
    of_fa3 = SIGNATURES["get_scheduler_metadata"].split()
    assert spelled(vllm.get_scheduler_metadata) == [x for x in of_fa3 if x != "attention_chunk=0"]


@ON_THE_KERNELS
@pytest.mark.parametrize("option", OPTIONS)
def test_a_step_of_the_engine(option):
    call = build(MIXED, storage="side by side", causal=True, **OPTIONS[option]())
    call = call.with_(out=torch.empty_like(call["q"]))
    metadata = vllm.get_scheduler_metadata(len(MIXED), 150, 700, 8, 2, 128, call["cache_seqlens"])
    buffer = int32([0] * (4 * len(MIXED) + 1))
    buffer[: len(metadata)] = metadata
    unused = dict.fromkeys(DESCALES, torch.full((), 3.0, device=DEVICE).expand(len(MIXED), 2))
    out, _ = serving.check(call, lambda **x: attend(**x, **unused, scheduler_metadata=buffer, num_splits=32))
    assert out is call["out"]


@ON_THE_KERNELS
@pytest.mark.parametrize("options", [{"causal": True}, {"dropout_p": 0.25}], ids=str)
def test_packed_keys(options):
    case = ragged(packed([70, 33]), packed([90, 50]))

    def call(q, k, v):
        return attend(q=q, k=k, v=v, **case.lengths, **options, fa_version=2, return_lse=True)

    assert check_view(case, False, call, seed=next_seed(), **options) == []


@ON_THE_KERNELS
def test_one_split_makes_a_request_independent_of_its_batch():
    call = build(decodes(LONG, 40, 700), pack=True, causal=True, num_splits=1)
    first = {"q": call["q"][:1], "cu_seqlens_q": int32([0, 1])}
    first |= {name: call[name][:1] for name in ("cache_seqlens", "page_table")}
    assert torch.equal(attend(**call.with_(**first).arguments), attend(**call.arguments)[:1])


def test_descales_apply_to_an_e4m3_cache():
    call = build(MIXED, dtype=PORTABLE, cache_dtype=E4M3, **descales("k", "v", batch=len(MIXED)))
    serving.check(call, lambda **x: attend(**x, **descales("q", batch=len(MIXED))))


def test_q_v_over_a_cache():
    sizes = {"heads_kv": 1, "dim": 64, "dim_v": 512, "dtype": PORTABLE}
    serving.check(build(MIXED, storage="latent", latent=True, softmax_scale=0.05, **sizes), attend)


def test_q_v_has_no_part_in_the_default_scale():
    case = ragged(packed([70, 33]), packed([90, 50]), dim_v=128, dtype=PORTABLE)
    arguments = dict(zip("qkv", case.qkv, strict=True)) | case.lengths
    check_latent(case, lambda qv: attend(**arguments, qv=qv, return_lse=True), softmax_scale=64**-0.5)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"cp_world_size": 2}, "cp_world_size=1"),
        (lambda: {"cp_rank": 1}, "cp_rank=0"),
        (lambda: {"cp_tot_seqused_k": int32([9])}, "cp_tot_seqused_k=None"),
        (lambda: {"fa_version": 4}, "fa_version must be 2 or 3"),
        (lambda: {"cache_seqlens": None}, "pass one of"),
        (lambda: {"cu_seqlens_k": int32([0, 9])}, "pass one of"),
        (lambda: {"cu_seqlens_k": int32([0, 9]), "cache_seqlens": None}, "with a block_table"),
        (lambda: {"dropout_p": 0.1}, "not supported with a cache"),
        (lambda: {"dropout_p": 0.1, "qv": randn(4, 8, 128)}, "not supported with q_v"),
    ],
)
def test_what_cannot_work_is_refused(changes, cause):
    with pytest.raises(ValueError, match=cause):
        attend(**build(decodes(9), pack=True).arguments | changes())


@pytest.mark.parametrize("version", [2, 3, 4])
def test_versions(version):
    assert vllm.is_fa_version_supported(version) == (version < 4)
    assert (vllm.fa_version_unsupported_reason(version) is None) == (version < 4)
