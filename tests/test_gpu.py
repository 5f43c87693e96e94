"""The whole engine on the GPU, through the kernel."""

import jax
import numpy as np
import pytest
import torch

from jaxllm import LLM, SamplingParams
from jaxllm.sleep.device_memory import GpuMemory
from tests.helpers import (
    assert_all_free,
    assert_matches,
    engine_of,
    generate,
    greedy,
    make_reference,
    random_prompts,
    reference_logprobs,
    small_engine,
)

pytestmark = pytest.mark.gpu

REAL_HEADS = {
    "llama": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "mistral": {"num_attention_heads": 8, "head_dim": 64, "sliding_window": 150},
    "qwen3": {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 256},
}
WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "vocab_size": 4096}


@pytest.mark.parametrize("family", REAL_HEADS)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(family, tmp_path):
    make_reference(family, **WIDE, **REAL_HEADS[family]).bfloat16().save_pretrained(tmp_path)
    # Loaded from the file, because casting a model would also round its rope frequencies.
    load = type(make_reference(family)).from_pretrained
    exact, rounded = (
        load(tmp_path, dtype=dtype).cuda() for dtype in (torch.float32, torch.bfloat16)
    )
    prompts = random_prompts(700, 3, 129, 64, vocab_size=4096)
    with small_engine(
        tmp_path, dtype="auto", max_model_len=1024, max_num_batched_tokens=256
    ) as llm:
        assert engine_of(llm).backend.mosaic
        outputs = generate(llm, prompts, greedy(80, logprobs=20, prompt_logprobs=20))
        # One sequence alone has its own matmuls and its own write to the pages.
        alone = random_prompts(100, seed=1, vocab_size=4096)
        outputs += generate(llm, alone, greedy(600, logprobs=20, prompt_logprobs=20))

    errors = {"prefill": [], "decode": [], "decode alone": []}
    for output in outputs:
        sample = output.outputs[0]
        token_ids = output.prompt_token_ids + sample.token_ids
        truth, peer = (reference_logprobs(model, token_ids) for model in (exact, rounded))
        for row, entries in enumerate(output.prompt_logprobs[1:] + sample.logprobs):
            phase = "decode alone" if output is outputs[-1] else "decode"
            phase = "prefill" if row < len(output.prompt_token_ids) else phase
            errors[phase] += [
                (entry.logprob - truth[row, id_], peer[row, id_] - truth[row, id_])
                for id_, entry in entries.items()
            ]
    for phase, pairs in errors.items():
        ours, theirs = np.sqrt(np.square(pairs).mean(axis=0))
        print(f"{family} {phase}: rms error {ours:.4f}, transformers' {theirs:.4f}")
        assert ours <= 1.5 * theirs


def test_float32_runs_the_twin_exactly(tmp_path):
    reference = make_reference("qwen3")
    reference.save_pretrained(tmp_path)
    with small_engine(tmp_path, max_num_seqs=2) as llm:
        assert not engine_of(llm).backend.mosaic
        outputs = generate(llm, random_prompts(70, 5), greedy(prompt_logprobs=2))
    assert_matches(outputs, lambda token_ids: reference_logprobs(reference, token_ids))


def test_sleep_gives_the_memory_to_the_driver_and_wakes_the_same(tmp_path):
    make_reference("llama", **WIDE, **REAL_HEADS["llama"]).bfloat16().save_pretrained(tmp_path)
    gpu, cache_bytes = GpuMemory(jax.devices()[0]), 16 * 2**30
    prompts = random_prompts(200, 30, vocab_size=4096)
    sampled = SamplingParams(seed=1, top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=1)
    params = [greedy(16), sampled]
    with LLM(
        tmp_path,
        skip_tokenizer_init=True,
        enable_sleep_mode=True,
        kv_cache_memory_bytes=cache_bytes,
    ) as llm:
        before = generate(llm, prompts, params)
        for level in (1, 1, 2, 1):
            free_awake, _ = gpu.free_and_total_bytes()
            llm.sleep(level)
            assert gpu.free_and_total_bytes()[0] - free_awake > cache_bytes
            llm.wake_up()
            after = generate(llm, prompts, params)
            assert [output.outputs for output in after] == [output.outputs for output in before]
        assert_all_free(engine_of(llm).scheduler)
        free_awake, _ = gpu.free_and_total_bytes()
    assert gpu.free_and_total_bytes()[0] - free_awake > cache_bytes
