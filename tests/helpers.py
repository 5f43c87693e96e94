"""Small random checkpoints written by transformers, which is also the oracle."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import jaxllm
from jaxllm import LLM, SamplingParams

VOCAB_SIZE = 300
TOLERANCE = 1e-3

_SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1}),
    "mistral-window": ("mistral", {"sliding_window": 19}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3-window": (
        "qwen3",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    ),
}


def make_reference(model_type, **fields):
    """Norms and biases are random too: at their initial values, skipping one would pass."""
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(_SMALL | fields))
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(float(name.endswith("weight")), 0.2, generator=generator)
            else:
                parameter.normal_(0, parameter.shape[1] ** -0.5, generator=generator)
    return model


def reference_logits(model, token_ids):
    with torch.no_grad():
        return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()


def reference_logprobs(model, token_ids):
    return reference_logits(model, token_ids).log_softmax(-1).numpy()


def small_engine(folder, engine=LLM, **keywords):
    defaults = {
        "dtype": "float32",
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "skip_tokenizer_init": not (folder / "tokenizer.json").exists(),
        "use_tqdm_on_load": False,
    }
    return engine(folder, **defaults | keywords)


def random_prompts(*lengths, seed=0, vocab_size=VOCAB_SIZE):
    rng = np.random.default_rng(seed)
    return [{"prompt_token_ids": rng.integers(vocab_size, size=n).tolist()} for n in lengths]


def greedy(max_tokens=12, **fields):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "logprobs": 5} | fields)


def generate(llm, prompts, params=None):
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


def tokens_of(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def assert_matches(outputs, logprobs_of, is_greedy=True):
    """Checks every reported log-probability and rank against `logprobs_of(token_ids)`."""
    assert outputs
    for output in outputs:
        prompt = output.prompt_token_ids
        for sample in output.outputs:
            assert sample.finish_reason == "length"
            assert len(sample.logprobs) == len(sample.token_ids)
            token_ids = prompt + sample.token_ids
            expected = logprobs_of(token_ids)
            reported = (output.prompt_logprobs or [None] * len(prompt)) + sample.logprobs
            assert len(reported) == len(token_ids)
            for position, entries in enumerate(reported):
                if entries is not None:
                    assert token_ids[position] in entries
                    _assert_entries_match(entries, expected[position - 1])
            if is_greedy:
                rows = expected[len(prompt) - 1 : -1]
                chosen = rows[np.arange(len(rows)), sample.token_ids]
                np.testing.assert_allclose(chosen, rows.max(-1), atol=TOLERANCE)


def _assert_entries_match(entries, row):
    by_rank = np.sort(row)[::-1]
    for token_id, entry in entries.items():
        assert abs(entry.logprob - row[token_id]) < TOLERANCE
        assert abs(entry.logprob - by_rank[entry.rank - 1]) < TOLERANCE


def engine_of(llm):
    """The engine, once it has nothing left to do."""
    engine = llm._thread.engine
    for _ in range(100_000):
        llm._thread.call("take_updates").result()
        if not engine.has_work and engine._in_flight is None:
            return engine
    raise AssertionError("the engine never became idle")


def assert_all_free(scheduler):
    cache = scheduler.cache
    assert not scheduler.has_work
    assert sorted(cache.free_slots) == list(range(1, len(cache._table_ends)))
    for pool in (*cache.pools.values(), cache.snapshots):
        assert pool.num_available == pool.size
    assert not any(table.any() for table in cache.page_tables.values())


def edit_json(path, **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def squeezed_engine(folder, **keywords):
    """Each pool has 7 pages of 16 tokens: enough for one sequence, and not for four."""
    model = jaxllm.load_model(folder, dtype="float32", use_tqdm_on_load=False)
    page_bytes = sum(2 * s.num_kv_heads * s.head_dim * 16 * 4 for s in model.state_specs())
    return small_engine(folder, kv_cache_memory_bytes=8 * page_bytes, max_model_len=100, **keywords)


def poison_state(llm):
    """Fills every page and slot of an idle engine with NaN."""
    llm.reset_prefix_cache()
    runner = engine_of(llm).runner
    runner.state = jax.tree.map(
        lambda x: jax.device_put(np.full(x.shape, np.nan, x.dtype), x.sharding), runner.state
    )
    runner.state = jax.tree.map(jnp.copy, runner.state)
