"""`flash3 precompile`: fills the disk cache. The compiler is imported once the options have passed."""

import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from typer import Option

from flash3.hopper import plan, store, tiling
from flash3.kernels.config import Variant
from flash3.problem import E4M3
from flash3.recipe import RECIPES, Recipe

if TYPE_CHECKING:
    from flash3.hopper.compiler import Kernel

DIMS = ("64", "128", "256")
WORKERS = min(os.cpu_count() or 1, 8)  # each holds its own PyTorch and compiler in memory


class Dtypes(StrEnum):
    BF16 = "bf16"
    FP16 = "fp16"
    BOTH = "both"


class Passes(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    BOTH = "both"


class Precisions(StrEnum):
    FP8 = "fp8"
    INT8 = "int8"
    E4M3 = "e4m3"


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
    workers: Annotated[int, Option(min=1, help="Processes that compile.")] = WORKERS,
) -> None:
    """Compile the Hopper kernels into the disk cache. Needs no GPU."""
    known = {Dtypes.BF16: torch.bfloat16, Dtypes.FP16: torch.float16}
    dtypes = known.values() if dtype == Dtypes.BOTH else [known[dtype]]
    try:
        variants = [plan.variant_of(x, *_parse_dims(text)) for text in dim or DIMS for x in dtypes]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--dim") from error
    try:
        store.check_writable()
        kernels = kernels_for(variants, passes, precision or ())
        built = _fill(kernels, workers)
    except (ImportError, OSError, RuntimeError) as error:
        typer.echo(f"Cannot fill {store.directory()}: {error}", err=True)
        raise typer.Exit(1) from error
    typer.echo(f"{store.directory()}: {built} built, {len(kernels) - built} already present")


def kernels_for(
    variants: list[Variant], passes: Passes = Passes.BOTH, precisions: Sequence[str] = ()
) -> list["Kernel"]:
    """Every kernel that some call of these 16-bit variants would launch, each once."""
    from flash3.hopper import backward
    from flash3.kernels.forward.kernel import Forward

    kernels: list[Kernel] = []
    for variant in variants:
        if passes != Passes.BACKWARD:
            kernels += [Forward(variant, tiling.forward_tiling(variant, x)) for x in (False, True)]
        if passes != Passes.FORWARD:
            for sweeps in tiling.backward_choices(variant, deterministic=False):
                kernels += backward.kernels_of(variant, sweeps)
        for precision in precisions:
            kernels += _eight_bit_kernels(variant, RECIPES.get(precision), passes)
    return list(dict.fromkeys(kernels))


def _eight_bit_kernels(wide: Variant, recipe: Recipe | None, passes: Passes) -> list["Kernel"]:
    from flash3.hopper import quantiser
    from flash3.kernels.forward.kernel import Forward

    dtype = E4M3 if recipe is None else {"bf16": torch.bfloat16, "f16": torch.float16}[wide.dtype]
    variant = plan.variant_of(dtype, wide.dim, wide.dim_v, recipe)
    kernels: list[Kernel] = []
    if passes != Passes.BACKWARD:
        kernels += quantiser.kernels_of(variant, recipe, restores=False)
        kernels.append(Forward(variant, tiling.forward_tiling(variant, sliding=False)))
    if passes != Passes.FORWARD and recipe is not None:
        kernels += quantiser.kernels_of(variant, recipe, restores=True)
    return kernels


def _parse_dims(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9][0-9]*)(?:/([1-9][0-9]*))?", text)
    if found is None:
        raise ValueError(f"a head dim is D or D/Dv in positive integers, such as 192/128; got {text!r}")
    return int(found[1]), int(found[2] or found[1])


def _fill(kernels: list["Kernel"], workers: int) -> int:
    """Builds the kernels that the cache lacks, and counts them."""
    from flash3.hopper import cache

    missing = [kernel for kernel in kernels if not cache.holds(kernel)]
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        return len(list(progress.track(pool.map(cache.add, missing), len(missing), description="compiling")))
