"""The awkward inputs of other files, through the backward sweep that otherwise only long sequences take.

That sweep sums dq in a workspace, so it has offsets and uninitialised memory of its own to get wrong.
"""

# The imported tests are collected again here, where they get this module's marks and fixtures.
# ruff: noqa: F401

import math
from dataclasses import replace

import pytest

from tests.cases import check, packed, ragged, run, verify
from tests.test_isolation import test_an_earlier_call_leaves_nothing_behind
from tests.test_masks import test_keys_that_no_row_sees, test_rows_that_see_no_key
from tests.test_numerics import (
    test_an_lse_far_below_zero,
    test_any_finite_scale,
    test_gradients_under_a_huge_lse,
    test_inputs_above_unit_variance,
)
from tests.test_sizes import (
    test_more_sequences_or_heads_than_a_grid_axis,
    test_offsets_past_32_bits,
    test_tiny_sequences_whose_tiles_would_pass_two_billion_elements,
)
from tests.test_strides import test_broadcast_inputs, test_dout_from_a_sum
from tests.test_varlen import (
    test_a_sequence_without_keys,
    test_empty_sequences_beside_a_long_one,
    test_rows_outside_every_sequence,
    test_sequences_that_fill_whole_tiles,
)

pytestmark = [pytest.mark.backward, pytest.mark.usefixtures("fused")]


@pytest.fixture
def grad():
    return True


@pytest.mark.parametrize("dim", [64, 128])
def test_keys_without_queries(dim):
    results = check(ragged(packed([0, 70, 0]), packed([130, 70, 100]), heads=4, heads_kv=1, dim=dim), True)
    assert not any(results[name][:130].any() or results[name][200:].any() for name in ("dk", "dv"))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("sizes", [[70, 130, 61], [3, 2, 5]], ids=str)
def test_a_broken_sequence_spares_its_neighbours(sizes, dim):
    case, broken = ragged(packed(sizes), heads=4, heads_kv=2, dim=dim), slice(sizes[0], sum(sizes[:2]))
    for x in (*case.qkv, case.dout):
        x[broken] = math.nan
    results = run(case, True)
    for name, x in results.items():
        (x.mT if name == "lse" else x)[broken] = -math.inf if name == "lse" else 0
    verify(replace(case, spans_q=case.spans_q[::2], spans_k=case.spans_k[::2]), results)
