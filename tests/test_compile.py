"""The machine code of the tiling table's kernels. Needs no GPU."""

import platform
import re
import shutil
import subprocess
from dataclasses import astuple
from importlib.metadata import files

import pytest

pytest.importorskip("cutlass", reason="the compiler runs only on Linux")

from flash3.hopper import compiler, tiling
from flash3.hopper.precompile import kernels_for
from flash3.kernels.backward.bookends import Bookend
from flash3.kernels.backward.kernel import Backward
from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.kernel import Forward

pytestmark = pytest.mark.large

ROW_DIMS = [(row.dim, row.dim_v) for row in tiling.TABLE]
ODD_DIMS = [(16, 16), (80, 80), (160, 160), (64, 256), (256, 64)]
VARIANTS = [*(Variant("bf16", *dims) for dims in ROW_DIMS + ODD_DIMS), Variant("f16", 128, 128)]


KERNELS = [
    *kernels_for(VARIANTS),
    *kernels_for([Variant("bf16", *dims) for dims in ROW_DIMS], precisions=["fp8", "int8", "e4m3"]),
]


def name(kernel):
    if isinstance(kernel, Forward):
        role = "forward" if kernel.tiling == tiling.forward_tiling(kernel.variant, False) else "sliding"
    elif isinstance(kernel, Backward):
        role = f"d{kernel.sweep.gradients}"
    else:
        return "-".join(re.findall(r"\w+", re.sub(r"\w+=", "", repr(kernel))))
    return "-".join(map(str, filter(None, (*astuple(kernel.variant), role))))


def disassemble(kernel, folder):
    code, cubin = compiler.build(kernel), folder / "kernel.cubin"
    cubin.write_bytes(code[code.index(b"\x7fELF", 4) :])  # an ELF file inside the host's
    nvdisasm = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    return subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)


def faults(kernel, sass):
    def count(opcode):
        return len(re.findall(rf"\s{opcode}[.\s]", sass))

    found = {}
    if count("(?:STL|LDL)"):
        found["spills"] = f"{count('STL')} STL, {count('LDL')} LDL"
    if not isinstance(kernel, Forward | Backward):
        return found
    wgmma, waits = count("[A-Z]GMMA"), count(r"WARPGROUP\.DEPBAR")
    if missing := [opcode for opcode in ("[A-Z]GMMA", "UTMALDG", "USETMAXREG") if not count(opcode)]:
        found["lacks"] = ", ".join(missing)
    if waits > 0.75 * wgmma:  # when ptxas cannot pipeline WGMMAs, it waits after each
        found["serialised"] = f"{waits} waits for {wgmma} WGMMAs"
    return found


@pytest.mark.parametrize("kernel", dict.fromkeys(KERNELS), ids=name)
def test_a_kernel_is_pipelined_and_spills_nothing(kernel, tmp_path):
    found = faults(kernel, disassemble(kernel, tmp_path))
    assert not found


def test_a_tiling_short_of_registers_is_caught(tmp_path):
    kernel = Forward(Variant("bf16", 128, 128), Tiling(3, 160, 0))
    assert faults(kernel, disassemble(kernel, tmp_path)).keys() == {"spills", "serialised"}


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86 objdump")
def test_the_launcher_runs_on_any_x86_cpu(tmp_path):
    path = tmp_path / "kernel.o"
    path.write_bytes(compiler.build(Bookend(VARIANTS[0], closes=True)))
    assembly = subprocess.check_output(["objdump", "-d", path], text=True)
    assert "%xmm" in assembly
    assert not re.search(r"\tv[a-z]+ |%[yz]mm", assembly)
