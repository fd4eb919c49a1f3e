"""8-bit attention over shapes, layouts, masks and recipes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flash3 import Recipe
from tests.cases import DEVICE, GPU, assert_same_bits, dense, full, packed, padded, ragged, run
from tests.eight_bit import JUDGES, MODES, PRECISIONS, check, prepare
from tests.test_properties import heads, layout_pairs, masks

SWITCHED = [
    Recipe(scales="head", rotate=False),
    Recipe(scales="head", centre=True),
    Recipe("int8", rotate=False),
    Recipe("int8", "head", centre=True),
]
LAYOUTS = {
    "packed": (packed([70, 0, 300, 1, 129], before=3, after=5),),
    "packed with seqused": (packed([90, 200, 40], [70, 200, 0]), packed([300, 140, 9], [257, 128, 9])),
    "padded": (padded([130, 0, 7], 140), padded([300, 50, 0], 300)),
    "packed queries": (packed([1, 150, 30]), padded([290, 131, 5], 300)),
    "packed keys": (full(3, 70), packed([131, 0, 260], before=1)),
}


@JUDGES
@MODES
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("rows_q", "rows_k", "dim"), [(128, 128, 64), (200, 513, 128), (385, 129, 64), (1, 700, 128)]
)
def test_dense(judge, mode, causal, rows_q, rows_k, dim):
    check(dense(2, rows_q, rows_k, heads=8 if rows_q == 1 else 2, dim=dim), mode, judge, causal=causal)


@JUDGES
@MODES
@pytest.mark.parametrize("window", [(0, 0), (70, 0), (130, 45), (None, 200), (200, None)], ids=str)
def test_windows(judge, mode, window):
    check(dense(1, 400, 530), mode, judge, window_size=window)


@JUDGES
@MODES
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window_size": (100, 20)}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged(judge, mode, layout, mask):
    check(ragged(*LAYOUTS[layout], heads=4, heads_kv=2), mode, judge, **mask)


@JUDGES
@MODES
@pytest.mark.parametrize(("heads", "heads_kv"), [(8, 1), (6, 2), (7, 1)])
def test_grouped_heads(judge, mode, heads, heads_kv):
    case = ragged(packed([150, 3, 70]), packed([150, 260, 90]), heads=heads, heads_kv=heads_kv, dim=128)
    check(case, mode, judge, causal=True)


@JUDGES
@pytest.mark.parametrize(
    ("dim", "dim_v", "mode"),
    [
        (8, 8, "fp8"),
        (8, 8, "e4m3"),
        (72, 72, "int8"),
        (72, 72, "e4m3"),
        (96, 96, "fp8"),
        (192, 128, "int8"),
        (192, 128, "e4m3"),
        (256, 256, "fp8"),
        (256, 256, "int8"),
        (256, 256, "e4m3"),
    ],
)
def test_head_dims(judge, mode, dim, dim_v):
    case = ragged(packed([200, 70]), packed([390, 70]), dim=dim, dim_v=dim_v)
    check(case, mode, judge, slack=1.5 if dim == 8 else 1, causal=True)


@JUDGES
@pytest.mark.parametrize("recipe", SWITCHED, ids=str)
def test_every_switch(judge, recipe, grad):
    check(ragged(*LAYOUTS["packed"], heads=4, heads_kv=2).with_dlse(), recipe, judge, grad, causal=True)


@JUDGES
def test_float16(judge, grad):
    check(dense(2, 150, 300, dtype=torch.float16), "int8", judge, grad, causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_inputs_are_simulated(dtype, grad):
    check(ragged(*LAYOUTS["packed keys"], dtype=dtype).with_dlse(), "int8", grad=grad)


@JUDGES
@MODES
@pytest.mark.parametrize("scale", [0.0, -0.125])
def test_zero_and_negative_scales(judge, mode, scale):
    check(dense(1, 150, 300), mode, judge, softmax_scale=scale, causal=True)


@MODES
@pytest.mark.parametrize(
    "rows",
    [
        (full(0, 5),),
        (full(2, 0), full(2, 5)),
        (full(2, 5), full(2, 0)),
        (packed([], after=4),),
        (packed([0, 0]),),
    ],
)
def test_nothing_to_attend_to(mode, rows, grad):
    results = check(ragged(*rows), mode, grad=grad and mode != "e4m3")
    assert results["lse"].isneginf().all()


@MODES
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.stack((x, x, x), 2)[:, :, 1],
        lambda x: torch.stack((x, x), -1)[..., 0],
        lambda x: torch.cat((x[..., :3], x), -1)[..., 3:],
    ],
    ids=["heads first", "fused", "strided columns", "misaligned"],
)
def test_strides_change_no_bit(mode, view):
    case, selection, _ = prepare(dense(2, 70, 200, heads=4, heads_kv=2), mode)
    strided = case.map(lambda x: view(x.view(torch.uint8)).view(x.dtype) if x.itemsize == 1 else view(x))
    assert_same_bits(run(strided, False, **selection), run(case, False, **selection))


@MODES
def test_keys_expanded_over_the_batch(mode):
    case, selection, _ = prepare(dense(3, 70, 200), mode)
    shared = replace(case, k=case.k[:1].expand_as(case.k), v=case.v[:1].expand_as(case.v))
    copied = shared.map(torch.Tensor.contiguous)
    assert_same_bits(run(shared, False, **selection), run(copied, False, **selection))


@JUDGES
@pytest.mark.parametrize("names", ["q", "k", "v", "qkv", ""])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.repeat(3, 1),
        lambda x: x.expand(3, 2),
        lambda x: x[0],
        lambda x: x[0, 0].cpu(),
        lambda x: x.new_tensor([[0.5], [-1], [0]]),
        lambda x: x.new_tensor([[-0.5, 1, 0.25], [1, -1, -0.5]]).T,
    ],
    ids=["plain", "stride 0", "by head", "host scalar", "by sequence", "negative"],
)
def test_descales(judge, names, form):
    sizes = {"q": [[0.5, 4.0]], "k": [[0.5, 0.25 if "q" in names else 2]], "v": [[0.5, 4.0]]}
    descales = {f"{name}_descale": form(torch.tensor(sizes[name], device=DEVICE)) for name in names}
    case = ragged(packed([70, 9, 40]), packed([140, 30, 200]), heads=4, heads_kv=2)
    check(case, "e4m3", judge, descales=descales)


@pytest.mark.parametrize("mode", ["fp8", "int8", "e4m3", SWITCHED[-1]], ids=str)
@pytest.mark.parametrize(
    "layout", [packed([70, 150, 30]), padded([70, 150, 30], 150)], ids=["packed", "padded"]
)
@pytest.mark.parametrize("value", [400, torch.nan])
def test_a_sequence_is_untouched_by_its_neighbours(mode, layout, value, grad):
    grad = grad and mode != "e4m3"
    case = ragged(layout, heads=4, heads_kv=2)
    first, rows = layout.spans[1]

    def own_rows(x):
        return x.flatten(0, -3)[first : first + rows]

    def spoil(x):
        spoilt = torch.full_like(x, value)
        own_rows(spoilt).copy_(own_rows(x))
        return spoilt

    def own_results(case):
        case, selection, _ = prepare(case, mode, descales={})
        results = run(case, grad, deterministic=True, **selection)
        return {name: own_rows(x.mT[..., None] if name == "lse" else x) for name, x in results.items()}

    assert_same_bits(own_results(case.map(spoil)), own_results(case))


@MODES
@pytest.mark.parametrize(("rows_q", "rows_k"), [(9, 9), (1001, 503)])
def test_an_earlier_call_leaves_nothing_behind(mode, rows_q, rows_k):
    case, selection, _ = prepare(dense(1, rows_q, rows_k, dim=128), mode)
    expected = run(case, False, **selection)
    broken = dense(40 if GPU else 1, 512, heads=4, dim=128).map(lambda x: x.fill_(torch.nan))
    broken, its_selection, _ = prepare(broken, mode)
    run(broken, False, **its_selection)  # on a GPU, through every SM's shared memory
    assert_same_bits(run(case, False, **selection), expected)


@pytest.mark.large
@pytest.mark.parametrize("mode", ["int8", "e4m3"])
@pytest.mark.parametrize("axis", [0, 2], ids=["sequences", "heads"])
def test_more_sequences_or_heads_than_a_grid_axis(mode, axis):
    """All are copies of one, so all must give its bits."""
    one, selection, _ = prepare(dense(1, 2, heads=1), mode, descales={})
    count = 65540 if GPU else 70
    many = one.map(lambda x: x.view(torch.uint8).repeat_interleave(count, axis).view(x.dtype))
    out = run(many, False, **selection)["out"]
    assert torch.equal(out, run(one, False, **selection)["out"].expand_as(out))


@pytest.mark.large
@MODES
def test_offsets_past_32_bits(mode):
    """On a CPU, memory that is never touched is never committed."""
    case, selection, _ = prepare(dense(3, 16, heads=1, dim=128), mode)
    storage = torch.empty(2**32 + 2**15, dtype=torch.uint8, device=DEVICE).view(case.q.dtype)
    strides = 2**31 // case.q.itemsize, 128, 128, 1
    q, k, v = (storage.as_strided(x.shape, strides, 4096 * i).copy_(x) for i, x in enumerate(case.qkv))
    assert_same_bits(run(replace(case, q=q, k=k, v=v), False, **selection), run(case, False, **selection))


@PRECISIONS
def test_calls_repeat_bit_for_bit(mode, grad):
    case, options = dense(2, 300), {"precision": mode, "causal": True, "deterministic": True}
    assert_same_bits(run(case, grad, **options), run(case, grad, **options))


@given(rows=layout_pairs, sizes=heads(), mask=masks, mode=st.sampled_from(["fp8", "int8", "e4m3"]))
def test_random_calls_match_the_reference(grad, rows, sizes, mask, mode):
    torch.manual_seed(0)
    check(
        ragged(*rows, **sizes).with_dlse(), mode, grad=grad and mode != "e4m3", slack=1.5, floor=0.02, **mask
    )
