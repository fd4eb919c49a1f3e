"""The disk cache of compiled kernels. An entry is an object file followed by its SHA-256."""

import hashlib
import os
import platform
import stat
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from flash3.hopper import compiler
from flash3.hopper.compiler import Kernel, Launcher

DIGEST_BYTES = 32

# The DSL's runtime sets a kernel up on its first launch, which is not safe from two threads at once.
first_launch = threading.Lock()
_lock = threading.Lock()


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flash3")
    return Path(os.environ.get("FLASH3_CACHE_DIR") or default)


def entry(kernel: Kernel) -> Path:
    """No path and no Python version enters the name, so a cache can move to another machine."""
    key = f"{kernel!r} {_source_digest()} {compiler.TOOLCHAIN} {platform.machine()}"
    return directory() / f"{type(kernel).__name__.lower()}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"


def launcher(kernel: Kernel) -> Launcher:
    with _lock:
        return _load(kernel)


def object_code(kernel: Kernel) -> bytes:
    """Reads the kernel's entry, or builds it if it is missing or damaged."""
    path = entry(kernel)
    code = _read(path)
    if code is None:
        code = compiler.build(kernel)
        with suppress(OSError):  # a read-only or full disk only costs the next process a compile
            _write(path, code)
    return code


@cache
def _load(kernel: Kernel) -> Launcher:
    return compiler.load(object_code(kernel))


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    # An entry is machine code that this process runs, so nobody but its user or root may have written it.
    private = status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    code, digest = data[:-DIGEST_BYTES], data[-DIGEST_BYTES:]
    return code if private and hashlib.sha256(code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    """By renaming, so that racing processes each leave a whole entry and need no lock."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(mode=0o600)
        draft.write_bytes(code + hashlib.sha256(code).digest())
        draft.replace(path)


@cache
def _source_digest() -> str:
    sources = sorted((Path(__file__).parents[1] / "kernels").resolve().rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
