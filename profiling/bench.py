"""The `flash3 bench` command."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from flash3.profiling import latency
from flash3.profiling.command import make_folders, need_matplotlib
from flash3.profiling.contest import contest
from flash3.profiling.drawn import COUNT, DRAWN, SEED
from flash3.profiling.peers import lineup
from flash3.profiling.report import markdown, one_line, show
from flash3.profiling.results import TRANSFORMERS, Report
from flash3.profiling.saved import this_machine
from flash3.profiling.selection import COMPARISONS, Job, jobs_of, parse_shape, select, underlying_jobs
from flash3.profiling.serving.contest import cache_contest
from flash3.profiling.warming import warm_caches
from flash3.profiling.workloads import Case, Direction
from flash3.terminal import Passes, checking_arguments, failure, progress_columns


@dataclass(frozen=True)
class Plan:
    """What one run measures."""

    jobs: Sequence[Job]
    peers: Sequence[str]
    workers: int
    host: bool
    first_calls: Sequence[Direction]
    comparisons: Sequence[str]
    sustained: bool = False

    def __post_init__(self) -> None:
        lineup(*self.peers)  # refuses unknown and missing peers
        if TRANSFORMERS in self.comparisons and not find_spec("transformers"):
            raise ValueError("the group transformers needs that package: pip install 'flash3[models]'")
        others = [*(case.name for case, _ in self.jobs if not isinstance(case, Case)), *self.comparisons]
        if self.sustained and (others or not self.jobs):
            cause = f"it does not apply to {others[0]}" if others else "none was given"
            raise ValueError(f"--sustained is for cases of attention with no KV cache, and {cause}")


def bench(
    cases: Annotated[
        list[str] | None,
        Argument(
            help="Groups (long, short, model, varlen, masked, flex, 8bit, decode, serving), cases or "
            "patterns; else all. The groups drawn, interfaces and transformers run only when named."
        ),
    ] = None,
    passes: Annotated[Passes, Option("--pass", help="Which pass to time.")] = Passes.FORWARD,
    peers: Annotated[str, Option(help="Comma-separated, such as fa4,cudnn or default,flex.")] = "default",
    shape: Annotated[list[str] | None, Option(help="Your own B,S,H,D; H may be H/Hkv and D D/Dv.")] = None,
    causal: Annotated[bool, Option("--causal", help="Make each --shape causal.")] = False,
    window: Annotated[tuple[int, int], Option(min=-1, help="Each --shape's left and right window.")] = (
        -1,
        -1,
    ),
    fp16: Annotated[bool, Option("--fp16", help="Use FP16 inputs instead of BF16.")] = False,
    seed: Annotated[int, Option(min=0, help="Decides the shapes of the group drawn.")] = SEED,
    count: Annotated[int, Option(min=1, help="How many shapes the group drawn has.")] = COUNT,
    sustained: Annotated[bool, Option("--sustained", help="Time each after a second of load.")] = False,
    host: Annotated[bool, Option("--host", help="Measure the host time of a small call.")] = False,
    first_call: Annotated[bool, Option("--first-call", help="Measure compiling and cache loading.")] = False,
    warm: Annotated[int, Option(min=0, help="First compile flash3, FA4 and Flex in N processes.")] = 0,
    load: Annotated[
        list[Path] | None, Option(exists=True, dir_okay=False, help="Report saved results; needs no GPU.")
    ] = None,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the results as they come.")] = None,
    tables: Annotated[Path | None, Option("--markdown", dir_okay=False, help="Save the tables.")] = None,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Save a bar chart.")] = None,
    overview: Annotated[Path | None, Option(dir_okay=False, help="Save a small chart of all ratios.")] = None,
) -> None:
    """Time flash3 beside standard attention and every installed peer."""
    directions = list(Direction) if passes == Passes.BOTH else [Direction(passes)]
    with checking_arguments():
        if not shape and (causal or window != (-1, -1)):
            raise ValueError("--causal and --window describe a --shape, and none was given")
        if load and (cases or shape or host or first_call or sustained):
            raise ValueError("--load reports saved results and measures nothing")
        patterns = cases or ([] if shape or host or first_call else ["*"])
        if DRAWN not in patterns and (seed, count) != (SEED, COUNT):
            raise ValueError("--seed and --count describe the group drawn, which was not named")
        comparisons = [group for group in COMPARISONS if group in patterns]
        chosen = select(
            *(pattern for pattern in patterns if pattern not in comparisons), seed=seed, count=count
        )
        chosen += [replace(parse_shape(text), causal=causal, window=window) for text in shape or []]
        jobs = jobs_of(chosen, directions, fp16)
        named = list(filter(None, peers.split(",")))
        plan = Plan(jobs, named, warm, host, directions if first_call else [], comparisons, sustained)
        saved = reduce(Report.merge, map(Report.load, load)) if load else None
    if plot or overview:
        need_matplotlib("bench")
    make_folders(json, tables, plot, overview)
    report = saved or _measure(plan, json)
    _publish(report, json, tables)
    _draw(report, plot, overview)
    if any(result.failed for result in report.results) or any(each.failed for each in report.comparisons):
        raise typer.Exit(1)


def _measure(plan: Plan, json: Path | None) -> Report:
    if not torch.cuda.is_available():
        raise failure("flash3 bench needs a CUDA GPU, and PyTorch finds none. Try `flash3 demo`.")
    report = Report(f"{this_machine()}, cuDNN {torch.backends.cudnn.version()}")
    console = Console(stderr=True)
    # No refresh thread: it would compete with the timed launches for the interpreter.
    with Progress(*progress_columns(), console=console, transient=True, auto_refresh=False) as progress:
        for _ in _steps(plan, report, progress):
            if json:
                report.save(json)
    return report


def _steps(plan: Plan, report: Report, progress: Progress) -> Iterator[None]:
    """Fills the report, and yields each time that it grows."""
    task = progress.add_task("starting", total=None)

    def announce(description: str, done: int, total: int) -> None:
        progress.update(task, description=description, completed=done, total=total, refresh=True)

    for jobs, peers in ((plan.jobs, plan.peers), (underlying_jobs(plan.comparisons), ())):
        if plan.workers and jobs:
            for done, total in warm_caches(jobs, peers, plan.workers):
                announce("compiling", done, total)
    for done, (case, direction) in enumerate(plan.jobs):
        announce(f"{direction} {case.name}", done, len(plan.jobs))
        names = lineup(*plan.peers, group=case.group)
        if isinstance(case, Case):
            report.results.append(contest(case, direction, names, plan.sustained))
        else:
            report.results.append(cache_contest(case, names))
        progress.console.print(one_line(report.results[-1]), highlight=False, soft_wrap=True)
        yield
    for group in plan.comparisons:
        announce(group, 0, 1)
        for comparison in COMPARISONS[group]():
            report.comparisons.append(comparison)
            yield
    if plan.host:
        announce("host time", 0, 1)
        report.host_us = latency.host_times(lineup(*plan.peers))
        yield
    if plan.first_calls:
        announce("first call", 0, 1)
        report.first_call_s = latency.first_call_times(plan.first_calls)
        yield


def _publish(report: Report, json: Path | None, tables: Path | None) -> None:
    show(report)
    if json:
        report.save(json)
    if tables:
        tables.write_text(markdown(report), encoding="utf-8")


def _draw(report: Report, bars: Path | None, overview: Path | None) -> None:
    if report.results and (bars or overview):
        from flash3.profiling.plot import plot, plot_overview

        for draw, path in ((plot, bars), (plot_overview, overview)):
            if path:
                draw(report, path)
