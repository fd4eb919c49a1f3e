"""WGMMA: a warpgroup's asynchronous matrix product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from cutlass import Constexpr, Float32, Int32

from flash3.kernels.config import OFFSET_BYTES, ONES, PANEL, STEP
from flash3.kernels.hopper.dsl import ptx, vector
from flash3.kernels.hopper.fragment import Accumulator, Packed
from flash3.kernels.hopper.tile import ROW_BYTES, Tile

SHAPES = {
    "bf16": "k16.f32.bf16.bf16",
    "f16": "k16.f32.f16.f16",
    "e4m3": "k32.f32.e4m3.e4m3",
    "int8": "k32.s32.s8.s8",
}
# The upper word of a matrix descriptor: 128-byte swizzle, and 1024 bytes from 8 rows to the next 8.
DESCRIPTOR_HIGH = 1 << 30 | 8 * ROW_BYTES >> 4
OFFSETS_HIGH = 8 * OFFSET_BYTES >> 4  # that of a table of offsets, which has no swizzle
MINUS_HALVES = 0xBF00BF00  # in bfloat16


def _descriptor(tile: Tile) -> Int32:
    """The lower word of a matrix descriptor: the address and the distance between panels."""
    return (tile.address >> 4) + (tile.panel_bytes >> 4 << 16)


def _offset(tile: Tile, depth: int, along_rows: bool) -> int:
    """What moves a descriptor to a depth of the product."""
    offset = depth * ROW_BYTES if along_rows else depth // PANEL * tile.panel_bytes + depth % PANEL * 2
    return offset >> 4


def _point(name: str, operand: int, offset: int) -> str:
    return f"add.s32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {DESCRIPTOR_HIGH}}};"


def offset_row(value: Float32) -> list[Int32]:
    """A column's entry in the table that `Gemm.minus` names: three bfloat16 that sum to the value exactly."""
    terms = []
    for _ in range(3):
        terms.append(value.bitcast(Int32) & -(1 << 16))
        value -= terms[-1].bitcast(Float32)
    return [*terms, Int32(0)]


class Held(NamedTuple):
    """A left operand whose first columns come from registers, which spares shared memory's bandwidth."""

    first: Packed | None
    tile: Tile  # not needed if they are all

    @staticmethod
    def of(a: "Left") -> "Held":
        if isinstance(a, Packed):
            return Held(a, cast(Tile, None))
        return Held(None, a) if isinstance(a, Tile) else a

    def words(self, depth: int) -> list[Int32]:
        return self.first.words(min(depth, self.first.columns)) if self.first else []


Left = Tile | Packed | Held


@dataclass(frozen=True)
class Gemm:
    """result = a @ b, or result += a @ b, over `depth` columns of a and rows of b.

    Depths count 16 bits, as a Tile's columns do. The result of an int8 product holds the bits of integers.
    With `ones`, a tile that lies after b in memory, the result's last columns are the sums of a's rows.
    With `minus`, the address of a table of `offset_row`s, each column of the result is less its offset.
    With `in_place`, ptxas is led to think that the product may read the values that it replaces.
    """

    result: Accumulator
    dtype: Constexpr[str]
    depth: Constexpr[int]
    accumulate: Constexpr[bool] = False
    ones: Tile | None = None
    minus: Int32 | None = None
    in_place: Constexpr[bool] = False

    def issue(self, a: Left, b: Tile, until: Int32 | None = None, stops: Sequence[int] = ()) -> None:
        """Starts the product: to the first of `stops` that is at least `until`, or else to the full depth."""
        count, stops = self.result.columns // 2, [stop for stop in stops if stop < self.depth]
        a = Held.of(a)
        words = a.words(self.depth)
        left = [*words, *([_descriptor(a.tile)] if 4 * len(words) < self.depth else [])]
        inputs = [*self._descriptors(b), *left, *([until] if stops else [])]
        # Each depth gets a chain of its own: ptxas pads a chain that can be left halfway.
        lines = [".reg .b32 low; .reg .b64 a, b; .reg .pred short;"]
        ending = ["wgmma.commit_group.sync.aligned;", "bra.uni done;"]
        if self.in_place:
            lines.append(".reg .pred never; mov.u32 low, %nctaid.x; setp.eq.u32 never, low, 0;")
        if self.minus is not None:
            lines.append(f".reg .b32 m<4>; {''.join(f'mov.b32 m{i}, {MINUS_HALVES}; ' for i in range(4))}")
            ending.insert(0, self._subtraction(count + len(inputs)))
        for stop in stops:
            lines.append(f"setp.le.s32 short, ${count + len(inputs) - 1}, {stop}; @short bra.uni to{stop};")
        for depth in (self.depth, *stops):
            lines += [f"to{depth}:", *self._chain(a.tile, len(words), b, depth), *ending]
        inputs += [] if self.minus is None else [self.minus >> 4]
        code = "\n".join(["{", *lines, "done:", "}"])
        if self.accumulate or self.in_place:
            self.result.assign(ptx(code, *inputs, updates=self.result.values()))
        else:
            self.result.assign(ptx(code, *inputs, returns=[Float32] * count))

    def wait(self, pending: int = 0) -> None:
        """Waits for this product, with at most `pending` later ones still running."""
        # Passing the result through keeps the compiler from reading it any sooner.
        self.result.assign(ptx(f"wgmma.wait_group.sync.aligned {pending};", updates=self.result.values()))

    def _descriptors(self, b: Tile) -> list[Int32]:
        """If b is one panel, the ones pass for its second. Otherwise they take WGMMAs of their own."""
        if self.ones and b.columns == PANEL:
            return [(b.address >> 4) + (self.ones.address - b.address >> 4 << 16)]
        return [_descriptor(tile) for tile in (b, self.ones) if tile]

    def _parts(self, b: Tile, at: int) -> list[tuple[int, int, int]]:
        """For each descriptor: its first column of the result, its width, and its offset at this depth."""
        columns, offset = self.result.columns, _offset(b, at, not b.transposed)
        if not self.ones:
            return [(0, columns, offset)]
        if b.columns == PANEL:
            return [(0, columns, offset - (offset << 16))]  # the ones stay where they are
        return [(0, columns - ONES, offset), (columns - ONES, ONES, 0)]

    def _subtraction(self, operand: int) -> str:
        """One more WGMMA. A table's row is half of its depth and is read twice, so it is weighted by -1/2."""
        shape, result = f"m64n{self.result.columns}{SHAPES['bf16']}", vector(0, self.result.columns // 2)
        product = f"wgmma.mma_async.sync.aligned.{shape} {result}, {{m0, m1, m2, m3}}, b, 1, 1, 1, 0;"
        return f"mov.b64 b, {{${operand}, {OFFSETS_HIGH}}}; {product}"

    def _chain(self, a: Tile, words: int, b: Tile, depth: int) -> Iterator[str]:
        """The operands are the result, the right descriptors, so many words of a, and its descriptor."""
        right = self.result.columns // 2
        left = right + len(self._parts(b, 0))
        options = {"int8": 1, "e4m3": 3}.get(self.dtype)  # 8 bits cannot be transposed, nor integers negated
        yield "wgmma.fence.sync.aligned;"
        for at in range(0, depth, STEP):
            if at < 4 * words:
                source, transposes = vector(left + at // 4, 4), [not b.transposed]
            else:
                source, transposes = "a", [a.transposed, not b.transposed]
                yield _point("a", left + words, _offset(a, at, a.transposed))
            adds = 1 if self.accumulate or at > 0 else "never" if self.in_place else 0
            flags = ", ".join(map(str, (adds, 1, 1, *map(int, transposes))[:options]))
            for i, (first, width, offset) in enumerate(self._parts(b, at)):
                shape, result = f"m64n{width}{SHAPES[self.dtype]}", vector(first // 2, width // 2)
                yield _point("b", right + i, offset)
                yield f"wgmma.mma_async.sync.aligned.{shape} {result}, {source}, b, {flags};"
