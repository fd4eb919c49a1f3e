"""The attention layers of well-known models, for the benchmark to draw shapes from."""

from typing import NamedTuple

Span = tuple[int, int]  # the least and the most


class Layer(NamedTuple):
    model: str
    heads: int
    heads_kv: int
    dim: int
    lengths: Span
    gpus: int = 1  # the most that tensor parallelism spreads it over
    cross_keys: Span | None = None


LANGUAGE = (
    Layer("Llama 3.2 1B", 32, 8, 64, (128, 32768)),
    Layer("Llama 3.2 3B", 24, 8, 128, (128, 32768)),
    Layer("Llama 3.1 8B", 32, 8, 128, (128, 131072), gpus=4),
    Layer("Llama 3.1 70B", 64, 8, 128, (128, 131072), gpus=8),
    Layer("Llama 2 13B", 40, 40, 128, (128, 4096), gpus=4),
    Layer("Qwen2.5 0.5B", 14, 2, 64, (128, 32768)),
    Layer("Qwen2.5 1.5B", 12, 2, 128, (128, 32768)),
    Layer("Qwen2.5 7B", 28, 4, 128, (128, 131072), gpus=4),
    Layer("Qwen2.5 32B", 40, 8, 128, (128, 131072), gpus=8),
    Layer("Qwen3 14B", 40, 8, 128, (128, 32768), gpus=4),
    Layer("Qwen3 235B", 64, 4, 128, (128, 131072), gpus=8),
    Layer("Yi 34B", 56, 8, 128, (128, 32768), gpus=8),
    Layer("Phi-2", 32, 32, 80, (128, 2048)),
    Layer("Danube2 1.8B", 32, 8, 80, (128, 8192)),
    Layer("Phi-3 mini", 32, 32, 96, (128, 131072), gpus=2),
    Layer("GPT-NeoX 20B", 64, 64, 96, (128, 2048), gpus=8),
    Layer("Gemma 2B", 8, 1, 256, (128, 8192)),
    Layer("Gemma 7B", 16, 16, 256, (128, 8192), gpus=2),
)

BIDIRECTIONAL = (
    Layer("BERT large", 16, 16, 64, (64, 512)),
    Layer("ViT-H/14", 16, 16, 80, (257, 257)),
    Layer("DINOv2 large", 16, 16, 64, (1370, 1370)),
    Layer("SigLIP so400m", 16, 16, 72, (729, 729)),
    Layer("Qwen2-VL's vision tower", 16, 16, 80, (256, 16384)),
    Layer("Whisper large's encoder", 20, 20, 64, (1500, 1500)),
    Layer("SDXL", 10, 10, 64, (2304, 4096)),
    Layer("FLUX.1", 24, 24, 128, (1536, 8704), gpus=4),
    Layer("Wan 2.1 1.3B", 12, 12, 128, (7800, 32760), gpus=4),
)

CROSS = (
    Layer("Stable Diffusion 1.5, first level", 8, 8, 40, (4096, 9216), cross_keys=(77, 77)),
    Layer("Stable Diffusion 1.5, second level", 8, 8, 80, (1024, 2304), cross_keys=(77, 77)),
    Layer("SDXL", 10, 10, 64, (2304, 4096), cross_keys=(77, 77)),
    Layer("PixArt", 16, 16, 72, (1024, 4096), cross_keys=(120, 300)),
    Layer("Wan 2.1 14B", 40, 40, 128, (7800, 75600), gpus=8, cross_keys=(512, 512)),
    Layer("Whisper large's decoder", 20, 20, 64, (32, 448), cross_keys=(1500, 1500)),
    Layer("Llama 3.2 11B Vision", 32, 8, 128, (64, 4096), gpus=4, cross_keys=(6404, 6404)),
)
