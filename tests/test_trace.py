"""`flash3 trace`: the log's reader, the files, and on Hopper the kernel's own marks."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import flash3
from flash3.hopper.trace import recording
from flash3.kernels.trace_format import PHASE_BITS, Phase
from flash3.profiling import command, tuning
from flash3.profiling.timeline import CLOCK_RANGE, Span, Timeline, label
from flash3.profiling.timeline_plot import COLOURS
from flash3.profiling.workloads import CASES
from tests.cases import dense
from tests.test_cli import invoke


def log_from(start):
    """Two loads of K, one of V, and two steps of one warpgroup."""
    step = [(0, Phase.WAIT_K), (10, Phase.QK), (20, Phase.QK), (40, Phase.SOFTMAX)]
    warps = [
        [(5, Phase.K_ISSUED), (8, Phase.K_ISSUED)],
        [(6, Phase.V_ISSUED)],
        [],
        [(9, Phase.K_LANDED), (30, Phase.V_LANDED), (50, Phase.K_LANDED)],
        [*step, *((cycle + 100, phase) for cycle, phase in step), (200, Phase.DONE)],
        *[[]] * 3,
    ]
    words = [[(start + cycle) % CLOCK_RANGE << PHASE_BITS | phase for cycle, phase in x] for x in warps]
    return [torch.tensor([*x, 0, 0]).int().tolist() for x in words]


@pytest.mark.parametrize("start", [0, 12345, CLOCK_RANGE // 2 - 7, CLOCK_RANGE - 3, CLOCK_RANGE - 70])
def test_marks_become_spans_wherever_the_clock_wraps(start):
    timeline = Timeline.of("title", log_from(start), stages=2)
    assert timeline.tracks == {
        "K stage 0": [Span("load K", 5, 9)],
        "K stage 1": [Span("load K", 8, 50)],
        "V stage 0": [Span("load V", 6, 30)],
        "V stage 1": [],
        "warpgroup 0": [
            Span(name, begin + shift, end + shift)
            for shift in (0, 100)
            for name, begin, end in (("wait K", 0, 10), ("QK", 10, 40), ("softmax", 40, 100))
        ],
    }
    assert timeline.steps == [0, 100, 200]
    assert timeline.sheet().rows == [["wait K", "10.0%"], ["QK", "30.0%"], ["softmax", "60.0%"]]


def test_every_phase_has_a_colour():
    assert {label(phase) for phase in Phase if phase < Phase.DONE} <= COLOURS.keys()


@pytest.mark.parametrize("window", [[], ["--first", "1", "--steps", "1"], ["--first", "99"]], ids=str)
def test_a_saved_trace_is_shown_and_drawn_again(tmp_path, window):
    timeline, path = Timeline.of("title", log_from(0), stages=2), tmp_path / "saved.json"
    timeline.save(path)
    assert Timeline.load(path) == timeline
    assert {event["ph"] for event in json.loads(path.read_text())["traceEvents"]} == {"M", "X"}
    assert "60.0%" in invoke("trace", "--load", str(path), *window).stdout
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "either a case"),
        ("decode-b1-s1024", "runs on a cache"),
        ("d64-s512 --output x.png", "must end in .json"),
        ("d64-s512 --precision fp4", "precision must be"),
        ("d64-s512 --tiling speed=11", "no field 'speed'"),
        ("d64-s512 --tiling pingpong=2", "takes True or False"),
        ("d64-s512 --tiling stages=16", "shared memory"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    result = invoke("trace", *arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr


def test_another_file_is_refused(tmp_path):
    (path := tmp_path / "other.json").write_text("[1]")
    assert "not a trace" in invoke("trace", "--load", str(path)).stderr


def test_another_device_is_refused(monkeypatch):
    monkeypatch.setattr(command, "has_hopper", lambda: False)
    assert "needs a Hopper GPU" in invoke("trace", "d64-s512").stderr


def test_every_dense_case_has_a_kernel_to_trace():
    for case in CASES.values():
        variant, tiling = tuning.default_of(case)
        assert bool(variant.features) == any(case.terms.labels), case.name
        replace(tiling, traced=True).check(variant)


@pytest.mark.hopper
@pytest.mark.parametrize("changes", [{}, {"specialised": False}], ids=str)
def test_a_traced_kernel_gives_the_same_bits_and_marks_every_step(changes):
    qkv, tiling = dense(1, 128, 1280, heads=1).qkv, flash3.Tiling(**changes)
    with recording() as logs:
        out = flash3.flash_attn_func(*qkv, tiling=replace(tiling, traced=True))
    assert torch.equal(out, flash3.flash_attn_func(*qkv, tiling=tiling))
    timeline = Timeline.of("", logs[0][0].tolist(), tiling.stages)
    assert [len(timeline.tracks[f"{x} stage {i}"]) for x in "KV" for i in (0, 1)] == [5] * 4
    for spans in timeline.consumers.values():
        assert sum(span.name == "wait K" for span in spans) == 10
        assert all(earlier.end == later.begin for earlier, later in pairwise(spans))


@pytest.mark.hopper
def test_a_full_log_spills_into_no_other():
    with recording() as logs:
        flash3.flash_attn_func(*dense(1, 9, 2**19, heads=1).qkv, tiling=flash3.Tiling(traced=True))
    consumers = logs[0][0, 4:]
    assert consumers[:4, -2].all()
    assert not consumers[:, -1].any()


@pytest.mark.hopper
def test_a_traced_tiling_needs_a_recording():
    with pytest.raises(ValueError, match="recording"):
        flash3.flash_attn_func(*dense(1, 9).qkv, tiling=flash3.Tiling(traced=True))


@pytest.mark.hopper
@pytest.mark.parametrize("options", [[], ["--precision", "fp8"]], ids=str)
def test_the_command(tmp_path, options):
    path = tmp_path / "trace.json"
    assert "softmax" in invoke("trace", "2,1024,8,128", "--output", str(path), *options).stdout
    assert len(Timeline.load(path).steps) > 8
    assert path.with_suffix(".png").exists()
