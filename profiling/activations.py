"""The q, k and v that accuracy is measured on: the paper's outlier data, a saved file, or a model's own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flash3

OUTLIER_RATE = 0.001
OUTLIER_STD = 10


class Layer(NamedTuple):
    """One attention call, on (B, S, H, D) tensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    softmax_scale: float | None = None
    window_size: tuple[int, int] = (-1, -1)

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "softmax_scale": self.softmax_scale, "window_size": self.window_size}

    def to(self, device: str, dtype: torch.dtype) -> "Layer":
        return self._replace(
            q=self.q.to(device, dtype), k=self.k.to(device, dtype), v=self.v.to(device, dtype)
        )


def outliers(seed: int, seqlen: int, heads: int, dim: int) -> Layer:
    """Standard normal entries, of which one in a thousand has a second normal of deviation 10 added."""
    generator, shape = torch.Generator().manual_seed(seed), (3, 1, seqlen, heads, dim)
    usual, large = torch.randn((2, *shape), generator=generator)
    q, k, v = usual + OUTLIER_STD * large * (torch.rand(shape, generator=generator) < OUTLIER_RATE)
    return Layer(q, k, v)


def save(layers: Sequence[Layer], path: Path) -> None:
    torch.save([layer._asdict() for layer in layers], path)


def load(path: Path) -> list[Layer]:
    """Reads one layer or a list of them. A layer is (q, k, v), or a dict with Layer's field names."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling fails in many ways
        raise ValueError(f"{path} is not a file of tensors written by torch.save") from error
    try:
        entries = [saved] if isinstance(saved, Mapping) or isinstance(saved[0], Tensor) else saved
        layers = [Layer(**entry) if isinstance(entry, Mapping) else Layer(*entry) for entry in entries]
        for layer in layers:
            flash3.explain(layer.q, layer.k, layer.v, **layer.options)
    except (IndexError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} must hold (q, k, v), a dict with those keys, or a list of either: {error}"
        ) from error
    return layers


def record(name: str, text: str | None, tokens: int, heads: int | None) -> list[Layer]:
    """Runs a Hugging Face model on the CPU, and keeps what its attention layers were given, in float16.

    The default text is Python's documentation. `heads` keeps only that many, evenly spaced.
    """
    try:
        import transformers
    except ImportError as error:
        raise ValueError("--model needs transformers, which the extra flash3[models] installs") from error
    layers: list[Layer] = []

    def attention(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **given: Any
    ) -> tuple[Tensor, None]:
        causal = given["is_causal"] if given.get("is_causal") is not None else module.is_causal
        reach = (given.get("sliding_window") or 0) - 1
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        layer = Layer(q, k, v, bool(causal), given.get("scaling"), (reach, reach))
        layers.append(_some_heads(layer, heads).to("cpu", torch.float16))
        return flash3.flash_attn_func(q, k, v, **layer.options), None

    transformers.AttentionInterface.register("recorded", attention)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModel.from_pretrained(
            name, attn_implementation="recorded", dtype=torch.float32
        )
    except OSError as error:
        raise ValueError(f"cannot load the model {name}: {error}") from error
    text = " ".join(topics["execmodel"].split() + topics["objects"].split()) if text is None else text
    limit = min(tokens, tokenizer.model_max_length)
    inputs = tokenizer(text, return_tensors="pt", truncation=True, max_length=limit)["input_ids"]
    if not inputs.numel():
        raise ValueError("the text has no tokens")
    with torch.no_grad():
        model(inputs)
    if not layers:
        raise ValueError(f"{name} does not use the attention interface of transformers")
    return layers


def _some_heads(layer: Layer, count: int | None) -> Layer:
    heads, heads_kv = layer.q.shape[2], layer.k.shape[2]
    if count is None or count >= heads:
        return layer
    kept = torch.arange(count) * heads // count
    kept_kv = kept // (heads // heads_kv)
    return layer._replace(q=layer.q[:, :, kept], k=layer.k[:, :, kept_kv], v=layer.v[:, :, kept_kv])
