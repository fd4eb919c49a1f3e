"""The group `transformers`: a whole model on flash3, beside the same weights on `sdpa`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from flash3.integrations.transformers import NAME, register
from flash3.profiling.comparison import attempt, judged
from flash3.profiling.results import TRANSFORMERS, Comparison
from flash3.profiling.timing import wall_interleaved
from flash3.profiling.workloads import Case, chat_lengths

BASELINE = "sdpa"
TOLERANCE = 0.15  # two right answers drift apart, as every layer rounds to BF16
LLAMA = {
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 32000,
}
TOKENS = 8192
PROMPTS = (4, 512)
NEW_TOKENS = 16

Step = Callable[[], list[Tensor]]  # returns what the two implementations must agree on


def build_model(device: str) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    register()
    config = LlamaConfig(
        **LLAMA, max_position_embeddings=TOKENS, tie_word_embeddings=True, pad_token_id=0, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=BASELINE)


def attention_cases() -> list[Case]:
    """One layer's attention in the steps other than generation."""
    heads, heads_kv = LLAMA["num_attention_heads"], LLAMA["num_key_value_heads"]
    dim = LLAMA["hidden_size"] // heads
    dense = Case("layer", TRANSFORMERS, (TOKENS,), heads, heads_kv, dim, dim, causal=True)
    return [dense, replace(dense, lengths=chat_lengths(TOKENS), ragged=True)]


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(1, model.config.vocab_size, shape, device=model.device)


def _training(model: Any, packed: bool) -> Step:
    """With random weights the loss hardly depends on attention, so logits and a gradient are compared."""
    tokens = _tokens(model.train(), 1, TOKENS)
    lengths = chat_lengths(TOKENS) if packed else (TOKENS,)
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(model.device)
    labels = tokens.masked_fill(positions == 0, -100)  # no sequence predicts the next one's start

    def step() -> list[Tensor]:
        model.zero_grad()
        output = model(tokens, position_ids=positions, labels=labels, use_cache=False)
        output.loss.backward()
        return [output.logits.detach()[:, ::16].clone(), model.model.layers[0].input_layernorm.weight.grad]

    return step


def _prefill(model: Any) -> Step:
    tokens = _tokens(model.eval(), 1, TOKENS)

    def step() -> list[Tensor]:
        with torch.no_grad():
            return [model(tokens, use_cache=True, logits_to_keep=1).logits]

    return step


def _generation(model: Any) -> Step:
    """A bias fixes the chosen token: after a near tie, the two would go on from different texts."""
    prompts = _tokens(model.eval(), *PROMPTS)
    generate = partial(
        model.generate,
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        sequence_bias=[[[1], 1e4]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return lambda: list(generate().logits)


STEPS: dict[str, Callable[[Any], Step]] = {
    "train-packed": partial(_training, packed=True),
    "train-8k": partial(_training, packed=False),
    "prefill-8k": _prefill,
    "generate": _generation,
}


def compare_models(device: str = "cuda") -> Iterator[Comparison]:
    model = cache(partial(build_model, device))  # built within a case, which reports a failure
    for name in STEPS:
        yield attempt(TRANSFORMERS, name, partial(_compare, name, model))


def _compare(name: str, shared_model: Callable[[], Any]) -> Comparison:
    model = shared_model()
    step = STEPS[name](model)

    def switch(implementation: str) -> None:
        model.set_attn_implementation(implementation)
        if model.config._attn_implementation != implementation:  # transformers only warns
            raise RuntimeError(f"the model did not switch to {implementation}")

    results, us = wall_interleaved(step, [NAME, BASELINE], switch)
    run = judged(us[NAME], results[NAME], results[BASELINE], TOLERANCE)
    return Comparison(TRANSFORMERS, name, run, us[BASELINE])
