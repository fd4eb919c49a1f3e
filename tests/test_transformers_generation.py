"""Generation on flash3. Eager attention scores the tokens that flash3 chose, so near-ties do no harm."""

from functools import wraps

import pytest
import torch

from tests import hf
from tests.cases import HOPPER
from tests.hf import transformers

STEPS = 6


def check_generation(name, lengths, passes=("forward", "attend"), prepare=lambda model: None, **options):
    model, *references = hf.with_references(name)
    prepare(model)
    mask = hf.padding_mask(lengths, "left")
    ids = hf.tokens(*mask.shape) * mask
    with hf.running(*passes) as seen:
        done = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=STEPS,
            output_logits=True,
            return_dict_in_generate=True,
            disable_compile=True,
            **options,
        )
    for row, logits, length in zip(
        done.sequences.tolist(), torch.stack(done.logits, 1), lengths, strict=True
    ):
        prompt, generated = row[-STEPS - length : -STEPS], row[-STEPS:]
        exact, plain = (hf.next_logits(each, prompt, generated) for each in references)
        hf.assert_close("logits", logits, exact, plain)
        hf.assert_greedy(generated, exact, plain)
    return seen


@pytest.mark.parametrize("lengths", [[5], [13, 3, 9]], ids=["growing past the window", "padded"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", hf.DECODERS)
def test_generate(name, cache, lengths):
    seen = check_generation(name, lengths, cache_implementation=cache)
    assert len(seen["attend"]) == 2 * (STEPS - 1)
    assert all(problem.mask_dtype in (None, torch.bool) for problem in seen["forward"])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_chunked_prefill(name, cache):
    check_generation(name, [15, 4], cache_implementation=cache, prefill_chunk_size=5)


@pytest.mark.skipif(HOPPER, reason="covers host code, and tracing is slow")
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_compiled_step_on_a_static_cache_has_one_graph(name):
    def compile_steps(model):
        prefill, step = model.forward, torch.compile(model.forward, backend="eager", fullgraph=True)

        @wraps(prefill)
        def forward(**inputs):
            return (step if inputs["input_ids"].shape[1] == 1 else prefill)(**inputs)

        model.forward = forward

    torch.compiler.reset()
    seen = check_generation(name, [13, 3], prepare=compile_steps, cache_implementation="static")
    assert all(problem.attention.mask_dtype == torch.bool for problem in seen["attend"])


@pytest.mark.parametrize("name", hf.DECODERS)
def test_continuous_batching(name):
    model, *references = hf.with_references(name)
    prompts = [each.tolist() for each in hf.tokens(44).split([21, 3, 7, 13])]
    generation = transformers.GenerationConfig(max_new_tokens=STEPS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=32, max_batch_tokens=16, use_cuda_graph=False, max_memory_percent=0.05
    )
    with hf.running("forward") as seen:
        done = model.generate_batch(prompts, generation, batching, progress_bar=False)
    assert any(problem.packed_k for problem in seen["forward"])
    assert sorted(request.prompt_ids for request in done.values()) == sorted(prompts)
    for request in done.values():
        generated = request.generated_tokens
        assert len(generated) == STEPS
        hf.assert_greedy(generated, *(hf.next_logits(x, request.prompt_ids, generated) for x in references))
