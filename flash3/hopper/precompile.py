"""`flash3 precompile`: fills the disk cache. The compiler is imported once the options have passed."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Option

from flash3.cache_problem import CacheProblem
from flash3.hopper import plan, stand_ins, store
from flash3.problem import E4M3, Problem
from flash3.terminal import Passes, checking_arguments, failing_on, progress_columns

if TYPE_CHECKING:
    from flash3.hopper.compiler import Kernel

DIMS = ("64", "128", "256")
WORKERS = min(os.cpu_count() or 1, 8)  # each holds its own PyTorch and compiler in memory


class Dtypes(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    BOTH = "both"


class Precisions(StrEnum):
    FP8 = "fp8"
    INT8 = "int8"
    E4M3 = "e4m3"


class Caches(StrEnum):
    PLAIN = "plain"
    E4M3 = "e4m3"
    E4M3_QUERIES = "e4m3-queries"


def precompile(
    dim: Annotated[
        list[str] | None,
        Option(help="A head dim, D or D/Dv. Repeat it for more.", show_default=", ".join(DIMS)),
    ] = None,
    dtype: Annotated[Dtypes, Option(help="The inputs' dtype.")] = Dtypes.BOTH,
    passes: Annotated[Passes, Option("--pass", help="Which pass to compile.")] = Passes.BOTH,
    precision: Annotated[
        list[Precisions] | None,
        Option(help="Also this 8-bit recipe, or e4m3 for inputs that are in it already. Repeat it for more."),
    ] = None,
    cache: Annotated[
        list[Caches] | None, Option(help="Also calls on this kind of KV cache. Repeat it for more.")
    ] = None,
    latent: Annotated[
        int | None,
        Option(min=1, max=plan.MAX_LATENT_DIM, help="Also calls with qv, whose v has this head dim."),
    ] = None,
    options: Annotated[
        list[str] | None,
        Option(
            "--with",
            help=f"Also calls with these options together, joined by commas: {', '.join(stand_ins.OPTIONS)}. "
            "Repeat it for other combinations.",
        ),
    ] = None,
    workers: Annotated[int, Option(min=1, help="Processes that compile.")] = WORKERS,
) -> None:
    """Compile the Hopper kernels into the disk cache. Needs no GPU."""
    known = {Dtypes.BF16: torch.bfloat16, Dtypes.FP16: torch.float16}
    dtypes = known.values() if dtype == Dtypes.BOTH else [known[dtype]]
    dims, combinations = list(map(_parse_dims, dim or DIMS)), [[], *(x.split(",") for x in options or ())]
    with checking_arguments("--with"):
        wide = [
            stand_ins.attention(x, *pair, names) for pair in dims for x in dtypes for names in combinations
        ]
    problems = [x for problem in wide for x in _kinds(problem, precision or (), cache or (), latent)]
    with failing_on(ImportError, OSError, RuntimeError, prefix=f"Cannot fill {store.directory()}: "):
        store.check_writable()
        from flash3.hopper.catalogue import kernels_for

        kernels = kernels_for(problems, forward=passes != Passes.BACKWARD, backward=passes != Passes.FORWARD)
        built = _fill(kernels, workers)
    typer.echo(f"{store.directory()}: {built} built, {len(kernels) - built} already present")


def _kinds(
    wide: Problem, precisions: Sequence[Precisions], caches: Sequence[Caches], latent: int | None
) -> list[Problem | CacheProblem]:
    """A 16-bit problem, and the same in 8 bits and on caches."""
    problems: list[Problem | CacheProblem] = [wide]
    for precision in precisions:
        problems += stand_ins.in_8_bits(wide, precision)
    for kind in caches:
        queries = replace(wide, dtype=E4M3) if kind == Caches.E4M3_QUERIES else wide
        problems += stand_ins.on_a_cache(queries, wide.dtype if kind == Caches.PLAIN else E4M3)
    if latent is not None:
        problems += stand_ins.on_a_latent_cache(wide, latent)
    return problems


def _parse_dims(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]*)(?:/([1-9][0-9]*))?", text)
    if found is None or max(dims := (int(found[1]), int(found[2] or found[1]))) > plan.MAX_DIM:
        raise typer.BadParameter(
            f"a head dim is D or D/Dv in integers from 1 to {plan.MAX_DIM}, such as 192/128; got {text!r}",
            param_hint="--dim",
        )
    return dims


def _fill(kernels: list["Kernel"], workers: int) -> int:
    """Builds the kernels that the cache lacks, and counts them."""
    from flash3.hopper import cache, pool

    console = Console(stderr=True)
    with (
        Progress(
            *progress_columns(), console=console, transient=True, disable=not console.is_terminal
        ) as progress,
        pool.filling(kernels, cache.add, workers) as (missing, built),
    ):
        return len(list(progress.track(built, len(missing), description="compiling")))
