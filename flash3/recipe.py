"""How an 8-bit call quantises its inputs."""

from dataclasses import dataclass
from typing import Literal

_CHOICES = {
    "format": ("e4m3", "int8"),
    "scales": ("block", "head"),
    "rotate": (True, False),
    "centre": (True, False),
}


@dataclass(frozen=True)
class Recipe:
    """The ingredients of 8-bit attention. P and V are always e4m3."""

    format: Literal["e4m3", "int8"] = "e4m3"  # of Q and K
    scales: Literal["block", "head"] = "block"  # one a query and one for each 128 keys, or one a head
    rotate: bool = True  # Q and K are multiplied by a random-sign Hadamard matrix
    centre: bool = False  # K's mean is subtracted

    def __post_init__(self) -> None:
        for name, (one, other) in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, type(one)) or value not in (one, other):
                raise ValueError(f"a Recipe's {name} must be {one!r} or {other!r}, got {value!r}")


RECIPES = {"fp8": Recipe(), "int8": Recipe("int8", centre=True)}

Precision = str | Recipe | None


def to_recipe(precision: Precision) -> Recipe | None:
    if precision is None or isinstance(precision, Recipe):
        return precision
    if isinstance(precision, str) and precision in RECIPES:
        return RECIPES[precision]
    error = ValueError if isinstance(precision, str) else TypeError
    raise error(f"precision must be 'fp8', 'int8', a flash3.Recipe or None, got {precision!r}")
