"""Which path a call takes, and how little it does on the way."""

import pytest
import torch

import flash3
from flash3 import dispatch
from flash3.problem import Gradients
from tests.cases import HOPPER, PoisonedMemory, attend, dense, forget_plans, int32, packed, ragged


class Recorder:
    """A path that computes nothing and remembers what it was asked."""

    def __init__(self):
        self.problems, self.need_lse, self.dlse = [], [], []

    def build(self, problem):
        self.problems.append(problem)
        return self

    def forward(self, q, k, v, lengths, out, need_lse):
        self.need_lse.append(need_lse)
        return q.clone(), q.new_zeros(self.problems[-1].lse_shape) if need_lse else None

    def backward(self, dout, q, k, v, out, lse, dlse, lengths, terms, need_dbias):
        self.dlse.append(dlse)
        return Gradients(q, k, v, None, lse)


@pytest.fixture
def path(monkeypatch):
    recorder = Recorder()
    forget_plans(monkeypatch)
    monkeypatch.setattr(dispatch, "_choose_path", recorder.build)
    return recorder


def test_new_values_and_hints_reuse_the_plan(path):
    for sizes in ([70, 130], [1, 199], [200, 0]):
        case = ragged(packed(sizes))
        attend(*case.qkv, case.lengths, max_seqlen_q=int32(max(sizes)), window_size=[5, 0])
    assert len(path.problems) == 1


def test_the_plan_cache_is_bounded(path, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PLANS", 3)
    for rows in range(10):
        flash3.flash_attn_func(*dense(1, rows).qkv)
        assert 1 <= len(dispatch._plans) <= 3


def test_the_lse_and_its_gradient_exist_only_when_needed(path):
    q, k, v = dense(1, 9).qkv
    flash3.flash_attn_func(q, k, v)
    flash3.flash_attn_func(q, k, v, return_lse=True)
    flash3.flash_attn_func(q.requires_grad_(), k, v).sum().backward()
    assert (path.need_lse, path.dlse) == ([False, True, True], [None])


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, (None, None)),
        ({"causal": True, "window_size": (4, 4)}, (4, 0)),
        ({"window_size": (18, 8)}, (18, 8)),
        ({"window_size": (19, 9)}, (None, None)),
        ({"window_size": (2**70, -5)}, (None, None)),
    ],
)
def test_a_side_that_hides_nothing_is_dropped(path, options, window):
    flash3.flash_attn_func(*dense(1, 10, 20).qkv, **options)
    assert path.problems[0].window == window


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_explain_names_the_path(dtype):
    case = ragged(packed([70, 30]), dtype=dtype)
    reason, *tiling = flash3.explain(*case.qkv, **case.lengths, causal=True).splitlines()
    assert reason.startswith("Hopper path" if HOPPER and dtype.itemsize == 2 else "Portable path")
    assert tiling


def test_explain_runs_no_operator():
    class NoOperators(PoisonedMemory):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            pytest.fail(f"{func} ran")

    q, k, v = ragged(packed([70, 31])).qkv
    cu_seqlens = torch.tensor([0, 70, 101])
    with NoOperators():
        assert flash3.explain(q, k, v, cu_seqlens_q=cu_seqlens)


@pytest.mark.hopper
def test_hopper_refuses_rather_than_falls_back():
    with pytest.raises(ValueError, match="256"):
        flash3.flash_attn_func(*dense(1, 9, dim=264).qkv)
