"""flash3's entry in the registry of flash implementations that `torch.nn.attention` keeps."""

from contextlib import ExitStack
from typing import Self

import torch
from torch.nn import attention

from flash3.dispatch import is_hopper
from flash3.integrations.pytorch_ops import overridden
from flash3.integrations.pytorch_selection import flash_first
from flash3.integrations.pytorch_varlen import short_cut

NAME = "flash3"


class Activation:
    """Undoes one call of `flash3.activate`."""

    def __init__(self, previous: str | None) -> None:
        self._previous = previous

    def deactivate(self) -> None:
        """Brings back the implementation that was active before, unless another has taken over since."""
        previous, self._previous = self._previous, NAME
        if previous == NAME or attention.current_flash_attention_impl() != NAME:
            return
        if previous is None:
            attention.restore_flash_attention_impl()
        else:
            attention.activate_flash_attention_impl(previous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.deactivate()


def activate_in_pytorch() -> Activation:
    previous = attention.current_flash_attention_impl()
    if previous != NAME:
        attention.register_flash_attention_impl(NAME, register_fn=_Installed)
        attention.activate_flash_attention_impl(NAME)
    return Activation(previous)


def has_hopper() -> bool:
    return any(is_hopper(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))


class _Installed:
    """The handle that the registry holds while flash3 is active."""

    def __init__(self) -> None:
        with ExitStack() as changes:
            if has_hopper():
                changes.enter_context(overridden())
                changes.enter_context(flash_first())
                changes.enter_context(short_cut())
            self._changes = changes.pop_all()

    def remove(self) -> None:
        self._changes.close()
