"""DeepSeek's absorbed MLA: S = Q K^T + QV V^T, with a V too wide for one warpgroup's O.

Each consumer holds half of O's columns. The first also finds the weights, and relays them to the second.
Shared memory holds only two blocks, so a step gives up its own before the next step begins.
"""

from dataclasses import dataclass, replace

import cutlass
from cutlass import Constexpr, Float32, Int32

from flash3.kernels.config import PANEL
from flash3.kernels.forward.consumer import Visit
from flash3.kernels.hopper.dsl import jit
from flash3.kernels.hopper.relay import Relay
from flash3.kernels.hopper.tile import Tile
from flash3.kernels.serving.consumer import Cached


@dataclass(frozen=True)
class Latent(Cached):
    relay: Relay

    @jit
    def step(self, visit: Visit, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        self.buffers.k.wait()
        v = self.buffers.v.wait()
        if self.index == 0:
            self._find_weights(visit, block, v, width, opens)
        else:
            self._take_weights(block, width, opens)
        pv = replace(self.pv, depth=width)
        pv.issue(self.p, v.panel(self.index * (pv.result.columns // PANEL)))
        pv.wait()
        self.buffers.v.release()
        if self.index != 0:
            self.relay.release()

    @jit
    def _find_weights(
        self, visit: Visit, block: Int32, v: Tile, width: Constexpr[int], opens: Constexpr[bool]
    ) -> None:
        qv = replace(self.issue_qk(width), depth=v.columns, accumulate=True)
        qv.issue(self.q.current.panel(1), v.T)
        qv.wait()
        s = qv.result
        self.release_qk(block, opens)
        self.score(s, visit, self.stop(visit, block))
        if cutlass.const_expr(opens):
            self.softmax.begin(s)
        elif self.softmax.update(s):
            self.pv.result.scale_rows(self.softmax.rescale)
        self.p.assign(s.rounded(self.pv.dtype))
        self.relay.send([*(x.bitcast(Int32) for x in self.softmax.state()), *self.p.words(width)])

    @jit
    def _take_weights(self, block: Int32, width: Constexpr[int], opens: Constexpr[bool]) -> None:
        self.release_qk(block, opens)
        words = self.relay.receive(4 + width // 4)
        self.p.assign(words[4:])
        if self.softmax.adopt([word.bitcast(Float32) for word in words[:4]]) & (not opens):
            self.pv.result.scale_rows(self.softmax.rescale)
