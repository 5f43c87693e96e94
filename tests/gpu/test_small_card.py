"""The memory plan for an RTX 4090, proved by holding the rest of a larger card. Run it alone."""

import ctypes
import math
from functools import partial

import jax
import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.cli.model_fit import Machine, ModelFit
from jaxllm.runtime.memory import cuda_driver
from jaxllm.runtime.memory.device_memory import GpuMemory
from tests.support.engine import (
    backend_of,
    capacity_of,
    handle_of,
    held_tensors,
    interrupted,
)
from tests.support.helpers import generate, greedy, random_prompts, tokens_of
from tests.support.real_widths import SHAPES

pytestmark = pytest.mark.gpu

CARD_GIB = 23.5
CARD_BYTES = int(CARD_GIB * 2**30)


@pytest.fixture
def small_card(monkeypatch):
    device, address = jax.devices()[0], ctypes.c_uint64()
    excess = max(1, GpuMemory(device).free_and_total_bytes()[1] - CARD_BYTES)
    read = GpuMemory._free_and_total_bytes
    monkeypatch.setattr(GpuMemory, "_free_and_total_bytes", lambda *x: (read(*x)[0], CARD_BYTES))
    monkeypatch.setenv("_JAXLLM_PORTABLE_KERNELS", "1")
    with cuda_driver.context_of(device):
        cuda_driver.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(excess))
    yield GpuMemory(device)
    with cuda_driver.context_of(device):
        cuda_driver.call("cuMemFree_v2", address)


def prove_plan(folder, gpu):
    def report(stage):
        print(f"{folder.name}, {stage}: {gpu.free_and_total_bytes()[0] / 2**30:.2f} GiB free")

    with LLM(folder, load_format="dummy", skip_tokenizer_init=True, use_tqdm_on_load=False) as llm:
        capacity = capacity_of(llm)
        assert backend_of(llm).portable
        assert not backend_of(llm).twins
        assert capacity.max_model_len >= 16_384
        report(capacity)

        # The largest steps, with all that a request can ask of the sampler.
        step = capacity.max_num_batched_tokens
        costly = {"top_p": 0.9, "top_k": 100, "repetition_penalty": 1.1, "prompt_logprobs": 20}
        params = SamplingParams(max_tokens=2, ignore_eos=True, logprobs=20, **costly)
        prompts = random_prompts(*[step // capacity.max_num_seqs] * capacity.max_num_seqs)
        for output in generate(llm, prompts, params):
            assert output.outputs[0].finish_reason == "length"
        report("after a full batch")

        num_new = 16
        prompt = random_prompts(capacity.max_model_len - num_new)
        params = greedy(None, ignore_eos=True)
        [output] = generate(llm, prompt, params)
        assert len(output.outputs[0].token_ids) == num_new
        assert math.isfinite(output.outputs[0].cumulative_logprob)
        report("after a full context")

        llm.reset_prefix_cache()
        keep, num_steps = (
            partial(handle_of(llm).sleep, 1, "keep"),
            capacity.max_model_len // step + 2,
        )
        with interrupted(llm, prompt, greedy(12, ignore_eos=True), num_steps, keep) as (kept, _):
            llm.wake_up()
            assert tokens_of(kept.result()) == [output.outputs[0].token_ids[:12]]

        # A save reads one tensor at a time, and an update writes them from the host.
        llm.update_weights(held_tensors(llm, lambda x: ".layers." not in x or ".layers.0." in x))
        report("after an update")
    return capacity


@pytest.mark.parametrize("shape", ["gemma-3-27b-w4a16", "gemma-4-26b-a4b-nvfp4"])
def test_the_default_plan_holds_a_full_context(shape, small_card):
    folder = SHAPES / f"{shape}-shape"
    capacity = prove_plan(folder, small_card)
    findings = ModelFit(str(folder), {}, Machine.of_size(CARD_GIB)).findings()
    assert {x.label: x.value for x in findings}["max_model_len:"] == str(capacity.max_model_len)
