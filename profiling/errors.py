"""The error of each 8-bit recipe and its ablations, against float64."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import torch

import flash3
from flash3.profiling.activations import Layer
from flash3.recipe import RECIPES, Recipe

BASELINE = "per-head FP8"
METHODS: dict[str, Recipe | None] = {
    "16-bit": None,
    BASELINE: Recipe(scales="head", rotate=False),
    "fp8": RECIPES["fp8"],
    "fp8 without block scales": replace(RECIPES["fp8"], scales="head"),
    "fp8 without rotation": replace(RECIPES["fp8"], rotate=False),
    "int8": RECIPES["int8"],
    "int8 without block scales": replace(RECIPES["int8"], scales="head"),
    "int8 without rotation": replace(RECIPES["int8"], rotate=False),
    "int8 without centring": replace(RECIPES["int8"], centre=False),
}


class Error(NamedTuple):
    rmse: float
    relative: float  # the RMSE over the RMS of the exact output


def measure(layer: Layer, device: str, dtype: torch.dtype, simulate: bool) -> dict[str, Error]:
    """Each method's error on the layer in `dtype`. The exact answer is that of the same 16-bit values."""
    layer = layer.to(device, dtype)

    def attend(compute: torch.dtype, recipe: Recipe | None) -> torch.Tensor:
        q, k, v, *_ = layer.to(device, compute)
        return flash3.forward(q, k, v, precision=recipe, **layer.options)[0]

    exact = attend(torch.float64, None)
    errors = {}
    for name, recipe in METHODS.items():
        out = attend(torch.float32 if simulate else dtype, recipe).to(dtype)
        rmse = (out - exact).square().mean().sqrt()
        errors[name] = Error(float(rmse), _ratio(float(rmse), float(exact.square().mean().sqrt())))
    return errors


def combine(layers: Sequence[dict[str, Error]], pooled: bool) -> dict[str, Error]:
    """The mean over layers, or for samples of one size and distribution, their root mean square."""

    def average(values: Iterable[float]) -> float:
        return math.sqrt(fmean(value**2 for value in values)) if pooled else fmean(values)

    return {
        name: Error(*map(average, zip(*(each[name] for each in layers), strict=True))) for name in METHODS
    }


def gains(errors: dict[str, Error]) -> dict[str, float]:
    """Per-head FP8's RMSE over each method's."""
    return {name: _ratio(errors[BASELINE].rmse, error.rmse) for name, error in errors.items()}


def _ratio(a: float, b: float) -> float:
    return a / b if b else math.nan
