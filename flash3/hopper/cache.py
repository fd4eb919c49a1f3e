"""The cache of compiled kernels, in this process and on disk."""

import hashlib
import platform
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

from flash3.hopper import compiler, store
from flash3.hopper.compiler import Kernel, Launcher

# The DSL's runtime sets a kernel up on its first launch, which is not safe from two threads at once.
first_launch = threading.Lock()
_lock = threading.Lock()


def entry(kernel: Kernel) -> Path:
    """No path and no Python version enters the name, so a cache can move to another machine."""
    key = f"{kernel!r} {_source_digest()} {compiler.TOOLCHAIN} {platform.machine()}"
    name = f"{type(kernel).__name__.lower()}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"
    return store.directory() / name


def geometry(
    known: dict[Any, Any], key: Hashable, build: Callable[[], tuple[Any, ...]]
) -> AbstractContextManager[Any]:
    """For a launch whose constant arguments are converted once. With new ones it may be a kernel's first."""
    return nullcontext(known[key]) if key in known else _new_geometry(known, key, build)


@contextmanager
def _new_geometry(
    known: dict[Any, Any], key: Hashable, build: Callable[[], tuple[Any, ...]]
) -> Iterator[Any]:
    with first_launch:
        yield (converted := compiler.constant(build()))
    known[key] = converted


def launcher(kernel: Kernel) -> Launcher:
    with _lock:
        return _load(kernel)


def object_code(kernel: Kernel) -> bytes:
    """Reads the kernel's entry, or builds it if it is missing or damaged."""
    path = entry(kernel)
    code = store.read(path)
    if code is None:
        code = compiler.build(kernel)
        with suppress(OSError):  # a read-only or full disk only costs the next process a compile
            store.write(path, code)
    return code


def holds(kernel: Kernel) -> bool:
    return store.read(entry(kernel)) is not None


def add(kernel: Kernel) -> None:
    """Builds the kernel's entry, and raises if it cannot be written."""
    store.write(entry(kernel), compiler.build(kernel))


@cache
def _load(kernel: Kernel) -> Launcher:
    return compiler.load(object_code(kernel))


@cache
def _source_digest() -> str:
    sources = sorted((Path(__file__).parents[1] / "kernels").resolve().rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
