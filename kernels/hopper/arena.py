"""Shared memory, handed out at compile time."""

from cutlass import Int8, Int32, cute

from flash3.kernels.hopper.dsl import ptx

BASE = 1024  # a CTA's own shared memory starts after the kilobyte that CUDA reserves


class Arena:
    """Addresses are plain constants, so descriptors and barriers take no registers. The DSL's allocator
    derives each one from a base that it holds in a register, which the larger tilings then spill."""

    def __init__(self, size: int) -> None:
        self.top, self.limit = BASE, BASE + size
        base = Int32(cute.arch.get_dyn_smem(Int8, alignment=1024).toint())
        ptx("@$0 trap;", base != BASE)

    def take(self, size: int, alignment: int = 16) -> Int32:
        address = -(-self.top // alignment) * alignment
        self.top = address + size
        assert self.top <= self.limit, "shared_bytes() counts less than the kernel allocates"
        return Int32(address)
