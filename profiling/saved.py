"""What saved results have in common: the machine that they name, and their JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch


def this_machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def write_json(data: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")


@contextmanager
def reading_json(path: Path, command: str) -> Iterator[Any]:
    """The file's contents. If the block finds a field missing or wrong, the error names the file."""
    try:
        yield json.loads(path.read_text(encoding="utf-8"))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} was not written by `flash3 {command} --json`") from error
