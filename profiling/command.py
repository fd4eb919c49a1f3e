"""What the commands that measure have in common."""

from importlib.util import find_spec

from flash3.dispatch import has_hopper
from flash3.terminal import failure


def need_hopper(command: str) -> None:
    if not has_hopper():
        raise failure(f"flash3 {command} needs a Hopper GPU, and PyTorch finds none.")


def need_matplotlib(command: str) -> None:
    if not find_spec("matplotlib"):
        raise failure(f"flash3 {command} draws with matplotlib: pip install 'flash3[plot]'")
