"""Random combinations of features. `--hypothesis-profile thorough` tries many more."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.cases import check, dense, packed, padded, ragged

near_a_tile = st.builds(int.__add__, st.sampled_from([64, 128, 192, 256]), st.integers(-1, 1))
lengths = st.one_of(st.integers(0, 9), near_a_tile, st.integers(10, 400))
sides = st.one_of(st.none(), st.integers(0, 3), st.integers(4, 300))
masks = st.fixed_dictionaries({"causal": st.booleans(), "window_size": st.tuples(sides, sides)})
gaps = st.sampled_from([0, 1, 70])


@st.composite
def heads(draw):
    heads_kv, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 5]))
    return {"heads": heads_kv * group, "heads_kv": heads_kv, "dim": draw(st.sampled_from([64, 128]))}


@st.composite
def layouts(draw, batch):
    used = [draw(lengths) for _ in range(batch)]
    kind = draw(st.sampled_from(["packed", "packed with gaps", "padded"]))
    if kind == "padded":
        return padded(used, max(used) + draw(gaps))
    if kind == "packed":
        return packed(used, before=draw(gaps), after=draw(gaps))
    return packed([size + draw(gaps) for size in used], used)


layout_pairs = st.integers(1, 5).flatmap(lambda batch: st.tuples(layouts(batch), layouts(batch)))


@given(rows_q=lengths, rows_k=lengths, sizes=heads(), mask=masks, deterministic=st.booleans())
def test_dense_calls_match_the_reference(grad, rows_q, rows_k, sizes, mask, deterministic):
    torch.manual_seed(0)
    check(dense(2, rows_q, rows_k, **sizes), grad, deterministic=deterministic, slack=2, **mask)


@given(rows=layout_pairs, sizes=heads(), mask=masks, deterministic=st.booleans(), dlse=st.booleans())
def test_ragged_calls_match_the_reference(grad, rows, sizes, mask, deterministic, dlse):
    torch.manual_seed(0)
    case = ragged(*rows, **sizes)
    check(case.with_dlse() if dlse else case, grad, deterministic=deterministic, slack=2, **mask)
