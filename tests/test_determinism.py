"""The same inputs give the same bits."""

import pytest
import torch

import flash3
from flash3 import dispatch
from tests.cases import DEVICE, GPU, check, compute, dense, forget_plans, packed, ragged

SCALE = 4 if GPU else 1  # on a GPU, enough blocks of keys to arrive in different orders
SCENARIOS = {
    "full": (lambda **dims: dense(2, 256 * SCALE, heads=3, **dims), {}),
    "causal mqa": (lambda **dims: dense(1, 300 * SCALE, heads=5, heads_kv=1, **dims), {"causal": True}),
    "window gqa": (
        lambda **dims: dense(2, 256 * SCALE, heads=8, heads_kv=2, **dims),
        {"window_size": (100, 0)},
    ),
    "ragged": (
        lambda **dims: ragged(packed([220 * SCALE, 0, 33, 150]), packed([250 * SCALE, 7, 0, 150]), **dims),
        {"causal": True},
    ),
}


def largest_changes(expected, repeats):
    """By name, how far any repeat strays from the expected results. Waits for the GPU only at the end."""
    worst = {name: torch.zeros_like(x) for name, x in expected.items()}
    for results in repeats:
        for name, x in results.items():
            worst[name] = worst[name].maximum((x - expected[name]).abs().where(x != expected[name], 0))
    return {name: x.max().item() for name, x in worst.items()}


@pytest.mark.large
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("dim", [64, 128, 192, 256] if GPU else [64])
def test_repeats_give_the_same_bits(grad, dim, scenario):
    build, mask = SCENARIOS[scenario]
    case = build(dim=dim)
    expected = check(case, grad, deterministic=True, **mask)
    repeats = (compute(case, grad, deterministic=grad, **mask) for _ in range(100 if GPU else 2))
    assert largest_changes(expected, repeats) == dict.fromkeys(expected, 0)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("fused")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_thousand_repeats_beside_a_busy_stream(grad, deterministic):
    case = ragged(packed([900, 0, 33, 150, 520] * 3), heads=8, heads_kv=2, dim=128)
    options = {"causal": True, "deterministic": deterministic}
    expected = check(case, grad, **options)
    rival, work = torch.cuda.Stream(), torch.ones(1024, 16384, dtype=torch.bfloat16, device=DEVICE)
    rival.wait_stream(torch.cuda.current_stream())

    def repeats():
        for step in range(1000):
            with torch.cuda.stream(rival):
                work[: 128 * (1 + step % 8)] @ work.T  # takes a varying share of the SMs
            yield compute(case, grad, **options)

    changes = largest_changes(expected, repeats())
    rival.synchronize()
    for name, change in changes.items():
        exact = deterministic or name in ("out", "lse")
        assert change <= (0 if exact else 2**-7 * expected[name].abs().max()), name


@pytest.mark.backward
def test_torchs_switch_is_read_when_the_backward_pass_runs(monkeypatch):
    case = dense(1, 70)
    out = flash3.flash_attn_func(case.q.requires_grad_(), case.k, case.v)
    forget_plans(monkeypatch)
    torch.use_deterministic_algorithms(True)
    try:
        out.backward(case.dout)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [plan.problem.deterministic for plan in dispatch._plans.values()] == [True]
