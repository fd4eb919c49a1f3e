"""Reads the raw page of a Nsight Compute report, and works out what limits each kernel."""

import csv
import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

NAME = "Kernel Name"
TIME = "gpu__time_duration.sum"
READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
# Bytes between L2 and the SMs. Reads are counted at the SMs, because L2 sees some of them merged and some
# once in each of its halves. Writes are counted at L2, because the SMs' count of them takes a second pass.
L2_READ, L2_SECTORS_WRITTEN = "l1tex__m_xbar2l1tex_read_bytes.sum", "lts__t_sectors_srcunit_tex_op_write.sum"
SECTOR_BYTES = 32
L2_HITS = "lts__t_sector_hit_rate.pct"
TENSOR, DRAM = "tensor pipe", "DRAM"
BUSY = {
    TENSOR: "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "exponential unit": "sm__inst_executed_pipe_xu.avg.pct_of_peak_sustained_elapsed",
    "ALU pipe": "sm__pipe_alu_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "FMA pipe": "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed",
    "L1 and shared memory": "l1tex__throughput.avg.pct_of_peak_sustained_elapsed",
    "L2": "lts__throughput.avg.pct_of_peak_sustained_elapsed",
}
COUNTERS = (TIME, READ, WRITTEN, L2_HITS, *BUSY.values())

# These come with the sections. The hardware's own count of bank conflicts includes other kinds of replay.
CONFLICTS, WAVEFRONTS = "derived__memory_l1_wavefronts_shared_excessive", "memory_l1_wavefronts_shared"
REGISTERS = "launch__registers_per_thread"
MEMORY_KHZ, BUS_BITS = "device__attribute_memory_clock_rate", "device__attribute_global_memory_bus_width"
STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
USED = (NAME, *COUNTERS, CONFLICTS, WAVEFRONTS, REGISTERS, MEMORY_KHZ, BUS_BITS)

SCALES = {"us": 1e3, "ms": 1e6, "s": 1e9, "Kbyte": 1e3, "Mbyte": 1e6, "Gbyte": 1e9}  # to ns and bytes
BINDS_FROM = 0.6  # of a unit's peak; a kernel with no unit so busy is waiting, not working


@dataclass(frozen=True)
class Launch:
    """One kernel's metrics in base units. Those that ncu could not collect are absent."""

    name: str
    metrics: Mapping[str, float]

    @property
    def us(self) -> float:
        return self.metrics[TIME] / 1e3

    @property
    def dram_bytes(self) -> float:
        return self.metrics[READ] + self.metrics[WRITTEN]

    @property
    def l2_bytes(self) -> float:
        return self.metrics[L2_READ] + SECTOR_BYTES * self.metrics[L2_SECTORS_WRITTEN]

    @property
    def busy(self) -> dict[str, float]:
        """Each unit's share of its peak."""
        shares = {unit: self.metrics[name] / 100 for unit, name in BUSY.items() if name in self.metrics}
        with suppress(KeyError):
            bytes_per_us = 2 * self.metrics[MEMORY_KHZ] / 1e3 * self.metrics[BUS_BITS] / 8  # double data rate
            shares[DRAM] = self.dram_bytes / self.us / bytes_per_us
        return shares

    @property
    def intensity(self) -> float:
        """Tensor work per DRAM byte, over that at the roofline's ridge, where both are equally busy."""
        return self.busy[TENSOR] / self.busy[DRAM]

    @property
    def of_roof(self) -> float:
        return max(self.busy[TENSOR], self.busy[DRAM])

    @property
    def binds(self) -> str:
        unit = max(self.busy, key=self.busy.__getitem__)
        return unit if self.busy[unit] >= BINDS_FROM else "latency"

    @property
    def stalls(self) -> list[tuple[str, float]]:
        """Each reason's share of all warps' cycles, largest first. A selected warp is not stalled."""
        cycles = {found[1]: x for name, x in self.metrics.items() if (found := STALL.fullmatch(name))}
        total = sum(cycles.values())
        shares = ((reason, x / total) for reason, x in cycles.items() if x and reason != "selected")
        return sorted(shares, key=lambda stall: -stall[1])


def launches(text: str) -> list[Launch]:
    names, units, *rows = _table(text)
    found = []
    for row in rows:
        metrics = {}
        for name, unit, cell in zip(names, units, row, strict=True):
            with suppress(ValueError):  # text, or n/a
                metrics[name] = float(cell.replace(",", "")) * SCALES.get(unit, 1)
        found.append(Launch(short_name(row[names.index(NAME)]), metrics))
    if not found or not all(launch.metrics.get(TIME) for launch in found):
        raise ValueError(f"the report has no kernels, or lacks their {TIME}")
    return found


def trimmed(text: str) -> str:
    """Only the columns that are read, which name no host, process or path."""
    table, out = _table(text), io.StringIO()
    kept = [index for index, name in enumerate(table[0]) if name in USED or STALL.fullmatch(name)]
    csv.writer(out, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(
        [row[index] for index in kept] for row in table
    )
    return out.getvalue()


def short_name(name: str) -> str:
    """Without C++ namespaces, templates and parameters, or what the DSL adds to a function's name."""
    name = re.sub(r"^void |<unnamed>::|\(anonymous namespace\)::", "", name)
    name = re.split(r"[<(]", name)[0].rpartition("::")[2]
    if name.startswith("kernel_cutlass_"):
        name = re.split(r"_[A-Z]", name.removeprefix("kernel_cutlass_"))[0]
    return name.removesuffix("_0")[:48]


def _table(text: str) -> list[list[str]]:
    """Names, units, and a row for each launch. ncu's own remarks are not quoted."""
    rows = list(csv.reader(line for line in text.splitlines() if line.startswith('"')))
    if len(rows) < 2 or NAME not in rows[0] or any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("this is not the raw page of a Nsight Compute report")
    return rows
