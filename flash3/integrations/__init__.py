"""flash3 behind other libraries' interfaces. Nothing here takes effect before `activate`."""

from contextlib import suppress

from flash3.integrations import transformers
from flash3.integrations.pytorch import Activation, activate_in_pytorch


def activate() -> Activation:
    """Makes PyTorch's flash attention run on flash3, on Hopper GPUs, for the whole process, and
    adds "cute_fa3" to transformers' attention implementations.

    To undo the first, call the result's `deactivate`, or use the result in a `with` statement.
    """
    with suppress(ImportError):  # transformers is missing or too old, and will not know the name
        transformers.register()
    return activate_in_pytorch()
