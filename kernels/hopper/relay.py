"""Words from each thread of one warpgroup to the same thread of another."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32

from flash3.kernels.config import RELAY_WORD_BYTES
from flash3.kernels.hopper.arena import Arena
from flash3.kernels.hopper.dsl import load_shared, store_shared, thread
from flash3.kernels.hopper.ring import Ring


@dataclass(frozen=True)
class Relay:
    ring: Ring
    address: Int32

    @staticmethod
    def create(arena: Arena, words: int) -> "Relay":
        return Relay(Ring.create(arena, 1, readers=4, writers=4), arena.take(words * RELAY_WORD_BYTES))

    def send(self, words: Sequence[Int32]) -> None:
        self.ring.acquire()
        for i in range(0, len(words), 4):
            store_shared(self._place(i), words[i : i + 4])
        self.ring.publish()

    def receive(self, count: int) -> list[Int32]:
        self.ring.wait()
        return [word for i in range(0, count, 4) for word in load_shared(self._place(i), [Int32] * 4)]

    def release(self) -> None:
        """Only once the words have been used, as an arrival can overtake a load."""
        self.ring.release()

    def _place(self, word: int) -> Int32:
        return self.address + 16 * thread() + RELAY_WORD_BYTES * word
