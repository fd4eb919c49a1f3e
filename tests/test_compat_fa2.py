"""flash3.compat.fa2, called by position as FlashAttention-2's users call it."""

import pytest
import torch
import torch.nn.functional as F

from flash3.compat import fa2
from tests import serving, terms
from tests.cases import dense, next_seed, packed, ragged, randn
from tests.compat import ON_THE_KERNELS, check_view, spelled
from tests.serving import MIXED, Request, build
from tests.test_torch_compile import compiled

TAIL = """dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None
    deterministic=False return_attn_probs=False"""
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
    "flash_attn_with_kvcache": """q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None
        cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None
        causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0
        return_softmax_lse=False""",
}
FORMS = [name for name in SIGNATURES if "kvcache" not in name]
OPTIONS = {
    "causal": lambda: {"causal": True, "softmax_scale": 0.2},
    "window": lambda: {"window_size": (20, 5)},
    "softcap": lambda: {"softcap": 2.0},
    "alibi": lambda: {"alibi_slopes": terms.slopes(2)},
    "dropout": lambda: {"dropout_p": 0.25},
}


def case_for(form):
    return ragged(packed([70, 0, 33])) if "varlen" in form else dense(2, 70)


def leading(form, case, q, k, v):
    lengths = [case.lengths["cu_seqlens_q"], 70] if case.lengths else []
    if "qkvpacked" in form:
        return torch.stack((q, k, v), -3), *lengths
    tensors = (q, torch.stack((k, v), -3)) if "kvpacked" in form else (q, k, v)
    return *tensors, *(x for x in lengths for _ in "qk")


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature(name):
    assert spelled(getattr(fa2, name)) == SIGNATURES[name].split()


@ON_THE_KERNELS
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_passes_on_each_option(form, option, grad):
    case, options = case_for(form), OPTIONS[option]()

    def call(*qkv):
        return getattr(fa2, form)(*leading(form, case, *qkv), **options, return_attn_probs=True)

    assert check_view(case, grad, call, seed=next_seed(), **options) == [None]


@ON_THE_KERNELS
@pytest.mark.parametrize("form", FORMS)
def test_the_plain_result_is_the_output(form):
    case = case_for(form)
    assert getattr(fa2, form)(*leading(form, case, *case.qkv)).shape == case.q.shape


@ON_THE_KERNELS
def test_the_lse_of_an_empty_row_is_minus_infinity():
    out, lse, _ = fa2.flash_attn_func(*dense(1, 5, 2).qkv, 0.0, None, True, return_attn_probs=True)
    assert lse[..., :3].isneginf().all()
    assert not out[:, :3].any()


@ON_THE_KERNELS
def test_a_block_table_takes_cumulative_lengths():
    def call(q, k_cache, v_cache, cu_seqlens_q, cache_seqlens, page_table, causal, return_lse):
        lengths = cu_seqlens_q, F.pad(cache_seqlens.cumsum(0, dtype=torch.int32), (1, 0)), 150, 700
        options = {"causal": causal, "block_table": page_table, "return_attn_probs": return_lse}
        return fa2.flash_attn_varlen_func(q, k_cache, v_cache, *lengths, **options)[:2]

    serving.check(build(MIXED, page=256, causal=True), call)


@ON_THE_KERNELS
@pytest.mark.parametrize("page", [None, 256])
@pytest.mark.parametrize("option", ["causal", "window", "softcap", "alibi"])
def test_a_cache(page, option):
    def call(q, return_lse, page_table=None, **rest):
        q = q.detach().requires_grad_()  # which the original ignores
        return fa2.flash_attn_with_kvcache(q, **rest, block_table=page_table, return_softmax_lse=return_lse)

    requests = [Request(3, 100, 3, leftpad=9), Request(3, 7, 3)]
    layout = {"page": page, "heads": 2, "indexed": True, "rotary": 64, "rotary_interleaved": False}
    serving.check(build(requests, **layout, **OPTIONS[option]()), call)


@pytest.mark.parametrize("shape", [(2, 9, 2, 2, 64), (9, 3, 2, 64)])
def test_a_misshapen_qkv_is_refused(shape):
    with pytest.raises(ValueError, match=r"qkv must be \(batch, seqlen, 3, heads, dim\)"):
        fa2.flash_attn_qkvpacked_func(randn(*shape))


@ON_THE_KERNELS
@pytest.mark.large
def test_torch_compile():
    qkv = randn(2, 70, 3, 2, 64)
    assert torch.equal(compiled(fa2.flash_attn_qkvpacked_func)(qkv), fa2.flash_attn_qkvpacked_func(qkv))
