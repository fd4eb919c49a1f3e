"""Compiles the contenders' kernels in parallel, before anything is timed."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

import torch

from flash3.profiling.contest import bind
from flash3.profiling.peers import CONTENDERS, entrants
from flash3.profiling.selection import Job
from flash3.profiling.serving.peers import FORMS, cache_entrants
from flash3.profiling.serving.workloads import CacheCase
from flash3.profiling.workloads import Case, Direction


def warm_caches(jobs: Sequence[Job], names: Sequence[str], workers: int) -> Iterator[tuple[int, int]]:
    """Fills the contenders' disk caches in parallel, and yields (done, total) as it goes.

    Failures are left for the contest to meet and report.
    """
    # In lineup order, so that no worker compiles flash3 after a peer has had the chance to patch the DSL.
    tasks = [
        task for name in names if CONTENDERS[name].disk_cache for job in jobs for task in _tasks(name, job)
    ]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_run, task) for task in tasks]
        for done, _ in enumerate(as_completed(futures), start=1):
            yield done, len(tasks)


def _tasks(name: str, job: Job) -> list[Callable[[], None]]:
    case, direction = job
    if isinstance(case, Case):
        return [partial(_attend, form, case, direction) for form in entrants([name], case, direction)]
    return [partial(_attend_to_cache, form, case) for form in cache_entrants([name], case)]


def _run(task: Callable[[], None]) -> None:
    try:
        task()
    finally:
        torch.cuda.empty_cache()


def _attend(name: str, case: Case, direction: Direction) -> None:
    inputs = case.inputs()
    bind(CONTENDERS[name].build(case, inputs), case, inputs, direction)()


def _attend_to_cache(name: str, case: CacheCase) -> None:
    inputs = case.inputs()
    FORMS[name].build(case, inputs)(inputs.q, *inputs.caches[0])
