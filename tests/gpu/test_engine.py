"""The whole engine on the GPU, through the kernels."""

import shutil
from functools import partial

import jax
import numpy as np
import pytest
import torch

from jaxllm import LLM, SamplingParams, load_model
from jaxllm.runtime.memory.device_memory import GpuMemory
from tests.support.engine import (
    assert_nothing_held,
    backend_of,
    handle_of,
    interrupted,
    poison_state,
)
from tests.support.families import make_reference
from tests.support.gpu_models import save_at_real_widths
from tests.support.helpers import (
    assert_matches,
    generate,
    greedy,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.real_widths import CUT_DOWN

pytestmark = pytest.mark.gpu


def check_sleep_and_updates(llm, prompt, expected, state_dict, folder):
    params = greedy(100, logprobs=20, prompt_logprobs=20)

    def check(outputs=None):
        llm.wake_up()
        [output] = outputs.result() if outputs else generate(llm, prompt, params)
        assert output.outputs[0].logprobs == expected.outputs[0].logprobs[:100]

    with interrupted(llm, prompt, params, 40, partial(handle_of(llm).sleep, 1, "keep")) as (
        kept,
        _,
    ):
        check(kept)
    llm.sleep(2)
    check()
    llm.update_weights({name: torch.zeros_like(x) for name, x in state_dict.items()})
    llm.sleep(1)
    llm.update_weights(state_dict)
    llm.sleep(1)  # writes over the host's copy of the zeros
    check()
    llm.save_checkpoint(folder)
    llm.sleep(2)
    check()
    shutil.rmtree(folder)


@pytest.mark.parametrize("family", CUT_DOWN)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(family, tmp_path):
    # Loaded from the file, because casting a model would also round its rope frequencies.
    load = save_at_real_widths(family, tmp_path).from_pretrained
    exact, rounded = (
        load(tmp_path, dtype=dtype).cuda() for dtype in (torch.float32, torch.bfloat16)
    )
    prompts = random_prompts(700, 3, 129, 64, vocab_size=4096)
    step = 1024 if family == "llama" else 256  # which reaches the kernel for large steps
    with small_engine(
        tmp_path, dtype="auto", max_model_len=1024, max_num_batched_tokens=step
    ) as llm:
        assert backend_of(llm).mosaic
        poison_state(llm)
        outputs = generate(llm, prompts, greedy(80, logprobs=20, prompt_logprobs=20))
        # One sequence alone has its own matmuls and its own write to the pages.
        alone = random_prompts(100, seed=1, vocab_size=4096)
        outputs += generate(llm, alone, greedy(600, logprobs=20, prompt_logprobs=20))
        outputs.insert(0, *generate(llm, prompts[0], greedy(80, logprobs=20)))
        assert outputs[0].num_cached_tokens >= 700 - 2 * 64
        check_sleep_and_updates(llm, alone, outputs[-1], rounded.state_dict(), tmp_path / "saved")

    errors = {"prefill": [], "decode": [], "decode alone": []}
    for output in outputs:
        sample = output.outputs[0]
        token_ids = output.prompt_token_ids + sample.token_ids
        truth, peer = (reference_logprobs(model, token_ids) for model in (exact, rounded))
        for_prompt = output.prompt_logprobs or [{}] * len(output.prompt_token_ids)
        for row, entries in enumerate(for_prompt[1:] + sample.logprobs):
            phase = "decode alone" if output is outputs[-1] else "decode"
            phase = "prefill" if row < len(output.prompt_token_ids) else phase
            errors[phase] += [
                (entry.logprob - truth[row, id_], peer[row, id_] - truth[row, id_])
                for id_, entry in entries.items()
            ]
    model = load_model(tmp_path, use_tqdm_on_load=False)
    logprobs = jax.jit(lambda model: jax.nn.log_softmax(model(token_ids[:256])))(model)
    pairs = np.stack([logprobs, peer[:256]], axis=-1) - truth[:256, :, None]
    errors["cache-free"] = pairs.reshape(-1, 2)
    for phase, pairs in errors.items():
        ours, theirs = np.sqrt(np.square(pairs).mean(axis=0))
        print(f"{family} {phase}: rms error {ours:.4f}, transformers' {theirs:.4f}")
        assert ours <= 1.5 * theirs


def test_float32_runs_the_twin_exactly(tmp_path):
    reference = make_reference("qwen3")
    reference.save_pretrained(tmp_path)
    with small_engine(tmp_path, max_num_seqs=2) as llm:
        assert not backend_of(llm).mosaic
        outputs = generate(llm, random_prompts(70, 5), greedy(prompt_logprobs=2))
    assert_matches(outputs, lambda token_ids: reference_logprobs(reference, token_ids))


def test_torch_tensors_on_the_gpu_in_any_layout_and_on_any_stream(tiny_folder):
    trained = make_reference("llama", seed=1).cuda()

    def views():
        for name, tensor in trained.state_dict().items():
            torch.cuda._sleep(10**7)  # so that a read which did not wait would come too soon
            unaligned = torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
            yield name, tensor.double().t().contiguous().t() if "mlp" in name else unaligned

    with small_engine(tiny_folder, max_num_seqs=2) as llm, torch.cuda.stream(torch.cuda.Stream()):
        llm.update_weights(dict(views()))
        outputs = generate(llm, random_prompts(20))
    assert_matches(outputs, lambda token_ids: reference_logprobs(trained, token_ids))


def test_sleep_gives_the_memory_to_the_driver_and_wakes_the_same(tmp_path):
    save_at_real_widths("nemotron_h", tmp_path)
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
        assert_nothing_held(llm)
        free_awake, _ = gpu.free_and_total_bytes()
    assert gpu.free_and_total_bytes()[0] - free_awake > cache_bytes
