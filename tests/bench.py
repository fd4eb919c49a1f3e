"""Runs the benchmark without a GPU."""

import torch
import typer
from typer.testing import CliRunner

from flash3.profiling import continuous, timing
from flash3.profiling.bench import bench
from flash3.profiling.serving import contest
from flash3.profiling.serving.graph import Graph
from flash3.profiling.serving.workloads import CacheCase
from flash3.profiling.workloads import Case


def run_bench(*arguments):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(bench)
    return CliRunner().invoke(app, [str(argument) for argument in arguments])


def simulate_gpu(monkeypatch):
    """Inputs stay on the CPU, and every call or replay takes 100 us."""
    for kind in (Case, CacheCase):
        monkeypatch.setattr(kind, "inputs", lambda case, _="", inputs=kind.inputs: inputs(case, "cpu"))
    monkeypatch.setattr(contest, "capture", _capture)
    monkeypatch.setattr(timing, "_sample", lambda call, repeats, sleep_us: timing.Cost(gpu=100, host=10))
    monkeypatch.setattr(continuous, "_each_us", lambda calls: [100] * len(calls))
    constants = {"is_available": True, "get_device_name": "a simulated GPU"}
    for name in ("synchronize", "reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        constants[name] = 0
    for name, value in constants.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)


def _capture(launch):
    outputs = launch()

    def replay():
        for output, new in zip(outputs, launch(), strict=True):
            output.copy_(new)

    return Graph(replay, outputs)
