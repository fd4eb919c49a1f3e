"""Conversions between float32 and the narrower types in which values are stored."""

from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64

from flash3.kernels.hopper.dsl import load_global, ptx, registers, store_global
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed, pair_up, unpack

BYTES = {"e4m3": 1, "f16": 2, "bf16": 2, "f32": 4}


def pack(values: Sequence[Float32], kind: str) -> list[Int32]:
    """Rounds to nearest, and saturates. `kind` is "e4m3", "int8" or "uint8"."""
    if kind == "e4m3":
        cast = "cvt.rn.satfinite.e4m3x2.f32"
        code = f".reg .b16 a, b; {cast} a, $2, $1; {cast} b, $4, $3; mov.b32 $0, {{a, b}};"
    else:  # ptxas makes two instructions of these six
        join = f"cvt.pack.sat.{'s8' if kind == 'int8' else 'u8'}.s32.b32"
        code = ".reg .b32 n<5>; " + "".join(f"cvt.rni.s32.f32 n{i}, ${i}; " for i in range(1, 5))
        code += f"{join} n0, n4, n3, 0; {join} $0, n2, n1, n0;"
    groups = (values[i : i + 4] for i in range(0, len(values), 4))
    return [ptx(f"{{ {code} }}", *group, returns=[Int32], pure=True)[0] for group in groups]


def widen(words: Sequence[Int32]) -> list[Int32]:
    """e4m3 to pairs of float16."""
    cast = "cvt.rn.f16x2.e4m3x2"
    code = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {cast} $0, a; {cast} $1, b; }}"
    return [pair for word in words for pair in ptx(code, word, returns=[Int32] * 2, pure=True)]


def rounded(values: Sequence[Float32], kind: str) -> list[Float32]:
    """The values that `pack` would store."""
    if kind == "int8":
        return [ptx("cvt.rni.f32.f32 $0, $1;", value, returns=[Float32], pure=True)[0] for value in values]
    return unpack(widen(pack(values, kind)), "f16")


def read_floats(
    row: Int64, column: Int32, dtype: str, count: int, wanted: Boolean | bool = True
) -> list[Float32]:
    """Adjacent values in global memory, aligned to their size or to 16 bytes; zeros if not wanted."""
    address, size = row + Int64(BYTES[dtype] * column), count * BYTES[dtype] // 4
    words = [word for i in range(0, size, 4) for word in load_global(address + 4 * i, min(size, 4), wanted)]
    if dtype == "f32":
        return [word.bitcast(Float32) for word in words]
    return unpack(widen(words), "f16") if dtype == "e4m3" else unpack(words, dtype)


def write_floats(row: Int64, column: Int32, dtype: str, values: Sequence[Float32]) -> None:
    if dtype == "f32":
        words = [value.bitcast(Int32) for value in values]
    else:
        words = pack(values, dtype) if dtype == "e4m3" else pair_up(values, dtype)
    for i in range(0, len(words), 4):
        store_global(row + Int64(BYTES[dtype] * column) + 4 * i, words[i : i + 4], Boolean(True))


def codes_to_operand(codes: Accumulator) -> Packed:
    """As an 8-bit operand a thread holds 4 adjacent keys of every 16, and in an accumulator two pairs that
    are 8 apart. No thread trades any: V's keys are stored in the order that this gives them."""
    upper, lower = (pack(codes.row(half), "uint8") for half in HALVES)
    packed = Packed(registers(codes.columns // 8, Int32))
    packed.assign([word for pair in zip(upper, lower, strict=True) for word in pair])
    return packed
