"""How far the sampler's log-probabilities are from the trainer's, for each pair of dtypes.

python benchmarks/trainer_gap.py [MODEL] [--max-tokens 48] [--samples 4]
"""

import argparse

import jax
import numpy as np

import jaxllm

DTYPES = "float32", "float16", "bfloat16"
QUESTIONS = [
    "Where is Machu Picchu?",
    "Write a Python function that reverses a string.",
    "Tell me a story about a lighthouse.",
    "What is 17 times 23? Think step by step.",
    "Explain why the sky is blue.",
    "Give me a recipe for pancakes.",
    "Write a short poem about winter.",
    "How does a hash table work?",
]


def sample(arguments, dtype):
    """Rows that are padded on the right: tokens, segments, and log-probabilities or NaN."""
    params = jaxllm.SamplingParams(
        n=arguments.samples, max_tokens=arguments.max_tokens, seed=0, ignore_eos=True, logprobs=0
    )
    chats = [[{"role": "user", "content": text}] for text in QUESTIONS]
    sizes = {"max_model_len": 128 + arguments.max_tokens, "max_num_seqs": 32}
    with jaxllm.LLM(arguments.model, dtype=dtype, use_tqdm_on_load=False, **sizes) as llm:
        groups = llm.chat(chats, params, use_tqdm=False)
    samples = [(group.prompt_token_ids, x) for group in groups for x in group.outputs]
    shape = len(samples), max(len(prompt) for prompt, _ in samples) + arguments.max_tokens
    tokens, segments = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    logprobs = np.full(shape, np.nan)
    for row, (prompt, x) in enumerate(samples):
        end = len(prompt) + len(x.token_ids)
        tokens[row, :end], segments[row, :end] = prompt + x.token_ids, 1
        pairs = zip(x.logprobs, x.token_ids, strict=True)
        logprobs[row, len(prompt) : end] = [entries[token].logprob for entries, token in pairs]
    return tokens, segments, logprobs[:, 1:]


@jax.jit
def score(model, tokens, segments):
    return model.token_logprobs(tokens, segment_ids=segments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--samples", type=int, default=4, help="for each of the eight prompts")
    arguments = parser.parse_args()
    print(f"{arguments.model}, {jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print("| Sampler | Trainer | Mean gap | Largest gap | Ratio of a sequence |")
    print("|---|---|---|---|---|")
    for sampler in DTYPES:
        tokens, segments, sampled = sample(arguments, sampler)
        for trainer in dict.fromkeys([sampler, "float32"]):
            model = jaxllm.load_model(
                arguments.model, dtype=trainer, param_dtype="float32", use_tqdm_on_load=False
            )
            trained = np.asarray(score(model, tokens, segments))
            is_sampled = ~np.isnan(sampled)
            gaps = np.where(is_sampled, trained - sampled, 0)
            sizes, ratios = np.abs(gaps[is_sampled]), np.exp(gaps.sum(axis=1))
            print(
                f"| {sampler} | {trainer} | {sizes.mean():.2g} | {sizes.max():.2g} "
                f"| {ratios.min():.3f} to {ratios.max():.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
