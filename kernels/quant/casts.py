"""Conversions between float32 and words of four 8-bit values."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from flash3.kernels.hopper.dsl import ptx, registers
from flash3.kernels.hopper.fragment import HALVES, Accumulator, Packed, unpack

ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which the low bits then hold


def pack(values: Sequence[Float32], kind: str) -> list[Int32]:
    """Rounds to nearest. For int8 the values must be in range."""
    if kind == "int8":
        values = [(value + ROUNDER).bitcast(Int32) for value in values]
        code = (
            ".reg .b32 a, b; prmt.b32 a, $1, $2, 0x40; prmt.b32 b, $3, $4, 0x40; prmt.b32 $0, a, b, 0x5410;"
        )
    else:
        cast = "cvt.rn.satfinite.e4m3x2.f32"
        code = f".reg .b16 a, b; {cast} a, $2, $1; {cast} b, $4, $3; mov.b32 $0, {{a, b}};"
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


def weights_to_e4m3(p: Accumulator) -> Packed:
    """As an 8-bit operand a thread holds 4 adjacent keys of every 16, and in an accumulator two pairs that
    are 8 apart. No thread trades any: V's keys are stored in the order that this gives them."""
    upper, lower = (pack(p.row(half), "e4m3") for half in HALVES)
    packed = Packed(registers(p.columns // 8, Int32))
    packed.assign([word for pair in zip(upper, lower, strict=True) for word in pair])
    return packed
