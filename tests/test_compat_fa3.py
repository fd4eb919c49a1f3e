"""flash3.compat.fa3, against the reference and, where it is installed, FlashAttention-3 itself."""

import pytest
import torch

import flash3
from flash3.compat import fa3
from tests import serving
from tests.cases import DEVICE, dense, int32, packed, ragged, randn
from tests.compat import DESCALES, ON_THE_KERNELS, check_latent, check_view, spelled
from tests.serving import E4M3, MIXED, Request, appending, build, decodes, descales
from tests.test_torch_compile import compiled

MIDDLE = "q_descale=None k_descale=None v_descale=None window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TAIL = f"""softmax_scale=None causal=False qv=None {MIDDLE} num_splits=1 pack_gqa=None deterministic=False
    sm_margin=0 return_attn_probs=False"""
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_varlen_func": f"""q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None
        seqused_k=None {TAIL}""",
    "flash_attn_qkvpacked_func": f"""qkv softmax_scale=None causal=False {MIDDLE} deterministic=False
        num_heads_q=None sm_margin=0 return_attn_probs=False""",
    "flash_attn_with_kvcache": """q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None
        cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None q_descale=None k_descale=None
        v_descale=None softmax_scale=None causal=False window_size=(-1,-1) attention_chunk=0 softcap=0.0
        rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0
        return_softmax_lse=False""",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
    "get_scheduler_metadata": """batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim
        cache_seqlens qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None
        cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1)
        attention_chunk=0 has_softcap=False num_splits=0 pack_gqa=None sm_margin=0""",
}
FORMS = ["dense", "varlen", "stacked", "side by side"]
OPTIONS = [{"causal": True, "softmax_scale": 0.2}, {"window_size": (20, 5)}, {"softcap": 2.0}]

PORTABLE = torch.float32  # for options whose kernels are not worth compiling to test a view


@pytest.fixture
def original():
    return pytest.importorskip("fa3_fwd_interface", exc_type=ImportError)


def case_for(form, **sizes):
    sizes |= {"heads": 4, "heads_kv": 4 if form == "stacked" else 2}
    if form == "varlen":
        return ragged(packed([70, 0, 33], used=[61, 0, 33]), packed([90, 4, 50], used=[77, 4, 50]), **sizes)
    return dense(2, 70, **sizes)


def attend(module, form, case, q, k, v, **options):
    if form == "varlen":
        return module.flash_attn_varlen_func(
            q, k, v, **case.lengths, max_seqlen_q=70, max_seqlen_k=90, **options
        )
    if form == "dense":
        return module.flash_attn_func(q, k, v, **options)
    qkv = torch.stack((q, k, v), 2) if form == "stacked" else torch.cat((q, k, v), 2)
    return module.flash_attn_qkvpacked_func(qkv, num_heads_q=4, **options)


def on_a_cache(return_lse, **arguments):
    out, lse, out_accum, lse_accum = fa3.flash_attn_with_kvcache(**arguments, return_softmax_lse=return_lse)
    assert out_accum.numel() == lse_accum.numel() == 0
    return out, lse


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature(name):
    assert spelled(getattr(fa3, name)) == SIGNATURES[name].split()


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_the_originals(name, original):
    assert spelled(getattr(fa3, name)) == spelled(getattr(original, name))


@ON_THE_KERNELS
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_on_each_option(form, options, grad):
    case = case_for(form)
    unused = {name: torch.full((len(case.spans_q), 1), 3.0, device=DEVICE) for name in DESCALES}

    def call(*qkv):
        return attend(fa3, form, case, *qkv, **options, **unused, sm_margin=8, return_attn_probs=True)

    assert check_view(case, grad, call, **options) == []


@pytest.mark.parametrize("form", FORMS)
def test_chunks(form):
    case, options = case_for(form, dtype=PORTABLE), {"attention_chunk": 16}
    check_view(
        case, False, lambda *x: attend(fa3, form, case, *x, **options, return_attn_probs=True), **options
    )


def test_descales_apply_to_e4m3():
    qkv, factors = (x.cpu().to(E4M3) for x in dense(2, 70).qkv), descales("q", "k", "v", batch=2)
    qkv, factors = list(qkv), {name: x.cpu() for name, x in factors.items()}
    assert torch.equal(fa3.flash_attn_func(*qkv, **factors), flash3.flash_attn_func(*qkv, **factors))


@pytest.mark.parametrize("used", [None, [77, 4, 50]])
def test_qv_over_packed_keys(used):
    case = ragged(packed([70, 0, 33]), packed([90, 4, 50], used, before=3), dim_v=128, dtype=PORTABLE)
    options = {"causal": True, "return_attn_probs": True}
    check_latent(case, lambda qv: attend(fa3, "varlen", case, *case.qkv, qv=qv, **options), causal=True)


def test_qv_over_a_dense_batch():
    case = dense(2, 9, 70, dim_v=128, dtype=PORTABLE)
    check_latent(case, lambda qv: fa3.flash_attn_func(*case.qkv, None, False, qv, return_attn_probs=True))


@ON_THE_KERNELS
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_cache(options):
    requests = [*appending(MIXED), Request(3, 100, 3, leftpad=9)]
    serving.check(build(requests, indexed=True, rotary=64, rotary_interleaved=False, **options), on_a_cache)


@pytest.mark.parametrize(
    "options", [{"latent": True}, {"attention_chunk": 16}, {"cache_dtype": E4M3}], ids=str
)
def test_other_caches(options):
    factors = descales("k", "v", batch=2) if "cache_dtype" in options else {}
    serving.check(build(decodes(40, 99), dtype=PORTABLE, **options, **factors), on_a_cache)


@ON_THE_KERNELS
def test_a_call_as_sglang_makes_it():
    call = build(MIXED, page=1, causal=True)
    metadata = fa3.get_scheduler_metadata(len(MIXED), 150, 700, 8, 2, 128, call["cache_seqlens"])
    assert (metadata.dtype, metadata.ndim, metadata.device) == (torch.int32, 1, call["q"].device)
    unused = descales("k", "v", batch=len(MIXED)) | {"cu_seqlens_k_new": call["cu_seqlens_q"]}
    hints = {"max_seqlen_q": 150, "scheduler_metadata": metadata, "pack_gqa": True, "num_splits": 1}
    serving.check(call, lambda **arguments: on_a_cache(**arguments, **unused, **hints))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("given", [False, True])
def test_combine_has_heads_last(dtype, given):
    outs, lses = randn(3, 2, 5, 4, 64, dtype=torch.float32), randn(3, 2, 4, 5, dtype=torch.float32).mT
    buffer = outs.new_empty(outs.shape[1:], dtype=dtype) if given else None
    out, lse = fa3.flash_attn_combine(outs, lses, buffer, dtype)
    assert out is buffer or not given
    torch.testing.assert_close(out, (outs * lses.softmax(0)[..., None]).sum(0).to(dtype or torch.float32))
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_what_would_change_the_result_is_refused():
    with pytest.raises(ValueError, match="rotary_seqlens is not supported"):
        fa3.flash_attn_with_kvcache(
            **build(decodes(9, new=1), rotary=64).arguments, rotary_seqlens=int32([3])
        )
    case = case_for("varlen")
    with pytest.raises(ValueError, match="seqused_q is not supported with qv"):
        attend(fa3, "varlen", case, *case.qkv, qv=case.dout)
    with pytest.raises(ValueError, match="no gradient"):
        fa3.flash_attn_func(*dense(1, 9).qkv, qv=randn(1, 9, 2, 64).requires_grad_())


@pytest.mark.parametrize("heads", [None, 0, 3, 8])
def test_heads_that_do_not_add_up_are_refused(heads):
    with pytest.raises(ValueError, match=f"num_heads_q={heads}"):
        fa3.flash_attn_qkvpacked_func(randn(1, 9, 8, 64), num_heads_q=heads)


@ON_THE_KERNELS
@pytest.mark.large
def test_torch_compile():
    qkv = dense(2, 70).qkv
    assert torch.equal(compiled(fa3.flash_attn_func)(*qkv), fa3.flash_attn_func(*qkv))


@pytest.mark.hopper
@pytest.mark.parametrize("form", ["dense", "varlen"])
def test_the_results_are_the_originals(form, original, request):
    request.getfixturevalue("_launches_attention")
    case = ragged(packed([70, 33]), packed([90, 50]), dim=128) if form == "varlen" else dense(2, 70, dim=128)
    ours, theirs = (
        attend(x, form, case, *case.qkv, causal=True, return_attn_probs=True) for x in (fa3, original)
    )
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0.02)
