"""The log that a traced kernel writes, and the host reads.

Each warp of each CTA has LOG_WORDS words of its own, which start as zeros. A word is a mark: the low bits of
the SM's clock, above the Phase that the warp then enters. A warp whose words are used up stops marking.
"""

from enum import IntEnum, auto

PHASE_BITS = 5
LOG_WORDS = 2**14
LOG_START = 64  # words before the first warp's, which hold the launch's ticket counter


class Phase(IntEnum):
    """A phase lasts until the warp's next mark."""

    WAIT_WORK = auto()
    WAIT_Q = auto()
    WAIT_K = auto()
    WAIT_V = auto()
    WAIT_TURN = auto()
    QK = auto()  # issuing the product, or waiting for it
    PV = auto()  # the same
    SOFTMAX = auto()
    OUTPUT = auto()
    SKIP = auto()  # blocks that only other warpgroups' rows see
    LOAD = auto()  # of a consumer that loads K and V itself
    DONE = auto()
    # These mark moments. A block's load lasts from its issue until it has landed.
    K_ISSUED = auto()
    V_ISSUED = auto()
    K_LANDED = auto()
    V_LANDED = auto()
