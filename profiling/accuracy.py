"""The `flash3 accuracy` command."""

from pathlib import Path
from typing import Annotated

import torch
from rich.console import Console
from rich.progress import track
from typer import Argument, Option

from flash3.dispatch import is_hopper
from flash3.profiling import activations
from flash3.profiling.command import make_folders, need_matplotlib
from flash3.profiling.errors import BASELINE, Error, combine, gains, measure
from flash3.profiling.saved import write_json
from flash3.profiling.sheet import Sheet, show_sheets
from flash3.terminal import checking_arguments


def accuracy(
    file: Annotated[
        Path | None,
        Argument(exists=True, dir_okay=False, help="Saved q, k and v. Default: the paper's outlier data."),
    ] = None,
    model: Annotated[str | None, Option(help="Use this Hugging Face model's activations.")] = None,
    text: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="The model's input. Default: Python's manual.")
    ] = None,
    save: Annotated[Path | None, Option(dir_okay=False, help="Save the model's activations.")] = None,
    seqlen: Annotated[int | None, Option(min=1, help="Default: 1024; 8192 for outliers on a GPU.")] = None,
    heads: Annotated[int | None, Option(min=1, help="Default: 4 for outliers, all of a model's.")] = None,
    dim: Annotated[int | None, Option(min=1, max=256, help="Of the outlier data. Default: 128.")] = None,
    seeds: Annotated[int | None, Option(min=1, help="Default: 4 on a GPU, 1 on a CPU.")] = None,
    bf16: Annotated[bool, Option("--bf16", help="Use BF16 inputs instead of FP16.")] = False,
    simulate: Annotated[bool, Option("--simulate", help="Run the simulation even on Hopper.")] = False,
    json: Annotated[Path | None, Option(dir_okay=False, help="Save the errors, also by layer.")] = None,
    plot: Annotated[Path | None, Option(dir_okay=False, help="Save a bar chart.")] = None,
) -> None:
    """Measure the error of each 8-bit recipe, and what each of its ingredients is worth."""
    gpu = torch.cuda.is_available()
    if plot:
        need_matplotlib("accuracy")
    make_folders(save, json, plot)
    with checking_arguments():
        if file:
            _refuse(
                "a file", model=model, text=text, save=save, seqlen=seqlen, heads=heads, dim=dim, seeds=seeds
            )
            layers = activations.load(file)
            data = f"{file.name}, mean over {len(layers)} layer(s)"
        elif model:
            _refuse("a model", dim=dim, seeds=seeds)
            layers = activations.record(
                model, text.read_text("utf-8") if text else None, seqlen or 1024, heads
            )
            data = f"{model}, {layers[0].q.shape[1]} tokens, mean over {len(layers)} layer(s)"
        else:
            _refuse("the outlier data", text=text, save=save)
            shape = seqlen or (8192 if gpu else 1024), heads or 4, dim or 128
            layers = [activations.outliers(seed, *shape) for seed in range(seeds or (4 if gpu else 1))]
            data = "Outlier data, S{}, H{}, D{}, {} seed(s) pooled".format(*shape, len(layers))
    if save:
        activations.save(layers, save)

    device, dtype = "cuda" if gpu else "cpu", torch.bfloat16 if bf16 else torch.float16
    simulate = simulate or not is_hopper(torch.device(device))
    steps = track(layers, "Measuring", console=Console(stderr=True), transient=True)
    each = [measure(layer, device, dtype, simulate) for layer in steps]
    machine = torch.cuda.get_device_name() if gpu else "a CPU"
    title = (
        f"{data}; {'BF16' if bf16 else 'FP16'} inputs, {'simulated' if simulate else 'kernels'} on {machine}"
    )
    _publish(title, combine(each, pooled=not (file or model)), each, json, plot)


def _refuse(source: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(f"--{name} does not apply to {source}")


def _publish(
    title: str,
    errors: dict[str, Error],
    each: list[dict[str, Error]],
    json: Path | None,
    picture: Path | None,
) -> None:
    gain = gains(errors)
    rows = [
        [name, f"{rmse:.2e}", f"{relative:.2%}", f"{gain[name]:.2f}"]
        for name, (rmse, relative) in errors.items()
    ]
    note = f"Ratio: the RMSE of {BASELINE} over this one"
    show_sheets(Sheet(title, ["Method", "RMSE", "Relative error", "Ratio"], rows, [note]))
    if json:
        methods = {
            name: error._asdict() | {"ratio": gain[name], "layers": [layer[name]._asdict() for layer in each]}
            for name, error in errors.items()
        }
        write_json({"title": title, "methods": methods}, json)
    if picture:
        from flash3.profiling.plot import plot_errors

        plot_errors(title, errors, picture)
