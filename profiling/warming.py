"""Compiles the contenders' kernels in parallel, before anything is timed."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

import torch

from flash3.profiling.peers import CONTENDERS, entrants, lineup
from flash3.profiling.results import is_ours
from flash3.profiling.selection import Job
from flash3.profiling.serving.peers import cache_entrants
from flash3.profiling.serving.workloads import CacheCase
from flash3.profiling.target import prepare
from flash3.profiling.workloads import Case, Direction


def warm_caches(jobs: Sequence[Job], peers: Sequence[str], workers: int) -> Iterator[tuple[int, int]]:
    """Fills the contenders' disk caches in parallel, and yields (done, total) as it goes.

    Failures are left for the contest to meet and report.
    """
    entries = [(name, job) for job in jobs for name in lineup(*peers, group=job[0].group)]
    # flash3 first, so that no worker compiles it after a peer has had the chance to patch the DSL.
    entries.sort(key=lambda entry: not is_ours(entry[0]))
    tasks = [task for name, job in entries if CONTENDERS[name].disk_cache for task in _tasks(name, job)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        futures = [pool.submit(_run, task) for task in tasks]
        for done, _ in enumerate(as_completed(futures), start=1):
            yield done, len(tasks)


def _start_worker() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # else each worker starts a pool of its own


def _tasks(name: str, job: Job) -> list[Callable[[], None]]:
    case, direction = job
    forms = entrants([name], case, direction) if isinstance(case, Case) else cache_entrants([name], case)
    return [partial(_attend, form, case, direction) for form in forms]


def _run(task: Callable[[], None]) -> None:
    try:
        task()
    finally:
        torch.cuda.empty_cache()


def _attend(name: str, case: Case | CacheCase, direction: Direction) -> None:
    prepare((case, direction), name)()
