"""`flash3 io`. But for the last test, the GPU and ncu are simulated and every count of bytes is made up."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash3
from flash3 import dispatch
from flash3.profiling import capture, command, nsight, peers, tuning
from flash3.profiling.traffic import target
from flash3.profiling.traffic.model import FLASH3, STANDARD, Model
from flash3.profiling.traffic.report import size_label
from flash3.profiling.traffic.story import MARKER, METRICS, Kernel, Point, Story
from tests.bench import simulate_gpu
from tests.cases import forget_plans
from tests.test_cli import invoke
from tests.test_profile import ncu  # noqa: F401

MODEL = Model(dim=128, itemsize=2, tile_rows=192, sms=132)
KERNELS = {STANDARD: ["scale", "gemm", "softmax", "gemm"], FLASH3: ["flash3_forward_bf16_d128_0"]}


class Card:
    """Stands in for the GPU and for ncu. Each kernel reads N bytes from DRAM and 10 N from L2."""

    def __init__(self):
        self.rows, self.profiling, self.fits = [], False, lambda contender, tokens: True

    def launch(self, name, tokens=0):
        if self.profiling:
            self.rows.append([name, 1000, tokens, 7, 10 * tokens, 1])

    def build(self, contender):
        def attend(q, k, v):
            for name in KERNELS[contender]:
                self.launch(name, q.shape[1])
                if not self.fits(contender, q.shape[1]):
                    raise torch.OutOfMemoryError

        return lambda case, inputs: attend

    def ncu(self, arguments, variables):
        if "--import" in arguments:
            table = [[capture.NAME, *METRICS], ["", "ns", "byte", "byte", "byte", "sector"], *self.rows]
            return "\n".join(",".join(f'"{cell}"' for cell in row) for row in table)
        self.call = arguments, variables
        target.main(*arguments[arguments.index(target.__name__) + 1 :])
        Path(arguments[arguments.index("--export") + 1]).touch()
        return ""


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    simulate_gpu(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nsight, "_ncu", card.ncu)
    monkeypatch.setattr(target, "BUILDERS", {name: card.build(name) for name in KERNELS})
    forget_plans(monkeypatch)
    monkeypatch.setattr(dispatch, "is_hopper", lambda device: True)
    monkeypatch.setattr(torch.cuda.profiler, "start", lambda: setattr(card, "profiling", True))
    monkeypatch.setattr(torch.cuda.profiler, "stop", lambda: setattr(card, "profiling", False))
    for name, stand_in in {
        "current_device": lambda: 0,
        "empty_cache": lambda: None,
        "max_memory_allocated": lambda: 5000,
        "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=114),
        "_sleep": lambda cycles: card.launch(f"at::cuda::<unnamed>::{MARKER}(long)"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return card


def measured(*arguments):
    result = invoke("io", "--longest", "5000", "--json", "new/io.json", *arguments)
    assert result.exit_code == 0, result.stderr
    return result, Story.load(Path("new/io.json"))


def test_kernels_go_to_their_contender_and_length(card):
    result, story = measured()
    assert story.lengths == [1024, 2048, 4096]
    for contender, names in KERNELS.items():
        expected = {n: (len(names) * (n + 7), len(names) * (10 * n + 32), 5000) for n in story.lengths}
        assert story.series(contender) == expected
    assert "DRAM traffic 1k 4.12 kB 9.96 MB 1.03 kB 1.05 MB 4.0" in " ".join(result.stdout.split())
    assert Path("io.png").read_bytes().startswith(b"\x89PNG")


def test_ncu_is_asked_for_nothing_that_replays_or_recompiles(card):
    measured()
    arguments, variables = card.call
    assert arguments[arguments.index("--metrics") + 1] == ",".join(METRICS)
    assert ("--section" in arguments, variables) == (False, {})


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_tile_is_the_one_that_the_call_gets(card, dim):
    model = measured("--dim", str(dim))[1].model
    assert (model.dim, model.sms) == (dim, 114)
    case = target.one_head(4096, dim)
    explained = flash3.explain(*case.inputs()[:3], tiling=tuning.default_of(case)[1])
    assert f"a tile is {model.tile_rows} rows" in explained


@pytest.mark.parametrize("only_when_profiled", [False, True])
def test_running_out_of_memory_is_a_result(card, only_when_profiled):
    card.fits = lambda *point: point != (STANDARD, 2048) or (only_when_profiled and not card.profiling)
    result, story = measured()
    assert [found and found.dram for found in story.series(STANDARD).values()] == [4124, None, 16412]
    assert story.series(FLASH3)[2048].dram == 2055
    assert result.stdout.count("out of memory") == 3


def test_saved_figures_are_shown_again_without_a_gpu(card, monkeypatch):
    first, _ = measured("--markdown", "first.md")
    monkeypatch.setattr(command, "has_hopper", lambda: False)
    again = invoke("io", "--load", "new/io.json", "--markdown", "again.md", "--plot", "plots/io.svg")
    assert again.stdout == first.stdout
    assert Path("again.md").read_text() == Path("first.md").read_text()
    assert "| L2 traffic | 1k | 41.1 kB |" in Path("again.md").read_text()
    assert "Peak memory" in Path("plots/io.svg").read_text()
    assert "needs a Hopper GPU" in invoke("io").stderr


def test_without_matplotlib_there_is_still_a_table(card, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    assert "flash3[plot]" in measured()[0].stderr
    assert invoke("io", "--plot", "io.png").exit_code == 2


@pytest.mark.parametrize(
    ("names", "metrics", "message"),
    [
        ([MARKER, "a", "b"], METRICS, "each of 2 calls"),
        (["a", MARKER, "b", MARKER, "c"], METRICS, "each of 2 calls"),
        ([MARKER, "a", MARKER], METRICS, "no kernel of flash3 at 1024"),
        ([MARKER, "a", MARKER, "b"], METRICS[:-1], f"could not collect {METRICS[-1]}"),
    ],
)
def test_a_report_that_does_not_match_the_calls_is_refused(names, metrics, message):
    story = Story("", MODEL, [Point(name, 1024, 1) for name in KERNELS])
    with pytest.raises(ValueError, match=message):
        story.with_kernels([capture.Launch(name, dict.fromkeys(metrics, 1)) for name in names])


def test_a_missing_ncu_or_permission_is_explained(ncu, monkeypatch):  # noqa: F811
    monkeypatch.setattr(command, "has_hopper", lambda: True)
    monkeypatch.setenv("FLASH3_LINE_INFO", "0")  # which the stand-in records
    monkeypatch.setenv("NCU_SAYS", "==ERROR== ERR_NVGPUCTRPERM")
    assert nsight.NO_PERMISSION in invoke("io").stderr
    ncu.unlink()
    result = invoke("io")
    assert (result.exit_code, "Install Nsight Compute" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "arguments", ["--longest 1000", "--dim 100", "--dim 512", "--plot io.txt", "--load io.json --dim 64"]
)
def test_bad_arguments_are_refused(card, arguments):
    Story("", MODEL, [Point(FLASH3, 1024, 1, [Kernel("a", 1, 1)])]).save(Path("io.json"))
    assert invoke("io", *arguments.split()).exit_code == 2


@pytest.mark.parametrize(
    "change",
    [
        {"points": []},
        {"points": [{"contender": "fa2", "tokens": 1024, "peak_bytes": 1, "kernels": []}]},
        {"model": vars(MODEL) | {"sms": 0}},
        {"model": None},
    ],
)
def test_a_foreign_file_is_refused(tmp_path, change):
    path = tmp_path / "io.json"
    Story("", MODEL, [Point(FLASH3, 1024, None)]).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match="was not written by"):
        Story.load(path)


def test_the_model_counts_whole_passes_and_tends_to_the_papers():
    operand = 2 * 1024 * 128
    assert MODEL.predict(FLASH3, 1024) == ((2 + 2) * operand, (2 + 2 * 6) * operand, operand)
    n = 2**30
    for held, size in zip((132 * 192 * 128, 192 * 128), MODEL.predict(FLASH3, n)[:2], strict=True):
        assert size / 2 == pytest.approx(2 * n**2 * 128**2 / held, rel=1e-3)


class Moved(TorchDispatchMode):
    """Adds up the operands and results of every operator that is not a view."""

    total = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "view" not in func.__name__:
            self.total += sum(x.nbytes for x in (*args, result) if isinstance(x, torch.Tensor))
        return result


def test_the_model_of_standard_attention_counts_what_its_operators_touch():
    case = target.one_head(2**17, 128)
    inputs = replace(case, lengths=(1,)).inputs("cpu")
    q, k, v = torch.empty(3, 1, 2**17, 1, 128, dtype=case.dtype, device="meta")
    attend = target.BUILDERS[STANDARD](case, inputs)
    with Moved() as moved:
        attend(q, k, v)
    assert moved.total == MODEL.predict(STANDARD, 2**17).dram
    with pytest.raises(peers.UnsupportedError):
        peers.standard(case, inputs)


@pytest.mark.parametrize(
    ("size", "label"), [(0, "0 B"), (999_600, "1 MB"), (262_144, "262 kB"), (1.3757e11, "138 GB")]
)
def test_sizes_have_three_digits(size, label):
    assert size_label(size) == label


@pytest.mark.hopper
@pytest.mark.large
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs ncu")
def test_real_counters_agree_with_the_model(monkeypatch, tmp_path, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)
    saved = tmp_path / "io.json"
    result = invoke("io", "--longest", "8192", "--json", str(saved), "--plot", str(tmp_path / "io.png"))
    if nsight.NO_PERMISSION in result.stderr or "resource was unavailable" in result.stderr:
        pytest.skip("the GPU's counters are forbidden or in use")
    assert result.exit_code == 0, result.stderr
    story = Story.load(saved)
    # Other processes on the card add to the counts, so traffic is bounded from below only.
    for contender in KERNELS:
        found, model = story.series(contender)[8192], story.model.predict(contender, 8192)
        assert found.l2 > 0.9 * model.l2
        assert found.peak == pytest.approx(model.peak, rel=0.5)
