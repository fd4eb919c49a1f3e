"""How an 8-bit call quantises its inputs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    """The ingredients of 8-bit attention. P and V are always e4m3."""

    format: Literal["e4m3", "int8"] = "e4m3"  # of Q and K
    scales: Literal["block", "head"] = "block"  # one a query and one for each 128 keys, or one a head
    rotate: bool = True  # Q and K are multiplied by a random-sign Hadamard matrix
    centre: bool = False  # K's mean is subtracted


RECIPES = {"fp8": Recipe(), "int8": Recipe("int8", centre=True)}
