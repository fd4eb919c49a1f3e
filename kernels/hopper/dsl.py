"""Small additions to the DSL that all device code uses."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import cutlass
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import llvm

F = TypeVar("F", bound=Callable[..., Any])
ELECT = ".reg .pred one; elect.sync _|one, -1; @one"  # one lane runs the instruction that follows


def jit(function: F) -> F:
    """`cute.jit`, keeping the signature for type checkers."""
    return cast(F, cute.jit(function))


def ptx(
    code: str, *inputs: Any, returns: Sequence[Any] = (), updates: Sequence[Any] = (), pure: bool = False
) -> list[Any]:
    """Inline PTX. Operands $0, $1, ... are the results, then the `updates`, then the inputs.

    Returns the results and the new values of the `updates`, which `cute.arch.inline_ptx` cannot do
    and an accumulator needs.
    """
    letter = {Int32: "r", Uint32: "r", Int64: "l", Float32: "f", Boolean: "b"}
    operands = [cutlass.as_numeric(value) for value in inputs]
    types = [*returns, *map(type, updates)]
    constraints = [
        *("=" + letter[kind] for kind in types),
        *(letter[type(value)] for value in operands),
        *map(str, range(len(returns), len(types))),
        *([] if pure else ["~{memory}"]),
    ]
    fields = [kind.mlir_type for kind in types]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(fields) if len(fields) > 1 else fields[0] if fields else None,
        [value.ir_value() for value in (*operands, *updates)],
        code,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [types[0](result)]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(types)]


def vector(first: int, count: int) -> str:
    """A PTX vector of consecutive operands."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def registers(count: int, dtype: type, value: float | None = None) -> cute.Tensor:
    """Mutable per-thread state. The DSL carries a register tensor through loops and branches; it would
    silently drop an assignment to an attribute."""
    tensor = cute.make_rmem_tensor(count, dtype)
    if value is not None:
        tensor.fill(value)
    return tensor


def select(condition: Boolean, yes: Any, no: Any) -> Any:
    yes, no = cutlass.as_numeric(yes), cutlass.as_numeric(no)
    return type(yes)(cutlass.select_(condition, yes, no))


def clamp(value: Int32, low: Int32 | int, high: Int32 | int) -> Int32:
    return cutlass.min(cutlass.max(value, low), high)


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """divmod of a value that is not negative, without the fix-ups of signed division."""
    quotient = Int32(Uint32(value) // Uint32(divisor))
    return quotient, value - quotient * divisor


def ceil_div(value: Int32, divisor: Int32 | int) -> Int32:
    return divide(value + (divisor - 1), divisor)[0]


def global_array(address: Int64, dtype: Any) -> cute.Tensor:
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=dtype.width // 8)
    return cute.make_tensor(pointer, cute.make_layout(1 << 30))


def load_global(address: Int64, words: int, wanted: Boolean | bool = True) -> list[Int32]:
    """One aligned load of 1, 2 or 4 words, or zeros if it is not wanted."""
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(words))
    code = f"@${words + 1} ld.global{f'.v{words}' * (words > 1)}.b32 {vector(0, words)}, [${words}];"
    return ptx(zeros + code, address, wanted, returns=[Int32] * words)


def load_or(address: Int64, default: Any, wanted: Boolean, fresh: bool = False) -> Any:
    """An Int32 or a Float32, or the default if it is not wanted. A `fresh` load passes L1 by."""
    return ptx(f"@$2 ld{'.relaxed.gpu' * fresh}.global.b32 $0, [$1];", address, wanted, updates=[default])[0]


def store_global(address: Int64, words: Sequence[Int32], wanted: Boolean) -> None:
    ptx(f"@$1 st.global.v{len(words)}.b32 [$0], {vector(2, len(words))};", address, wanted, *words)


def load_shared(address: Int32, kinds: Sequence[type]) -> list[Any]:
    """Adjacent words of these types: 1, 2 or 4 at a time, and aligned to as many."""
    count = min(len(kinds), 4)
    code = f"ld.shared{f'.v{count}' * (count > 1)}.b32 {vector(0, count)}, [${count}];"
    loads = (ptx(code, address + 4 * i, returns=kinds[i : i + 4]) for i in range(0, len(kinds), 4))
    return [word for words in loads for word in words]


def store_shared(address: Int32, words: Sequence[Any], wanted: Boolean | bool = True) -> None:
    count = min(len(words), 4)
    code = f"@$1 st.shared{f'.v{count}' * (count > 1)}.b32 [$0], {vector(2, count)};"
    for i in range(0, len(words), 4):
        ptx(code, address + 4 * i, wanted, *words[i : i + 4])


def thread() -> Int32:
    """This thread's index in its warpgroup."""
    return cute.arch.thread_idx()[0] & 127


def warp() -> Int32:
    """This warp's index in the CTA, known to the compiler as uniform."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


def launch_persistent(kernel: Any, ctas: Int32, consumers: int, shared_bytes: int, stream: Any) -> None:
    """A producer warpgroup and some consumers. ptxas drops setmaxnreg unless told of one CTA to an SM."""
    threads = 128 * (1 + consumers)
    kernel.launch(
        grid=[ctas], block=[threads], smem=shared_bytes, stream=stream, min_blocks_per_mp=1, use_pdl=True
    )


def end_set_up() -> None:
    """A CTA's set-up overlaps the stream's previous kernel, so it can rely on nothing in global memory."""
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.griddepcontrol_launch_dependents()


def start_after_previous_kernel() -> None:
    end_set_up()
    cute.arch.griddepcontrol_wait()
