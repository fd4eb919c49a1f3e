"""The cache's files, which need no compiler. An entry is an object file followed by its SHA-256."""

import hashlib
import os
import stat
import tempfile
from pathlib import Path

DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("FLASH3_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flash3")


def read(path: Path) -> bytes | None:
    """The entry's code, unless it is missing, damaged or not to be trusted."""
    try:
        with path.open("rb") as file:
            status, data = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    # An entry is machine code that this process runs, so nobody but its user or root may have written it.
    private = status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    code, digest = data[:-DIGEST_BYTES], data[-DIGEST_BYTES:]
    return code if private and hashlib.sha256(code).digest() == digest else None


def write(path: Path, code: bytes) -> None:
    """By renaming, so that racing processes each leave a whole entry and need no lock."""
    with _drafts(path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(mode=0o600)
        draft.write_bytes(code + hashlib.sha256(code).digest())
        draft.replace(path)


def check_writable() -> None:
    _drafts(directory()).cleanup()


def _drafts(parent: Path) -> "tempfile.TemporaryDirectory[str]":
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=parent)
