"""Bad masks, biases and dropout are refused before any work, with a message that says what would do."""

import math

import pytest
import torch

import flash3
from flash3 import BlockMask
from tests import serving, terms
from tests.cases import DEVICE, dense, int32, next_seed, packed, padded, ragged, randn
from tests.serving import E4M3


def ones(*shape, dtype=torch.bool, device=DEVICE):
    return torch.ones(shape, dtype=dtype, device=device)


def floats(*shape, **options):
    return ones(*shape, dtype=torch.float32, **options)


BAD = [
    ("softcap", lambda: -1.0, ValueError, "softcap must be positive and finite, or 0"),
    ("softcap", lambda: math.inf, ValueError, "softcap must be positive and finite"),
    ("softcap", lambda: math.nan, ValueError, "softcap must be positive and finite"),
    ("softcap", lambda: None, TypeError, "softcap must be a number, or 0 for none, got NoneType"),
    ("attention_chunk", lambda: -1, ValueError, "attention_chunk must be a number of keys"),
    ("attention_chunk", lambda: 2.5, TypeError, "attention_chunk must be an int"),
    ("alibi_slopes", lambda: [0.5] * 4, TypeError, "alibi_slopes must be a torch.Tensor, got list"),
    (
        "alibi_slopes",
        lambda: floats(2),
        ValueError,
        r"\(heads,\) = \(4,\) or \(batch, heads\) = \(2, 4\), got",
    ),
    ("alibi_slopes", lambda: int32([1] * 4), TypeError, "alibi_slopes must be float32, .* got torch.int32"),
    ("alibi_slopes", lambda: floats(4, device="meta"), ValueError, "alibi_slopes must be on .* got meta"),
    ("sinks", lambda: 0.5, TypeError, "sinks must be a torch.Tensor, got float"),
    ("sinks", lambda: floats(2, 4), ValueError, r"sinks must have shape \(heads,\) = \(4,\), got \(2, 4\)"),
    ("sinks", lambda: floats(4, device="meta"), ValueError, "sinks must be on .* got meta"),
    ("attn_mask", lambda: True, TypeError, "attn_mask must be a torch.Tensor, got bool"),
    ("attn_mask", lambda: ones(9, 70, dtype=torch.int64), TypeError, "must be bool, .* got torch.int64"),
    ("attn_mask", lambda: ones(9, 70, dtype=torch.float64), TypeError, "float64 if q has 32 bits or more"),
    ("attn_mask", lambda: ones(2, 70), ValueError, r"\(batch, heads, Sq, Sk\) = \(2, 4, 9, 70\), got"),
    ("attn_mask", lambda: ones(2, 2, 9, 70), ValueError, "attn_mask must broadcast"),
    ("attn_mask", lambda: ones(1, 2, 4, 9, 70), ValueError, "attn_mask must broadcast"),
    ("attn_mask", lambda: ones(9, 70, device="meta"), ValueError, "attn_mask must be on .* got meta"),
]
BAD_WITHOUT_A_CACHE = [
    ("dropout_p", lambda: 1.0, ValueError, "dropout_p must be at least 0 and less than 1"),
    ("dropout_p", lambda: -0.1, ValueError, "dropout_p must be at least 0"),
    ("dropout_p", lambda: math.nan, ValueError, "dropout_p must be at least 0"),
    ("dropout_p", lambda: "0.1", TypeError, "dropout_p must be a number"),
    ("block_mask", lambda: ones(1, 1), TypeError, "block_mask must be a flash3.BlockMask.* got torch.Tensor"),
    ("block_mask", lambda: BlockMask(ones(1, 2)), ValueError, r"ceil\(Sk / 128\)\) = \(2, 4, 1, 1\), got"),
    ("block_mask", lambda: BlockMask(ones(1, 1, device="meta")), ValueError, "block_mask must be on"),
    ("block_mask", lambda: BlockMask(floats(1, 1)), TypeError, "layout must be .* got torch.float32"),
    ("block_mask", lambda: BlockMask([[True]]), TypeError, "layout must be .* got list"),
    ("block_mask", lambda: BlockMask(ones(1, 1), 32), ValueError, "block_size must be 64 or 128, got 32"),
]


@pytest.fixture
def qkv():
    return dense(2, 9, 70, heads=4, heads_kv=2).qkv


@pytest.mark.parametrize("function", [flash3.flash_attn_func, flash3.forward, flash3.explain])
@pytest.mark.parametrize(("name", "make", "error", "message"), BAD + BAD_WITHOUT_A_CACHE)
def test_bad_options(qkv, function, name, make, error, message):
    function(*qkv)
    with pytest.raises(error, match=message):
        function(*qkv, **{name: make()})


@pytest.mark.parametrize(("name", "make", "error", "message"), BAD)
def test_bad_options_on_a_cache(qkv, name, make, error, message):
    with pytest.raises(error, match=message):
        flash3.flash_attn_with_kvcache(*qkv, **{name: make()})


def test_a_cache_takes_a_mask_by_slot_or_a_tree(qkv):
    with pytest.raises(ValueError, match="must cover the 70 slots, or a request's last Sq = 9 keys"):
        flash3.flash_attn_with_kvcache(*qkv, cache_seqlens=30, attn_mask=ones(9, 30))


@pytest.mark.parametrize("name", ["attn_mask", "block_mask", "dropout_p"])
def test_what_8_bits_refuse(qkv, name):
    option = {name: {"attn_mask": ones(1), "block_mask": BlockMask(ones(1)), "dropout_p": 0.1}[name]}
    calls = [
        (qkv, {"precision": "int8"}),
        ([x.to(E4M3) for x in qkv], {}),
        (flash3.quantize(*qkv, "fp8"), {}),
    ]
    for operands, precision in calls:
        with pytest.raises(ValueError, match=f"{name}.* is not supported in 8 bits"):
            flash3.flash_attn_func(*operands, **precision, **option)


@pytest.mark.parametrize("name", ["attn_mask", "block_mask"])
@pytest.mark.parametrize("packs", ["q", "k"])
def test_what_packed_batches_refuse(name, packs):
    case = ragged(*(packed([3, 4]) if side == packs else padded([3, 4], 4) for side in "qk"))
    option = {name: ones(1) if name == "attn_mask" else BlockMask(ones(1))}
    with pytest.raises(ValueError, match=f"{name} is not supported with packed batches.* seqused_q"):
        flash3.flash_attn_varlen_func(*case.qkv, **{"cu_seqlens_q": None} | case.lengths, **option)


def test_what_a_cache_refuses(qkv):
    paged = {"page_table": int32([[0], [1]]), "seqused_k": int32([5, 9])}
    for option in ({"dropout_p": 0.1}, {"block_mask": BlockMask(ones(1))}):
        with pytest.raises(ValueError, match=f"{next(iter(option))}.* is not supported with a cache"):
            flash3.flash_attn_varlen_func(*qkv, None, **paged, **option)
    with pytest.raises(ValueError, match="attn_mask is not supported with packed batches"):
        serving.run(serving.build(serving.MIXED, attn_mask=ones(1)))
    with pytest.raises(ValueError, match="no gradient, but sinks requires one"):
        flash3.flash_attn_with_kvcache(*qkv, sinks=floats(4).requires_grad_())


def test_a_gradient_that_would_be_lost_is_refused(qkv):
    learned = floats(4).requires_grad_()
    with pytest.raises(ValueError, match="alibi_slopes has no gradient"):
        flash3.flash_attn_func(*qkv, alibi_slopes=learned)
    with pytest.raises(ValueError, match="Quantized inputs have no gradient"):
        flash3.flash_attn_func(*flash3.quantize(*qkv, "fp8"), sinks=learned)
    with pytest.raises(ValueError, match="out= records no gradient"):
        flash3.flash_attn_func(*qkv, sinks=learned, out=torch.empty_like(qkv[0]))


def test_a_refused_call_draws_no_seed(qkv):
    seed = next_seed()
    with pytest.raises(ValueError, match="sinks"):
        flash3.flash_attn_func(*qkv, dropout_p=0.1, sinks=floats(3))
    assert torch.equal(seed, next_seed())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"dropout_p": 0.1}, ValueError, "got only dropout_p; pass the same flash3.dropout_seed"),
        (lambda: {"dropout_seed": int32([1, 2])}, ValueError, "got only dropout_seed"),
        (lambda: {"dropout_p": 0.1, "dropout_seed": 7}, TypeError, "dropout_seed must be a torch.Tensor"),
        (lambda: {"dropout_p": 0.1, "dropout_seed": int32([1])}, ValueError, r"must have shape \(2,\)"),
        (lambda: {"dropout_p": 0.1, "dropout_seed": floats(2)}, TypeError, "must be torch.int32"),
    ],
)
def test_the_low_level_pair_needs_a_seed(qkv, options, error, message):
    with pytest.raises(error, match=message):
        flash3.forward(*qkv, **options())
    with pytest.raises(error, match=message):
        flash3.backward(randn(2, 9, 4, 64), *qkv, *flash3.forward(*qkv), **options())


def test_backward_returns_only_gradients_that_exist(qkv):
    arguments = randn(2, 9, 4, 64), *qkv, *flash3.forward(*qkv)
    with pytest.raises(ValueError, match="return_dbias needs a bias"):
        flash3.backward(*arguments, attn_mask=ones(1), return_dbias=True)
    with pytest.raises(ValueError, match="return_dsinks needs sinks"):
        flash3.backward(*arguments, alibi_slopes=terms.slopes(4), return_dsinks=True)
