"""The machine code of the tiling table's kernels. Needs no GPU."""

import platform
import re
import shutil
import subprocess
from dataclasses import is_dataclass, replace
from importlib.metadata import files

import pytest
import torch

pytest.importorskip("cutlass", reason="the compiler runs only on Linux")

from flash3.hopper import compiler, stand_ins, tiling
from flash3.hopper.catalogue import kernels_for
from flash3.kernels.backward.bookends import Bookend
from flash3.kernels.backward.kernel import Backward
from flash3.kernels.config import Tiling, Variant
from flash3.kernels.forward.kernel import Forward
from flash3.kernels.serving.kernel import Serving
from flash3.problem import E4M3

pytestmark = pytest.mark.large

ROW_DIMS = [(row.dim, row.dim_v) for row in tiling.TABLE]
ODD_DIMS = [(16, 16), (80, 80), (160, 160), (64, 256), (256, 64)]
BF16 = torch.bfloat16
FEATURES = [option for option in stand_ins.OPTIONS if option not in ("bias-fp16", "bias-fp32")]


def problems(pairs, *options):
    return [stand_ins.attention(BF16, *dims, options) for dims in pairs]


def plain_kernels():
    wide = [*problems(ROW_DIMS + ODD_DIMS), stand_ins.attention(torch.float16, 128, 128)]
    narrow = [
        y for x in problems(ROW_DIMS) for p in ("fp8", "int8", "e4m3") for y in stand_ins.in_8_bits(x, p)
    ]
    return kernels_for(wide + narrow)


def serving_kernels():
    """With every way to append. Smaller heads leave a lone consumer of 64 rows registers to spare."""
    cached = stand_ins.on_a_latent_cache(problems(ROW_DIMS)[0], 512)
    for x in problems(ROW_DIMS):
        cached += stand_ins.on_a_cache(x, BF16)
    for x in problems(tiling.E4M3_CACHE):
        cached += stand_ins.on_a_cache(x, E4M3) + stand_ins.on_a_cache(replace(x, dtype=E4M3), E4M3)
    return [x for x in kernels_for(cached) if not (serving_role(x) == "decode" and x.variant.dim < 128)]


def feature_kernels():
    wide = [x for option in FEATURES for x in problems([(64, 64), (128, 128)], option)]
    kernels = kernels_for([*wide, *(y for x in wide for y in stand_ins.on_a_cache(x, BF16))])
    return [x for x in kernels if not (isinstance(x, Bookend) or is_roomy(x))]  # no feature alters a bookend


def is_roomy(kernel):
    """A lone consumer has registers to spare for any feature. The largest thin one stands for them all."""
    return serving_role(kernel) == "decode" or (serving_role(kernel) == "thin" and kernel.variant.dim < 128)


def serving_role(kernel):
    if isinstance(kernel, Serving):
        mixed = kernel.tiling == tiling.serving_tiling(kernel.variant)
        return "serving" if mixed else "thin" if kernel.tiling.thin else "decode"


KERNELS = [*plain_kernels(), *serving_kernels(), *feature_kernels()]
# A few words, which is right but a little slower.
SPILLING = {"bf16-128-128-bool-sparse-dkv"}


def name(kernel):
    if isinstance(kernel, Forward):
        role = "forward" if kernel.tiling == tiling.forward_tiling(kernel.variant, False) else "sliding"
    elif isinstance(kernel, Backward):
        role = f"d{kernel.sweep.gradients}"
    elif isinstance(kernel, Serving):
        role = serving_role(kernel)
    else:
        return "-".join([type(kernel).__name__, *words(kernel)])
    return "-".join([*words(kernel.variant), role])


def words(record):
    for field, value in vars(record).items():
        if is_dataclass(value):
            yield from words(value)
        elif value:
            yield field if value is True else str(value)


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
    if not isinstance(kernel, Forward | Backward | Serving):
        return found
    wgmma, waits = count("[A-Z]GMMA"), count(r"WARPGROUP\.DEPBAR")
    product = "HMMA" if serving_role(kernel) == "thin" else "[A-Z]GMMA"
    if missing := [opcode for opcode in (product, "UTMALDG", "USETMAXREG") if not count(opcode)]:
        found["lacks"] = ", ".join(missing)
    if waits > 0.75 * wgmma:  # when ptxas cannot pipeline WGMMAs, it waits after each
        found["serialised"] = f"{waits} waits for {wgmma} WGMMAs"
    if isinstance(kernel, Forward) and kernel.tiling.overlap:
        beside_pv = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", sass, re.DOTALL)
        if beside_pv and beside_pv[1].count("MUFU.EX2") < kernel.tiling.block_keys // 4:
            found["exposed"] = "the exponentials wait for PV"
    return found


@pytest.mark.parametrize("kernel", dict.fromkeys(KERNELS), ids=name)
def test_a_kernel_is_pipelined_and_spills_nothing(kernel, tmp_path):
    found = faults(kernel, disassemble(kernel, tmp_path))
    if name(kernel) in SPILLING:
        assert found.keys() == {"spills"}, "if it no longer spills, take it out of SPILLING"
        pytest.xfail(found["spills"])
    assert not found


@pytest.mark.parametrize("format", ["", "e4m3"])
def test_a_trace_costs_no_spill_and_is_absent_when_off(format, tmp_path):
    variant = Variant("bf16", 128, 128, format)
    plain = tiling.forward_tiling(variant, False)
    traced = Forward(variant, replace(plain, traced=True))
    sass = disassemble(traced, tmp_path)
    assert "SR_CLOCKLO" in sass
    assert not faults(traced, sass)
    assert "SR_CLOCK" not in disassemble(Forward(variant, plain), tmp_path)


def test_a_tiling_short_of_registers_is_caught(tmp_path):
    kernel = Forward(Variant("bf16", 128, 128), Tiling(3, 160, 0))
    assert faults(kernel, disassemble(kernel, tmp_path)).keys() == {"spills", "serialised"}


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86 objdump")
def test_the_launcher_runs_on_any_x86_cpu(tmp_path):
    path = tmp_path / "kernel.o"
    path.write_bytes(compiler.build(Bookend(Variant("bf16", 64, 64), closes=True)))
    assembly = subprocess.check_output(["objdump", "-d", path], text=True)
    assert "%xmm" in assembly
    assert not re.search(r"\tv[a-z]+ |%[yz]mm", assembly)
