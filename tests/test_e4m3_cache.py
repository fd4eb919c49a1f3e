"""A cache in e4m3. Attention over it is exact, so it is held to the tolerance of 16 bits."""

import pytest
import torch

import flash3
from tests.cases import DEVICE, randn
from tests.serving import (
    E4M3,
    LONG,
    MIXED,
    Request,
    appending,
    assert_same_bits,
    bits,
    check,
    decodes,
    run,
    scaled,
)

QUERIES = pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3], ids=str)


@QUERIES
@pytest.mark.parametrize("page", [None, 1, 5, 16, 256])
def test_a_mixed_batch(dtype, page):
    check(scaled(MIXED, dtype, page=page))


@QUERIES
@pytest.mark.parametrize("splits", [0, 1])
def test_long_requests_with_windows_and_left_padding(dtype, splits):
    requests = [Request(1, LONG, 0, 37), Request(70, LONG // 2), Request(1, 13), Request(2, 300, 0, 131)]
    check(scaled(requests, dtype, num_splits=splits, indexed=True, window_size=(LONG // 2, 0)))


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 64), (torch.float16, 80), (torch.float32, 24)], ids=str
)
def test_other_dtypes_and_head_dims(dtype, dim):
    check(scaled(appending(MIXED), dtype, dim=dim, rotary=16))
    check(scaled(decodes(LONG // 3, 13), dtype, dim=dim, page=1))


@QUERIES
@pytest.mark.parametrize(
    "descale",
    [
        lambda x: None,
        lambda x: x[0, 0],
        lambda x: x[0],
        lambda x: x[:, :1],
        lambda x: x[:1].expand(3, 2),
        lambda x: x.T.contiguous().T,
        lambda x: x.cpu(),
        lambda x: x * torch.tensor([[-1, 1], [1, 0], [0, -4]], device=DEVICE),
    ],
    ids=["none", "scalar", "by head", "by request", "expanded", "transposed", "cpu", "negative and zero"],
)
def test_descales(dtype, descale):
    call = scaled([Request(1, LONG // 3), Request(70, 90), Request(3, 13)], dtype)
    for name in [name for name in call.arguments if name.endswith("descale")]:
        check(call.with_(**{name: descale(call[name])}))


@QUERIES
@pytest.mark.parametrize("rotary", [None, 64, 128])
@pytest.mark.parametrize("requests", [appending(MIXED), decodes(0, 15, 300, new=1)], ids=["packed", "decode"])
def test_appending(dtype, rotary, requests):
    check(scaled(requests, dtype, rotary=rotary, rotary_interleaved=rotary == 64))


def test_an_append_saturates():
    call = scaled(decodes(5, 40, new=1), torch.bfloat16, softmax_scale=1e-3)
    for name in "kv":
        call[name][..., :4] = torch.tensor([1e4, -1e4, torch.inf, -torch.inf])
    check(call)


@QUERIES
def test_every_finite_value_is_widened_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(1, 1, 2, 128)
    v_cache = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(E4M3)
    q = torch.eye(128, device=DEVICE)[None, :, None].expand(-1, -1, 2, -1).to(dtype)
    out, lse = flash3.flash_attn_with_kvcache(q, v_cache, v_cache, softmax_scale=1, return_lse=True)
    assert torch.equal(out.float(), v_cache.float().expand_as(out))
    torch.testing.assert_close(lse, v_cache[0].float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("rows", [1, 128])
def test_bfloat16_queries_keep_their_range_and_every_bit(dim, rows):
    """Each row's one score is its second value, which is 2^-30 of its first. The keys hide that first."""
    heads, mantissa = 16, 1 + 127 / 128
    sizes = 2.0 ** torch.randint(-70, 90, (1, rows, heads), device=DEVICE)
    sizes[0, 0, :2] = torch.tensor([0, 2.0**-20])
    q, k_cache = torch.zeros(1, rows, heads, dim, device=DEVICE), torch.zeros(1, 1, 1, dim, device=DEVICE)
    q[..., 0], q[..., -1], k_cache[..., -1] = -sizes * 2.0**30, sizes * mantissa, 1
    k_cache = k_cache.to(E4M3)
    _, lse = flash3.flash_attn_with_kvcache(q.bfloat16(), k_cache, k_cache, softmax_scale=1, return_lse=True)
    torch.testing.assert_close(lse, sizes.mT * mantissa, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("page", [4, 16, 128, 256])
def test_either_nan_byte_in_a_page_tail_changes_no_bit(page):
    call = scaled(decodes(13, 130), torch.bfloat16, page=page)
    expected, unused = check(call), bits(call.memory) == 0xFF
    for filler in (0x7F, 0):
        bits(call.memory)[unused] = filler
        assert_same_bits(run(call), expected)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_a_nan_in_use_is_not_taken_for_a_number(name):
    call = scaled(decodes(13, 130), torch.bfloat16)
    bits(call[name])[call.places(1, range(70, 71))[1]] = 0x7F
    out, _ = run(call)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()


@QUERIES
@pytest.mark.parametrize("splits", [0, 1])
def test_sums_over_a_long_context_keep_their_precision(dtype, splits):
    q = torch.zeros(1, 1, 1, 128, device=DEVICE).to(dtype)
    k_cache = randn(1, 256, 1, 128).to(E4M3)
    v_cache = torch.full(k_cache.shape, 1.125, device=DEVICE).to(E4M3)
    table = torch.zeros(1, 131072 // 256, dtype=torch.int32, device=DEVICE)
    out = flash3.flash_attn_with_kvcache(q, k_cache, v_cache, page_table=table, num_splits=splits)
    assert out.unique().tolist() == [1.125]


@QUERIES
@pytest.mark.parametrize("slot", [0, 2047])
def test_small_weights_are_not_flushed(dtype, slot):
    q, k_cache = torch.zeros(1, 1, 1, 128, device=DEVICE), torch.zeros(1, 2048, 1, 128, device=DEVICE)
    q[..., 0], k_cache[..., 0], k_cache[:, slot] = 1, -8, 0
    v_cache = torch.ones_like(k_cache)
    out = flash3.flash_attn_with_kvcache(q.to(dtype), k_cache.to(E4M3), v_cache.to(E4M3), softmax_scale=1)
    assert (out - 1).abs().max() <= 2**-7
