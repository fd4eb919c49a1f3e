"""flash3 behind other libraries' interfaces. Nothing here takes effect before `activate`."""

from flash3.integrations.pytorch import Activation, activate_in_pytorch


def activate() -> Activation:
    """Makes PyTorch's flash attention run on flash3, on Hopper GPUs, for the whole process.

    To undo it, call the result's `deactivate`, or use the result in a `with` statement.
    """
    # Registrations that need no undoing come first, so that a failure leaves PyTorch as it was.
    return activate_in_pytorch()
