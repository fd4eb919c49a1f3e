"""Reads a block of attn_mask into an Accumulator's layout, and adds up a bias's gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from flash3.kernels.config import RUN
from flash3.kernels.hopper.dsl import jit, load_or, ptx, registers, select, thread, vector
from flash3.kernels.hopper.fragment import HALVES, Accumulator, transpose_quad, unpack
from flash3.kernels.terms import Site, Terms, own_columns

BITS = {"bool": 8, "f16": 16, "bf16": 16, "f32": 32}

Loader = Callable[[Site, Int32, int, tuple[int, ...]], list[Int32]]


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
            self._fill(words, self._by_element, site, block, width, halves)
        elif (self.terms.settings.mask_runs != 0) & ((block + site.first_key) & (RUN - 1) == 0):
            self._fill(words, self._by_run, site, block, width, halves)
        else:
            self._fill(words, self._by_element, site, block, width, halves)
        return self._decode(words, width // 4)

    def hide(self, s: Accumulator, site: Site, block: Int32, hidden: float) -> None:
        """A row at a time, which spares registers for the steps that need no test."""
        for half in HALVES:
            (flags,) = self.read(site, block, s.columns, (half,))
            s.set_row(
                half, [select(flag == 0, hidden, x) for flag, x in zip(flags, s.row(half), strict=True)]
            )

    def _fill(
        self, words: cute.Tensor, load: Loader, site: Site, block: Int32, width: int, halves: tuple[int, ...]
    ) -> None:
        """Values of up to 16 bits go two to a word, which halves the registers that a block takes."""
        for i, word in enumerate(load(site, block, width, halves)):
            words[i] = word

    def _by_element(self, site: Site, block: Int32, width: int, halves: tuple[int, ...]) -> list[Int32]:
        bits, words = BITS[self.dtype], []
        first = site.column(block) + site.first_key
        limit = site.columns if site.transposed else self.terms.settings.mask_keys
        for half in halves:
            offset, stride = site.locate(self.terms.settings.mask, half, block)
            for column in own_columns(width):
                words += self._load(offset + stride * column, bits, Uint32(first + column) < Uint32(limit))
        return (
            words
            if bits == 32
            else [low | high << bits for low, high in zip(words[::2], words[1::2], strict=True)]
        )

    def _by_run(self, site: Site, block: Int32, width: int, halves: tuple[int, ...]) -> list[Int32]:
        """L1 looks up one line a cycle, so a thread loads adjacent keys, and its quad then trades pairs."""
        bits, settings, lane = BITS[self.dtype], self.terms.settings, thread() & 3
        first, runs = block + site.first_key + RUN * lane, []
        for half, column in product(halves, range(0, width, 4 * RUN)):
            offset = settings.mask.offset(site.sequence, site.heads[half], site.rows[half]) + Int64(first) * (
                bits // 8
            )
            wanted = Uint32(first + column) < Uint32(settings.mask_keys)
            runs.append((column, self._load(offset + column * bits // 8, RUN * bits, wanted)))
        words = []
        for column, run in runs:
            if bits == 8:
                run = [pair for word in run for pair in (word, word >> 16)]
            traded = [transpose_quad(run[i :: len(run) // 4]) for i in range(len(run) // 4)]
            words += [
                word for pair in list(zip(*traded, strict=True))[: (width - column) // 8] for word in pair
            ]
        return words

    def _load(self, offset: Int64, bits: int, wanted: Boolean) -> list[Int32]:
        if bits > 128:
            return self._load(offset, 128, wanted) + self._load(offset + 16, bits - 128, wanted)
        count, absent = max(bits // 32, 1), 0 if self.dtype != "bool" else 0xFF if bits == 8 else -1
        kind, target = (f"v{count}.b32", vector(0, count)) if count > 1 else (f"u{bits}", "$0")
        code = f"@${count + 1} ld.global.nc.{kind} {target}, [${count}];"
        return ptx(code, self.terms.at.mask + offset, wanted, updates=[Int32(absent)] * count)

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
