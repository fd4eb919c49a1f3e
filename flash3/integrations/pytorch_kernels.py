"""Puts a Python function in front of the kernel that one of PyTorch's operators has."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import DispatchKeySet


@contextmanager
def in_front(
    operator: str,
    key: str,
    kernel: Callable[..., Any],
    only_with: tuple[DispatchKeySet, ...] = (),
    on_declined: Callable[[Any], None] | None = None,
) -> Iterator[None]:
    """`kernel` declines a call by returning None. The original then runs, and `on_declined` sees its results.

    With `only_with`, it is offered only the calls whose dispatch keys are one of those sets.
    """
    original: Any = torch.library.get_kernel(operator, key)
    offered = {keys.raw_repr() for keys in only_with}

    def run(keys: DispatchKeySet, *arguments: Any, **keywords: Any) -> Any:
        results = kernel(*arguments, **keywords) if not offered or keys.raw_repr() in offered else None
        if results is None:
            results = original.call_boxed(keys, *arguments, **keywords)
            if on_declined:
                on_declined(results)
        return results

    untraced = torch.compiler.disable(run)  # or Dynamo would trace it, when called from a frame that it skips
    library = torch.library.Library(operator.partition("::")[0], "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(operator, untraced, key, with_keyset=True)
        yield
    finally:
        library._destroy()
