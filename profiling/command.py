"""What the commands that measure have in common: what they need, and where their output goes."""

import re
from importlib.util import find_spec
from pathlib import Path

from flash3.dispatch import has_hopper
from flash3.terminal import failure

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
INSTALL_MATPLOTLIB = "pip install 'flash3[plot]'"


def need_hopper(command: str, advice: str = "") -> None:
    if not has_hopper():
        raise failure(f"flash3 {command} needs a Hopper GPU, and PyTorch finds none. {advice}".rstrip())


def has_matplotlib() -> bool:
    return find_spec("matplotlib") is not None


def need_matplotlib(command: str) -> None:
    if not has_matplotlib():
        raise failure(f"flash3 {command} draws with matplotlib: {INSTALL_MATPLOTLIB}")


def check_case_or_load(case: str | None, load: Path | None, output: Path | None) -> None:
    if bool(case) == bool(load) or (load and output):
        raise ValueError("give either a case to run, or --load without --output")


def check_suffix(name: str, path: Path | None, *suffixes: str) -> None:
    if path and path.suffix not in suffixes:
        choices = " or ".join(filter(None, (", ".join(suffixes[:-1]), suffixes[-1])))
        raise ValueError(f"{name} must end in {choices}, got {path}")


def file_named(text: str, suffix: str) -> Path:
    """In the working directory, though a shape may hold a slash."""
    return Path(re.sub(r"[^\w+-]", "_", text) + suffix)


def make_folders(*files: Path | None) -> None:
    for path in filter(None, files):
        path.parent.mkdir(parents=True, exist_ok=True)
