"""Batch-1 greedy decode on the CPU, in float32: jaxllm against `transformers.generate`.

    python benchmarks/cpu_vs_transformers.py

Each engine runs in its own process, so that peak memory is its own. A token's time is the
difference between a long and a short answer, which leaves the prefill out.
"""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [{"role": "user", "content": "Where is Machu Picchu?"}]
SHORT, LONG, RUNS = 8, 108, 5
# The default cache does not grow with max_model_len; this one is needed to really hold it.
CACHE_BYTES = {131_072: 6 * 2**30}

Answer = Callable[[int], object]


def start_transformers() -> Answer:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt"
    )
    return lambda n: model.generate(**inputs, do_sample=False, min_new_tokens=n, max_new_tokens=n)


def start_jaxllm(max_model_len: int) -> Answer:
    from jaxllm import LLM, SamplingParams

    llm = LLM(
        MODEL,
        max_model_len=max_model_len,
        hf_overrides={"max_position_embeddings": max_model_len},
        kv_cache_memory_bytes=CACHE_BYTES.get(max_model_len),
        enable_prefix_caching=False,
        use_tqdm_on_load=False,
    )
    for level in (1, 2):  # part of the peak memory
        llm.sleep(level)
        llm.wake_up()
    return lambda n: llm.chat(
        MESSAGES, SamplingParams(temperature=0, max_tokens=n, ignore_eos=True), use_tqdm=False
    )


def measure(max_model_len: int | None) -> str:
    answer = start_jaxllm(max_model_len) if max_model_len else start_transformers()

    def seconds(num_tokens: int) -> float:
        start = time.perf_counter()
        answer(num_tokens)
        return time.perf_counter() - start

    answer(SHORT)
    short, long = (statistics.median(seconds(n) for _ in range(RUNS)) for n in (SHORT, LONG))
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    name = f"jaxllm, max_model_len={max_model_len}" if max_model_len else "transformers"
    token_ms = (long - short) / (LONG - SHORT) * 1e3
    return f"{name:30} {token_ms:5.1f} ms a token, {long:.2f} s a chat, {peak_gb:.2f} GB at peak"


if __name__ == "__main__":
    os.environ.update(JAX_PLATFORMS="cpu", HF_HUB_DISABLE_PROGRESS_BARS="1")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        for line in processes.map(measure, [None, 512, 8192, 131_072]):
            print(line, flush=True)
