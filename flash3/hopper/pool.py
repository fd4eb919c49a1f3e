"""Fills the disk cache in several processes."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from flash3.hopper import cache
from flash3.hopper.compiler import Kernel

K = TypeVar("K", bound=Kernel)
T = TypeVar("T")


@contextmanager
def filling(
    kernels: Iterable[K], add: Callable[[K], T], workers: int
) -> Iterator[tuple[list[K], Iterator[T]]]:
    """The kernels that the cache lacks, and what `add` returns for each, in order and as it comes."""
    missing = [kernel for kernel in kernels if not cache.holds(kernel)]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        yield missing, pool.map(add, missing)
