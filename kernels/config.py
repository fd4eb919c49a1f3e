"""What a kernel computes (Variant) and how (Tiling). Together they are its cache key."""

from dataclasses import dataclass

from flash3.kernels.quant.format import DEPTH, KEY_BLOCK

ROWS = 64  # rows of a WGMMA, and so of one warpgroup's tile
PANEL = 64  # columns of a 128-byte swizzled panel of shared memory
STEP = 16  # depth of a WGMMA, in 16-bit values
SHARED_BYTES = 227 * 1024  # the most that a CTA can have, on every Hopper card
QUEUE_BYTES = 448
BARRIER_BYTES = 16  # of one stage of a ring
SCALE_BYTES = 16  # the two scales of a block of 8-bit keys, padded to the least that TMA copies
ONES = 8  # columns of ones after those of an 8-bit V, so that the product with P also sums P's rows
DS_BUFFERS = 3  # of a sweep with a shared dQ
SPARE_REGISTERS = 8  # the least that a consumer needs besides its matrices


def tile_bytes(rows: int, columns: int) -> int:
    """Shared memory of a 16-bit tile, which is stored in whole panels."""
    return rows * -(-columns // PANEL) * PANEL * 2


def statistics_bytes(queries: int) -> int:
    """Shared memory of a block's statistics in the backward pass: three floats a query, and a flag."""
    return 3 * 4 * queries + 16


def _widths(block: int, grain: int) -> tuple[int, ...]:
    return (*range(grain or block, block, grain or block), block)


def register_split(warpgroups: int, greedy: bool = False) -> tuple[int, int]:
    """Registers of a consumer thread and of a producer thread, out of the SM's 64k."""
    if greedy:
        return 240, 24
    return {1: (240, 56), 2: (232, 40), 3: (160, 32)}[warpgroups]


@dataclass(frozen=True)
class Variant:
    """Lengths, batch, heads, strides, masks and raggedness are all run-time values, so this is short."""

    dtype: str  # "bf16" or "f16", as PTX spells them
    dim: int  # head dims, rounded up to 16: TMA fills the rest with zeros
    dim_v: int
    format: str = ""  # "e4m3" or "int8" if Q and K have 8 bits. P and V are then e4m3, and `dim` is padded

    @property
    def qk_columns(self) -> int:
        """Tiles count 16-bit columns, so 8-bit ones go two to a column."""
        return self.dim // 2 if self.format else self.dim

    def v_tile(self, keys: int) -> tuple[int, int]:
        """Rows and columns. An 8-bit WGMMA cannot transpose, so its V is stored transposed."""
        return (self.dim_v + ONES, keys // 2) if self.format else (keys, self.dim_v)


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
    paced: bool = False  # the work before each exponential is spread out among the exponentials

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths that a step comes in, narrowest first."""
        return _widths(self.block_keys, self.narrow_keys)

    def shared_bytes(self, variant: Variant) -> int:
        kv = tile_bytes(self.block_keys, variant.qk_columns) + tile_bytes(*variant.v_tile(self.block_keys))
        kv += SCALE_BYTES if variant.format else 0
        q = self.q_stages * tile_bytes(ROWS, variant.qk_columns)
        out = self.stage_output * tile_bytes(ROWS, variant.dim_v)
        barriers = 2 * self.stages + self.warpgroups * self.q_stages
        return self.stages * kv + self.warpgroups * (q + out) + barriers * BARRIER_BYTES + QUEUE_BYTES

    def check(self, variant: Variant) -> None:
        """Refuses a tiling that no kernel can have, naming the field or the resource."""
        ranges = {
            "warpgroups": range(1, 4),
            "block_keys": range(STEP, 257, STEP),
            "narrow_keys": range(0, 257, STEP),
            "stages": range(2, 17),
            "q_stages": range(1, 5),
        }
        for name, allowed in ranges.items():
            if not isinstance(value := getattr(self, name), int) or value not in allowed:
                kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "an integer"
                raise ValueError(
                    f"tiling.{name} must be {kind} from {allowed[0]} to {allowed[-1]}, got {value!r}"
                )
        if variant.format and (self.block_keys != KEY_BLOCK or self.narrow_keys % DEPTH):
            raise ValueError(
                f"an 8-bit tiling needs block_keys={KEY_BLOCK} and narrow_keys a multiple of {DEPTH}, got {self}"
            )
        if variant.format and (self.overlap or self.carry or self.paced):
            raise ValueError(f"an 8-bit tiling needs overlap, carry and paced to be False, got {self}")
        s_and_p = self.block_keys // 2 + self.block_keys // (8 if variant.format else 4)
        matrices = variant.dim_v // 2 + s_and_p + self.q_in_registers * variant.qk_columns // 4
        for resource, needed, limit in (
            ("bytes of shared memory", self.shared_bytes(variant), SHARED_BYTES),
            ("registers a thread", matrices + SPARE_REGISTERS, register_split(self.warpgroups)[0]),
        ):
            if needed > limit:
                dims = f"{variant.dim}/{variant.dim_v}"
                raise ValueError(
                    f"{self} needs {needed} {resource} at head dims {dims}, and there are {limit}"
                )


@dataclass(frozen=True)
class Sweep:
    """One kernel of the backward pass: which gradients it computes, and how it cuts up its work.

    A sweep for dq alone owns queries and walks keys. All others own keys and walk queries; if such a
    sweep computes dq too, it adds its part of it to a float32 workspace.
    """

    gradients: str  # of q, k and v: "q", "k", "v", "kv" or "qkv"
    warpgroups: int = 2
    block: int = 64  # rows of the walked side a step
    narrow: int = 0  # a step shrinks to a multiple of this where the mask allows; 0 keeps it whole
    stages: int = 2
    owned_stages: int = 1
    owned_in_registers: bool = False
    stage_output: bool = False
    pingpong: bool = True
    greedy: bool = False  # consumers take 8 more registers from the producer
    preload: bool = False  # statistics are read while the product that they go with is still running

    @property
    def owns_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def shares_dq(self) -> bool:
        return self.gradients == "qkv"

    @property
    def needs_ds(self) -> bool:
        return self.gradients != "v"

    @property
    def needs_p(self) -> bool:
        return "v" in self.gradients

    @property
    def widths(self) -> tuple[int, ...]:
        return _widths(self.block, self.narrow)

    def dq_rows(self, variant: Variant) -> int:
        """The two warpgroups split a block's dQ by panel, or by query if it has only one."""
        return self.block if variant.dim > PANEL else self.block // 2

    def shared_bytes(self, variant: Variant) -> int:
        rows = self.warpgroups * ROWS
        score, value = tile_bytes(rows, variant.dim), tile_bytes(rows, variant.dim_v)
        walked = tile_bytes(self.block, variant.dim) + tile_bytes(self.block, variant.dim_v)
        total = self.owned_stages * (score + self.needs_ds * value)
        total += self.stages * (walked + self.owns_keys * statistics_bytes(self.block))
        total += self.stage_output * (self.needs_ds * score + self.needs_p * value)
        total += self.shares_dq * DS_BUFFERS * tile_bytes(self.block, rows)
        return total + (self.stages + self.owned_stages) * BARRIER_BYTES + QUEUE_BYTES
