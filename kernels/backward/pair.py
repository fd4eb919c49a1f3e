"""Two warpgroups that share 64 keys, where dK and dV are too wide for the registers of one.

The first multiplies out S and sums dV. It relays P to the second, which multiplies out dP and sums dK. So no
product is taken twice, and the relay keeps the two out of step.
"""

from dataclasses import dataclass

from cutlass import Float32, Int32

from flash3.kernels.backward.consumer import Consumer, Step
from flash3.kernels.backward.statistics import DELTA
from flash3.kernels.hopper.fragment import Packed
from flash3.kernels.softmax import score_gradient


@dataclass(frozen=True)
class ValuePartner(Consumer):
    def _step(self, step: Step, width: int) -> None:
        dtype, site, column = self.variant.dtype, self._site(step), step.column
        score, value = self._wait_for_block(step)
        s, into_p = self._issue_s(step, site, column, score, width)
        s.wait()
        self._leave_owned(step.last)

        capped = into_p()
        slopes = s.result.copy()  # P times the derivative of the score, which is all that dS needs of S
        self.scoring.chain(slopes, site, column, capped)
        self.relay.send([x.bitcast(Int32) for x in slopes.values()])
        self.scoring.drop(site, column, s.result)
        self.d_value.add(Packed.of(s.result, dtype), value, dtype).wait()
        self.walked.ring.release()


@dataclass(frozen=True)
class KeyPartner(Consumer):
    def _step(self, step: Step, width: int) -> None:
        dtype, site, column = self.variant.dtype, self._site(step), step.column
        score, value = self._wait_for_block(step)
        dp = self._issue_dp(step, value, width)
        deltas = self._statistic(DELTA, step, width)
        dp.wait()
        self._leave_owned(step.last)

        self.scoring.drop(site, column, dp.result)
        slopes = [word.bitcast(Float32) for word in self.relay.receive(width // 2)]
        score_gradient(dp.result, slopes, deltas(), self.scoring.keep_scale)
        dk = self.d_score.add(Packed.of(dp.result, dtype), score, dtype)
        self.relay.release()
        dk.wait()
        self.walked.ring.release()
