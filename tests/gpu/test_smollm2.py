"""Real weights on the kernels, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from jaxllm import LLM, SamplingParams
from tests.support.engine import backend_of
from tests.support.helpers import reference_logprobs

pytestmark = pytest.mark.gpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Where is Machu Picchu?",
    "Write a Python function that reverses a string.",
    "Summarize this: " + "The cat sat on the mat, and then it left. " * 30,
    "Tell me a story about a lighthouse.",
]


@pytest.mark.parametrize("portable", ["0", "1"], ids=["own kernels", "portable kernels"])
def test_bfloat16_is_as_close_to_float32_as_transformers_own(portable, monkeypatch):
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", portable)
    conversations = [[{"role": "user", "content": text}] for text in QUESTIONS]
    sampled = SamplingParams(seed=0, max_tokens=64, ignore_eos=True, logprobs=0)
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 128, "kv_cache_memory_bytes": 2**28}
    with LLM(MODEL, max_model_len=1024, use_tqdm_on_load=False, **sizes) as llm:
        assert backend_of(llm).mosaic
        outputs = llm.chat(conversations, sampled, use_tqdm=False)
        llm.sleep(2)
        llm.wake_up()
        [answer] = llm.chat(conversations[0], SamplingParams(temperature=0, max_tokens=40))
    assert "Peru" in answer.outputs[0].text

    load = transformers.AutoModelForCausalLM.from_pretrained
    exact, rounded = (load(MODEL, dtype=x).cuda() for x in (torch.float32, torch.bfloat16))
    errors = []
    for output in outputs:
        prompt, sample = output.prompt_token_ids, output.outputs[0]
        truth, peer = (reference_logprobs(x, prompt + sample.token_ids) for x in (exact, rounded))
        chosen = zip(sample.token_ids, sample.logprobs, strict=True)
        for row, (id_, entries) in enumerate(chosen, len(prompt) - 1):
            errors.append(np.array([entries[id_].logprob, peer[row, id_]]) - truth[row, id_])
    ours, theirs = np.abs(errors).mean(axis=0)
    print(f"mean error {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= 1.5 * theirs
