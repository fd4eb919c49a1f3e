"""Collects the logs that kernels with `Tiling(traced=True)` write."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from flash3.kernels.trace_format import LOG_START, LOG_WORDS

MAX_LOG_BYTES = 8 * 2**30

_logs: ContextVar[list[Tensor] | None] = ContextVar("logs", default=None)


@contextmanager
def recording() -> Iterator[list[Tensor]]:
    """Yields a list, to which each traced launch adds its log: int32 words, by CTA, warp and mark."""
    token = _logs.set(logs := [])  # type: ignore[var-annotated]
    try:
        yield logs
    finally:
        _logs.reset(token)


def logging(
    launch: Callable[..., None], device: torch.device, ctas: int, consumers: int
) -> Callable[..., None]:
    """The same launch, with a new log in place of the stream's counters."""
    shape = torch.Size((ctas, 4 * (1 + consumers), LOG_WORDS))
    if 4 * shape.numel() > MAX_LOG_BYTES:
        raise ValueError(
            f"the log of {ctas} CTAs would take over {MAX_LOG_BYTES >> 30} GiB; trace a smaller shape"
        )

    def launch_with_log(*arguments: object) -> None:
        if (logs := _logs.get()) is None:
            raise ValueError("a tiling with traced=True runs only inside flash3.hopper.trace.recording()")
        words = torch.zeros(LOG_START + shape.numel(), dtype=torch.int32, device=device)
        launch(*arguments[:-2], words.data_ptr(), arguments[-1])
        logs.append(words[LOG_START:].view(shape))

    return launch_with_log
