"""What a kernel computes (Variant) and how (Tiling). Together they are its cache key."""

from dataclasses import dataclass

ROWS = 64  # rows of a WGMMA, and so of one warpgroup's tile
PANEL = 64  # columns of a 128-byte swizzled panel of shared memory
CONTROL_BYTES = 1024  # barriers and the work queue


def tile_bytes(rows: int, columns: int) -> int:
    """Shared memory of a 16-bit tile, which is stored in whole panels."""
    return rows * -(-columns // PANEL) * PANEL * 2


def register_split(warpgroups: int) -> tuple[int, int]:
    """Registers of a consumer thread and of a producer thread, out of the SM's 64k."""
    return {1: (240, 56), 2: (232, 40), 3: (160, 32)}[warpgroups]


@dataclass(frozen=True)
class Variant:
    """Lengths, batch, heads, strides, masks and raggedness are all run-time values, so this is short."""

    dtype: str  # "bf16" or "f16", as PTX spells them
    dim: int  # head dims, rounded up to 16: TMA fills the rest with zeros
    dim_v: int


@dataclass(frozen=True)
class Tiling:
    """How the forward kernel cuts up and schedules its work."""

    warpgroups: int = 2  # consumers, each with 64 query rows
    block_keys: int = 128  # keys a step
    narrow_keys: int = 64  # a tile's last block shrinks to a multiple of this; 0 keeps it whole
    stages: int = 2  # depth of the K ring and of the V ring
    q_stages: int = 1
    q_in_registers: bool = False  # QK reads Q from registers, which spares shared-memory bandwidth
    stage_output: bool = False  # O leaves through shared memory and TMA, not straight from registers
    pingpong: bool = True  # warpgroups take turns on the tensor cores
    overlap: bool = True  # a warpgroup's softmax runs beside its own PV product
    carry: bool = True  # a tile's last PV product and its epilogue overlap the next tile's first step
    lazy_rescale: bool = True  # O is rescaled only when a row's maximum has grown 256-fold
    poly: int = 0

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths that a step comes in, narrowest first."""
        grain = self.narrow_keys or self.block_keys
        return (*range(grain, self.block_keys, grain), self.block_keys)

    def shared_bytes(self, variant: Variant) -> int:
        kv = tile_bytes(self.block_keys, variant.dim) + tile_bytes(self.block_keys, variant.dim_v)
        q = self.q_stages * tile_bytes(ROWS, variant.dim)
        out = self.stage_output * tile_bytes(ROWS, variant.dim_v)
        return self.stages * kv + self.warpgroups * (q + out) + CONTROL_BYTES
