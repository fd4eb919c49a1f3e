"""Random combinations of a cache's features. `--hypothesis-profile thorough` tries many more."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.serving import E4M3, LONG, STORAGE, Request, build, check, descales
from tests.test_properties import lengths, masks

queries = st.one_of(st.just(1), st.integers(0, 9), lengths)
cached = st.one_of(lengths, lengths, st.integers(400, LONG // 3))


@st.composite
def calls(draw, appends):
    new, leftpad = (
        queries if appends else st.just(0),
        draw(st.sampled_from([st.just(0), st.integers(0, 140)])),
    )
    requests = draw(st.lists(st.builds(Request, queries, cached, new, leftpad), min_size=1, max_size=6))
    heads_kv = draw(st.integers(1, 3))
    options = {
        "page": st.sampled_from([None, 1, 5, 16, 48, 64, 256]),
        "storage": st.sampled_from(list(STORAGE)),
        "indexed": st.booleans(),
        "pack": st.booleans(),
        "heads": st.sampled_from([heads_kv * group for group in (1, 2, 4, 7)]),
        "dim": st.sampled_from([64, 128]),
        "num_splits": st.sampled_from([0, 0, 1, 2, 5]),
        "deterministic": st.sampled_from([False, False, True]),
        "rotary": st.sampled_from([None, 16, 64] if any(r.new for r in requests) else [None]),
        "rotary_interleaved": st.booleans(),
    }
    return requests, draw(st.fixed_dictionaries(options)) | draw(masks) | {"heads_kv": heads_kv}


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize("appends", [False, True])
@given(data=st.data())
def test_calls_on_a_cache_match_the_reference(appends, cache_dtype, data):
    torch.manual_seed(0)
    requests, options = data.draw(calls(appends))
    if cache_dtype == E4M3:
        options |= descales(*"kv", batch=len(requests), heads_kv=options["heads_kv"])
    check(build(requests, cache_dtype=cache_dtype, **options))
