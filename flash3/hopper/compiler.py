"""Compiles a kernel to an object file, which needs no GPU, and loads one."""

import ctypes
import inspect
import os
import platform
import re
import tempfile
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import cutlass
import tvm_ffi
from cuda.bindings.driver import CUstream
from cutlass import cute

from flash3.kernels.terms import Terms

Launcher = Callable[..., None]

LINE_INFO = os.environ.get("FLASH3_LINE_INFO") == "1"  # for profilers
OPTIONS = "--enable-tvm-ffi --gpu-arch sm_90a --divmod-semantics=python" + " --generate-line-info" * LINE_INFO
# The launcher is host code. By default it uses all that this CPU has, such as AVX-512, and crashes on others.
HOST_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"
TOOLCHAIN = (
    f"DSL {cutlass.__version__}, {cutlass.CUDA_VERSION}, TVM-FFI {tvm_ffi.__version__}, {OPTIONS}, {HOST_CPU}"
)
if LINE_INFO:  # line tables hold the sources' paths
    TOOLCHAIN += f", {inspect.getfile(Terms)}"
OLDEST_PTXAS = (13, 3)  # older ones can miscompile a pipelined WGMMA that reads registers, as P V does
ENTRY = "launch"


class Kernel(Hashable, Protocol):
    """A frozen dataclass, whose repr says all that the machine code depends on."""

    @property
    def launch(self) -> Callable[..., None]: ...


def build(kernel: Kernel) -> bytes:
    _name(kernel)
    parameters = inspect.signature(kernel.launch).parameters.values()
    compiled = cute.compile(
        kernel.launch, *(_argument(kernel, p.annotation) for p in parameters), options=OPTIONS
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.o")
        compiled.export_to_c(str(path), ENTRY, host_cpu=HOST_CPU)
        code = path.read_bytes()
    check_ptxas(code)
    return code


def check_ptxas(code: bytes) -> None:
    """The DSL embeds two assemblers and picks one by the driver's version. The cubin says which."""
    found = re.search(rb"Cuda compilation tools, release (\d+)\.(\d+)", code)
    if found is None or (int(found[1]), int(found[2])) < OLDEST_PTXAS:
        used = f"ptxas {found[1].decode()}.{found[2].decode()}" if found else "an unknown ptxas"
        raise RuntimeError(
            f"The CuTe DSL compiled with {used}, and versions below 13.3 can miscompile WGMMA. "
            "flash3 needs NVIDIA driver 580 or later, and nvidia-cutlass-dsl[cu13]."
        )


def load(code: bytes) -> Launcher:
    _open_runtime()
    with tempfile.NamedTemporaryFile(suffix=".o") as file:
        file.write(code)
        file.flush()
        launcher: Launcher = getattr(cute.runtime.load_module(file.name, enable_tvm_ffi=True), ENTRY)
    return launcher


def constant(values: tuple[Any, ...]) -> Any:
    """Converts a nested tuple once, so that each launch passes only a handle."""
    return tvm_ffi.convert(values)


@cache
def _open_runtime() -> None:
    for library in cute.runtime.find_runtime_libraries(enable_tvm_ffi=True):
        ctypes.CDLL(library, mode=ctypes.RTLD_GLOBAL)


def _name(kernel: Any) -> None:
    """Names the device function, as in flash3_backward_kv_bf16_d128. The DSL would spell out the repr."""
    details = [kernel.sweep.gradients] if hasattr(kernel, "sweep") else []
    if variant := getattr(kernel, "variant", None):
        dims = f"d{variant.dim}" + f"_{variant.dim_v}" * (variant.dim_v != variant.dim)
        details += [variant.cache, variant.format or variant.dtype, dims]
    for role, function in vars(type(kernel)).items():
        if role.startswith("flash3_"):
            name = "_".join(filter(None, (role, *details)))
            function.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)


def _argument(kernel: Any, kind: Any) -> Any:
    """A kernel with no features takes None for its Terms, which costs the host nothing."""
    if kind == Terms | None:
        return _example(Terms) if kernel.variant.features else None
    return _example(kind)


def _example(kind: Any) -> Any:
    """A stand-in for an argument, which is a number, a NamedTuple of arguments or a stream."""
    if kind is CUstream:
        return cute.runtime.make_fake_stream()
    if issubclass(kind, tuple):
        return kind(*map(_example, kind.__annotations__.values()))
    return kind(0)
