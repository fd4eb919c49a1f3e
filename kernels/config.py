"""What a kernel computes (Variant) and how (Tiling). Together they are its cache key."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tiling:
    """How the forward kernel cuts up and schedules its work."""

    warpgroups: int = 2
    block_keys: int = 128
