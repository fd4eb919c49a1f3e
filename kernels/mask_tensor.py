"""Reads a block of attn_mask into an Accumulator's layout, and adds up a bias's gradient."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from flash3.kernels.hopper.dsl import jit, load_or, ptx, registers, select, vector
from flash3.kernels.hopper.fragment import HALVES, Accumulator, unpack
from flash3.kernels.terms import Site, Terms, own_columns

BITS = {"bool": 8, "f16": 16, "bf16": 16, "f32": 32}


@dataclass(frozen=True)
class MaskTensor:
    terms: Terms
    dtype: Constexpr[str]

    @jit
    def read(
        self, site: Site, block: Int32, width: Constexpr[int], halves: Constexpr[tuple[int, ...]] = HALVES
    ) -> list[list[Int32 | Float32]]:
        """These rows' values: floats of a bias, or integers that are 0 where a key is hidden.

        Where the mask has no entry, a key is neither biased nor hidden.
        """
        words = registers(len(halves) * width // (4 if self.dtype == "f32" else 8), Int32)
        if cutlass.const_expr(site.transposed):
            self._fill(words, site, block, width, halves, paired=False)
        elif (self.terms.settings.mask_pairs != 0) & ((block + site.first_key) & 1 == 0):
            self._fill(words, site, block, width, halves, paired=True)
        else:
            self._fill(words, site, block, width, halves, paired=False)
        return self._decode(words, width // 4)

    def hide(self, s: Accumulator, site: Site, block: Int32, hidden: float) -> None:
        """A row at a time, which spares registers for the steps that need no test."""
        for half in HALVES:
            (flags,) = self.read(site, block, s.columns, (half,))
            s.set_row(
                half, [select(flag == 0, hidden, x) for flag, x in zip(flags, s.row(half), strict=True)]
            )

    def _fill(
        self, words: cute.Tensor, site: Site, block: Int32, width: int, halves: tuple[int, ...], paired: bool
    ) -> None:
        """Values of up to 16 bits go two to a word, which halves the registers that a block takes."""
        bits, loaded = BITS[self.dtype], []
        first = site.column(block) + (0 if site.transposed else site.first_key)
        limit = site.columns if site.transposed else self.terms.settings.mask_keys
        for half in halves:
            offset, stride = site.locate(self.terms.settings.mask, half, block)
            for column in own_columns(width)[:: 1 + paired]:
                address = self.terms.at.mask + offset + (column * bits // 8 if paired else stride * column)
                loaded += self._load(address, bits << paired, Uint32(first + column) < Uint32(limit))
        if not paired and bits < 32:
            loaded = [low | high << bits for low, high in zip(loaded[::2], loaded[1::2], strict=True)]
        for i, word in enumerate(loaded):
            words[i] = word

    def _load(self, address: Int64, bits: int, wanted: Boolean) -> list[Int32]:
        count, absent = max(bits // 32, 1), (1 << bits) - 1 if self.dtype == "bool" else 0
        kind, target = ("v2.b32", vector(0, 2)) if count == 2 else (f"u{bits}", "$0")
        code = f"@${count + 1} ld.global.nc.{kind} {target}, [${count}];"
        return ptx(code, address, wanted, updates=[Int32(absent)] * count)

    def _decode(self, words: cute.Tensor, size: int) -> list[list[Int32 | Float32]]:
        loaded = [words[i] for i in range(cute.size(words))]
        if self.dtype == "bool":
            values = [word & byte for word in loaded for byte in (0xFF, 0xFF00)]
        else:
            values = (
                [x.bitcast(Float32) for x in loaded] if self.dtype == "f32" else unpack(loaded, self.dtype)
            )
        return [values[i : i + size] for i in range(0, len(values), size)]


def add_bias_gradient(terms: Terms, ds: Accumulator, site: Site, block: Int32, fixed_point: bool) -> None:
    """The buffer has room for keys in pairs. In fixed point, the order of the additions has no effect."""
    unit = load_or(terms.at.dbias_unit, Float32(0.0), Boolean(True)) if fixed_point else None
    for half in HALVES:
        values, (offset, stride) = ds.row(half), site.locate(terms.settings.dbias, half, block)
        for i, column in enumerate(own_columns(ds.columns)[::2]):
            pair, address = values[2 * i : 2 * i + 2], terms.at.dbias + offset + stride * column
            wanted = site.live[half] & (site.column(block) + column < site.columns)
            if unit is None:
                ptx("@$3 red.global.add.v2.f32 [$0], {$1, $2};", address, *pair, wanted)
                continue
            for j, value in enumerate(pair):
                code = "{ .reg .s64 n; cvt.rni.s64.f32 n, $1; @$2 red.global.add.u64 [$0], n; }"
                ptx(code, address + 8 * j, value * unit, wanted)
