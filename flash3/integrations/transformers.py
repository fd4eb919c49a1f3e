"""Makes `attn_implementation="cute_fa3"` available in Hugging Face transformers. See docs/transformers.md."""

from functools import cache, wraps
from typing import Any

NAME = "cute_fa3"  # transformers hands any name that contains "flash" to its own loader
OLDEST = (5, 17)


@cache
def register() -> None:
    """Adds NAME to transformers' attention implementations. Models that use another are not affected.

    Raises:
        ImportError: transformers is missing, or older than OLDEST.
    """
    import transformers

    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
        raise ImportError(
            f"flash3 needs transformers {OLDEST[0]}.{OLDEST[1]} or later, found {transformers.__version__}"
        )
    from flash3.integrations import transformers_attention, transformers_masks

    transformers.AttentionInterface.register(NAME, transformers_attention.attend)
    transformers.AttentionMaskInterface.register(NAME, transformers_masks.make_mask)
    _keep_in_continuous_batching()


def _keep_in_continuous_batching() -> None:
    """The manager has no registry: it replaces or refuses every implementation that it does not ship."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        return

    @wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others
