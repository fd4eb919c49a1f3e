"""What all commands have in common: how they refuse, fail and show progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

import typer
from rich.progress import MofNCompleteColumn, Progress, ProgressColumn


class Passes(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    BOTH = "both"


def failure(message: str) -> typer.Exit:
    typer.echo(message, err=True)
    return typer.Exit(1)


@contextmanager
def checking_arguments(option: str | None = None) -> Iterator[None]:
    """A ValueError is shown under the command's usage, and the exit status is 2."""
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from error


@contextmanager
def failing_on(*kinds: type[Exception], prefix: str = "") -> Iterator[None]:
    """Such an exception is shown without a traceback, and the exit status is 1."""
    try:
        yield
    except kinds as error:
        raise failure(f"{prefix}{error}") from error


def progress_columns() -> tuple[ProgressColumn, ...]:
    """A description, a bar and a count."""
    return *Progress.get_default_columns()[:2], MofNCompleteColumn()
