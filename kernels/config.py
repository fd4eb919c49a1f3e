"""What a kernel computes (Variant) and how (Tiling). Together they are its cache key."""

from dataclasses import dataclass
from typing import Any

from flash3.kernels.quant.format import DEPTH, KEY_BLOCK

ROWS = 64  # rows of a WGMMA, and so of one warpgroup's tile
PANEL = 64  # columns of a 128-byte swizzled panel of shared memory
CELL = 64  # queries, and keys, by which masks are summarised
RUN = 8  # keys of a mask that a thread loads at once
PIECE = 16  # keys of a paged cache that one TMA copy takes
STEP = 16  # depth of a WGMMA, in 16-bit values
SHARED_BYTES = 227 * 1024  # the most that a CTA can have, on every Hopper card
QUEUE_BYTES = 448
SPARSE_BYTES = 128  # for longer work items
VERDICT_BYTES = 192  # for a queue of single words
SERVING_BYTES = 448  # for longer work items, a queue of verdicts, and a sum over the CTA
BARRIER_BYTES = 16  # of one stage of a ring
SCALE_BYTES = 16  # the two scales of a block of 8-bit keys, padded to the least that TMA copies
EXP_GROUP = 16  # scores among which polynomial_exps are spread
ONES = 8  # columns of ones after those of V, so that the product with P also sums P's rows
OFFSET_BYTES = 16  # of a value that the tensor cores subtract from a column
DS_BUFFERS = 3  # of a sweep with a shared dQ
FUSED_ROWS = 2 * ROWS  # keys in its tile
OPENING_WARPS = 16  # in a CTA of the pass before it
WARP_ROWS = 16  # of a warpgroup's 64, those that one warp holds
WARPS = ROWS // WARP_ROWS  # of a warpgroup
THIN_PADDING = 8  # floats after a row of a thin tile's results: its statistics, and a shift of banks
WIDENER_REGISTERS = 56
RELAY_WORD_BYTES = 4 * 128  # of a word from each thread of one consumer to the same thread of another
LATENT_WORDS = 20  # that a latent step so relays: its weights and the softmax's state
SLAB = 16  # rows of the workspace for split results are handed out this many at a time
ROW_STATISTICS = 4  # floats of such a row besides its values: a reference and a sum for each merge level
SLABS_PER_CONSUMER = ROWS // SLAB  # so the workspace has one tile for each consumer on the card
WGMMA_REGISTERS = 30  # that ptxas wants for one, besides those of its result
SPARE_REGISTERS = 8  # the least that a consumer needs besides its matrices
# A packed tensor has rows before its first sequence and after its last. They count as two more
# sequences, of which no row is used, so that their outputs are zeroed like any other padding.
MARGINS = 2
DRAWN, FIRST_DEALT, ALL_DEALT = range(3)  # which tickets go by a CTA's index, and so wait for no atomic


def tile_bytes(rows: int, columns: int) -> int:
    """Shared memory of a 16-bit tile, which is stored in whole panels."""
    return rows * -(-columns // PANEL) * PANEL * 2


def relay_bytes(words: int) -> int:
    return words * RELAY_WORD_BYTES + BARRIER_BYTES


def _widths(block: int, grain: int) -> tuple[int, ...]:
    return (*range(grain or block, block, grain or block), block)


def register_split(warpgroups: int, greedy: bool = False) -> tuple[int, int]:
    """Registers of a consumer thread and of a producer thread, out of the SM's 64k."""
    if greedy:
        return 240, 24
    return {1: (240, 56), 2: (232, 40), 3: (160, 32)}[warpgroups]


@dataclass(frozen=True)
class Features:
    """The options that shape the scores. One that is absent leaves no instruction in the kernel."""

    softcap: bool = False
    alibi: bool = False
    chunk: bool = False
    sinks: bool = False
    dropout: bool = False
    mask: str = ""  # the dtype of attn_mask: "bool", "f16", "bf16" or "f32"
    blocks: bool = False
    sparse: bool = False  # steps that the masks hide are skipped
    dbias: str = ""  # a bias's gradient is summed in "float", or in "fixed" point

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @property
    def bias(self) -> bool:
        return self.mask not in ("", "bool")

    def alignment(self, block: int) -> int:
        """Walks start at a multiple of this."""
        return block if self.sparse else RUN if self.mask else 2 if self.dropout else 1


@dataclass(frozen=True)
class Variant:
    """Lengths, batch, heads, strides, masks and raggedness are all run-time values, so this is short."""

    dtype: str  # "bf16" or "f16", as PTX spells them
    dim: int  # head dims, rounded up to 16: TMA fills the rest with zeros
    dim_v: int
    format: str = ""  # "e4m3" or "int8" if Q and K have 8 bits. P and V are then e4m3, and `dim` is padded
    cache: str = ""  # "plain", "e4m3" or "latent" if K and V are in a cache. A latent V is also part of K
    e4m3_queries: bool = False  # over an e4m3 cache
    features: Features = Features()

    @property
    def qk_columns(self) -> int:
        """Tiles count 16-bit columns, so 8-bit ones go two to a column."""
        return self.dim // 2 if self.format else self.dim

    @property
    def q_columns(self) -> int:
        return PANEL + self.dim_v if self.cache == "latent" else self.qk_columns

    @property
    def qk_dtype(self) -> str:
        return self.format or self.pv_dtype

    @property
    def pv_dtype(self) -> str:
        """Widening e4m3 to f16 takes one instruction, and to bf16 four."""
        return "f16" if self.cache == "e4m3" else self.dtype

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
    streaming: bool = False  # Q and a staged O, which are touched once, are the first to leave L2
    ascending: bool = False  # a tile takes its first keys first, so that a head's tiles read them together
    pingpong: bool = True  # warpgroups take turns on the tensor cores
    overlap: bool = True  # a warpgroup's softmax runs beside its own PV product
    lazy_rescale: bool = True  # O is rescaled only when a row's maximum has grown 256-fold
    paced: bool = False  # the work before each exponential is spread out among the exponentials
    tensor_sums: bool = False  # the tensor cores sum P's rows, as they always do in 8 bits
    polynomial_exps: int = 0  # of every 16 exponentials, those that FMAs compute in place of the special unit
    prefetch: bool = False  # a CTA asks L2 for its first blocks of a cache while the previous kernel ends
    thin: bool = False  # on a cache, a tile has 16 rows, and each warp takes a quarter of a block's keys
    e4m3_stages: int = 2  # depth of the rings in which the blocks of an e4m3 cache wait to be widened
    # Turning these off goes back up the family's history.
    specialised: bool = True  # warps of their own load K and V, and not a consumer
    persistent: bool = True  # a CTA stays on its SM and takes tile after tile
    across_sequence: bool = True  # a head's tiles are spread over CTAs
    deferred_division: bool = True  # O is divided by the sum of the weights once, and not at every step
    traced: bool = False  # each warp logs its phases

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths that a step comes in, narrowest first."""
        return _widths(self.block_keys, self.narrow_keys)

    @property
    def rows(self) -> int:
        """Of a consumer's tile."""
        return WARP_ROWS if self.thin else ROWS

    def widens(self, variant: Variant) -> bool:
        """Whether one more warpgroup widens an e4m3 cache. A thin consumer does so itself."""
        return variant.cache == "e4m3" and not self.thin

    def others(self, variant: Variant) -> int:
        """Warpgroups besides the producer."""
        return self.warpgroups + self.widens(variant)

    def kv_tiles(self, variant: Variant) -> list[tuple[int, int]]:
        """The rows and columns of a block of K and of V, as the consumers get them."""
        if variant.cache == "e4m3" and self.thin:
            return self.e4m3_tiles(variant)
        return [(self.block_keys, variant.qk_columns), variant.v_tile(self.block_keys)]

    def e4m3_tiles(self, variant: Variant) -> list[tuple[int, int]]:
        return [(self.block_keys, dim // 2) for dim in (variant.dim, variant.dim_v)]

    def results_bytes(self, variant: Variant) -> int:
        """Through which a thin tile's warps merge."""
        return self.thin * WARPS * WARP_ROWS * 4 * (variant.dim_v + THIN_PADDING)

    def nth_block(self, left: Any, blocks: Any) -> Any:
        """Which of a tile's blocks a step takes, if so many are left after it."""
        return blocks - 1 - left if self.ascending else left

    def row_groups(self, variant: Variant) -> int:
        """Tiles of 64 queries in a work item. A latent O is so wide that the consumers share one."""
        return 1 if variant.cache == "latent" else self.warpgroups

    def out_columns(self, variant: Variant) -> int:
        return variant.dim_v * self.row_groups(variant) // self.warpgroups

    def staged_columns(self, variant: Variant) -> int:
        """A wider O leaves in pieces."""
        return min(variant.dim_v, 2 * PANEL)

    def sums_beside_v(self, variant: Variant) -> bool:
        """Whether the ones have a tile of their own. In 8 bits they lie in V's."""
        return self.tensor_sums and not variant.format

    def launch_registers(self, variant: Variant) -> int:
        """Of every thread, before the producer gives some up."""
        return 512 // (1 + self.others(variant)) // 8 * 8

    def registers(self, variant: Variant) -> tuple[int, int]:
        """Of a consumer thread and of a producer thread."""
        if not self.widens(variant):
            return register_split(self.warpgroups)
        left = self.launch_registers(variant) * (self.warpgroups + 2) - 40 - WIDENER_REGISTERS
        return min(left // self.warpgroups // 8 * 8, 240), 40

    def shared_bytes(self, variant: Variant) -> int:
        kv = sum(tile_bytes(*shape) + BARRIER_BYTES for shape in self.kv_tiles(variant))
        kv += SCALE_BYTES if variant.format else 0
        q = tile_bytes(self.rows, variant.q_columns) + BARRIER_BYTES
        total = self.stages * kv + self.row_groups(variant) * self.q_stages * q + self.results_bytes(variant)
        total += self.stage_output * self.warpgroups * tile_bytes(ROWS, self.staged_columns(variant))
        total += self.sums_beside_v(variant) * tile_bytes(STEP, ONES)
        if self.widens(variant):
            total += self.e4m3_stages * sum(tile_bytes(*x) + BARRIER_BYTES for x in self.e4m3_tiles(variant))
        total += relay_bytes(LATENT_WORDS) * (variant.cache == "latent")
        return (
            total + QUEUE_BYTES + SERVING_BYTES * bool(variant.cache) + SPARSE_BYTES * variant.features.sparse
        )

    def check(self, variant: Variant) -> None:
        """Refuses a tiling that no kernel can have, naming the field or the resource."""
        ranges = {
            "warpgroups": range(1, 4),
            "block_keys": range(STEP, 257, STEP),
            "narrow_keys": range(0, 257, STEP),
            "stages": range(2, 17),
            "q_stages": range(1, 5),
            "polynomial_exps": range(EXP_GROUP + 1),
            "e4m3_stages": range(2, 17),
        }
        for name, allowed in ranges.items():
            if not isinstance(value := getattr(self, name), int) or value not in allowed:
                kind = f"a multiple of {allowed.step}" if allowed.step > 1 else "an integer"
                raise ValueError(
                    f"tiling.{name} must be {kind} from {allowed[0]} to {allowed[-1]}, got {value!r}"
                )
        for demand, met in self._demands(variant).items():
            if not met:
                raise ValueError(f"{demand}, got {self}")
        keys = self.block_keys // (WARPS if self.thin else 1)  # of a warp
        s_and_p = keys // 2 + keys // (8 if variant.format else 4)
        matrices = self.out_columns(variant) // 2 + s_and_p + self.q_in_registers * variant.qk_columns // 4
        # ptxas fits each instruction into the registers that the CTA is launched with.
        widest = max(self.out_columns(variant) * (not variant.format), self.block_keys) // 2 + WGMMA_REGISTERS
        for resource, needed, limit in (
            ("bytes of shared memory", self.shared_bytes(variant), SHARED_BYTES),
            ("registers a thread", matrices + SPARE_REGISTERS, self.registers(variant)[0]),
            ("registers for one WGMMA", widest, self.launch_registers(variant)),
        ):
            if needed > limit:
                dims = f"{variant.dim}/{variant.dim_v}"
                raise ValueError(
                    f"{self} needs {needed} {resource} at head dims {dims}, and there are {limit}"
                )

    def _demands(self, variant: Variant) -> dict[str, bool]:
        demands = {
            "across_sequence=False needs persistent=False": self.across_sequence or not self.persistent,
            "deferred_division=False needs lazy_rescale=False and tensor_sums=False": self.deferred_division
            or not (self.lazy_rescale or self.tensor_sums),
        }
        if self.ascending:
            plain = self.specialised and not (variant.format or variant.cache or variant.features.sparse)
            demands["ascending needs specialised, 16 bits, and no cache, boolean mask or block mask"] = plain
            demands["ascending needs narrow_keys=0"] = len(self.widths) == 1
        if variant.format or variant.cache or variant.features.sparse:
            demands["8 bits, caches and boolean or block masks need specialised and deferred_division"] = (
                self.specialised and self.deferred_division
            )
        if variant.cache:
            plain = self.persistent and not (self.tensor_sums or self.streaming or self.traced)
            demands["a cache needs persistent=True, tensor_sums=False, streaming=False and traced=False"] = (
                plain
            )
        if self.thin:
            demands["thin needs a cache, and no qv"] = variant.cache in ("plain", "e4m3")
            demands["thin needs warpgroups=1, q_in_registers=True and stage_output=False"] = (
                self.warpgroups == 1 and self.q_in_registers and not self.stage_output
            )
            demands["thin needs block_keys to be a multiple of 64"] = self.block_keys % (WARPS * STEP) == 0
        if variant.features.dropout:
            demands["dropout needs tensor_sums=False"] = not self.tensor_sums
        if variant.format:
            demands[f"8 bits need block_keys={KEY_BLOCK}"] = self.block_keys == KEY_BLOCK
            demands[f"8 bits need narrow_keys to be a multiple of {DEPTH}"] = self.narrow_keys % DEPTH == 0
            demands["8 bits need overlap=False and paced=False"] = not (self.overlap or self.paced)
        if variant.cache == "e4m3":
            demands["an e4m3 cache needs block_keys to be a multiple of 32"] = self.block_keys % 32 == 0
        if variant.cache == "latent":
            demands["qv needs warpgroups=2 and block_keys <= 64"] = (
                self.warpgroups == 2 and self.block_keys <= 64
            )
            plain = not (self.overlap or self.pingpong or self.q_in_registers or self.stage_output)
            demands["qv needs overlap, pingpong, q_in_registers and stage_output to be False"] = plain
        if variant.features.sparse:
            whole = self.block_keys in (CELL, 2 * CELL) and self.narrow_keys == 0
            demands["a boolean or block mask needs block_keys of 64 or 128, and narrow_keys=0"] = whole
        return demands


@dataclass(frozen=True)
class Sweep:
    """One kernel of the backward pass: which gradients it computes, and how it cuts up its work.

    A sweep for dq alone owns queries and walks keys. All others own keys and walk queries; if such a
    sweep computes dq too, it adds its part of it to a float32 workspace.
    """

    gradients: str  # of q, k and v: "q", "kv" or "qkv"
    warpgroups: int = 2
    block: int = 64  # rows of the walked side a step
    narrow: int = 0  # a step shrinks to a multiple of this where the mask allows; 0 keeps it whole
    stages: int = 2
    owned_stages: int = 1
    held: tuple[int, int] = (0, 0)  # columns of each owned operand that are kept in registers too
    paired: bool = False  # the two warpgroups share 64 keys: one sums dV, and the other dK
    stage_output: bool = False
    pingpong: bool = True
    greedy: bool = False  # consumers take 8 more registers from the producer
    preload: bool = False  # statistics are read while the product that they go with is still running
    tensor_deltas: bool = False  # the tensor cores subtract delta from dP, and no thread reads it

    def __post_init__(self) -> None:
        assert not (self.paired and (self.pingpong or self.stage_output)), "a pair has no turns or staging"

    @property
    def row_groups(self) -> int:
        """Tiles of 64 rows in a work item."""
        return 1 if self.paired else self.warpgroups

    @property
    def owned_rings(self) -> int:
        """One to a row group, so that none waits for another's rows. A shared dQ needs all rows, though."""
        return 1 if self.shares_dq else self.row_groups

    def holds_all(self, variant: Variant) -> bool:
        return self.held[0] >= variant.dim and self.held[1] >= variant.dim_v

    @property
    def owns_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def shares_dq(self) -> bool:
        return self.gradients == "qkv"

    @property
    def statistics_bytes(self) -> int:
        """Of a block of queries: an LSE, an offset and a delta for each, and a flag."""
        return self.block * (8 + (OFFSET_BYTES if self.tensor_deltas else 4)) + 16

    @property
    def widths(self) -> tuple[int, ...]:
        return _widths(self.block, self.narrow)

    def finds_residues(self, variant: Variant) -> bool:
        return variant.features.bias and not self.owns_keys

    def dq_rows(self, variant: Variant) -> int:
        """The two warpgroups split a block's dQ by panel, or by query if it has only one."""
        return self.block if variant.dim > PANEL else self.block // 2

    def shared_bytes(self, variant: Variant) -> int:
        rows = self.row_groups * ROWS
        score, value = tile_bytes(rows, variant.dim), tile_bytes(rows, variant.dim_v)
        walked = tile_bytes(self.block, variant.dim) + tile_bytes(self.block, variant.dim_v)
        total = self.owned_stages * (score + value)
        total += self.stages * (walked + self.owns_keys * self.statistics_bytes)
        total += self.stage_output * (score + self.owns_keys * value)
        total += self.shares_dq * DS_BUFFERS * tile_bytes(self.block, rows)
        total += (self.stages + self.owned_stages * self.owned_rings + self.shares_dq) * BARRIER_BYTES
        # memcheck takes a table of deltas for twice as large, as its WGMMA reads each row twice.
        total += self.tensor_deltas * self.block * OFFSET_BYTES
        total += self.paired * relay_bytes(self.block // 2)
        total += VERDICT_BYTES * self.finds_residues(variant)
        return total + QUEUE_BYTES + SPARSE_BYTES * variant.features.sparse
