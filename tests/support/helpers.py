"""Small engines, and checks of their outputs against an oracle."""

import gc
import itertools
import json
import logging
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
import torch

from jaxllm import LLM, SamplingParams, StructuredOutputsParams, load_model
from tests.support.families import VOCAB_SIZE

TOLERANCE = 1e-3
_COMPILER_LOG = "jax._src.compiler"


def reference_logits(model, token_ids):
    with torch.no_grad():
        input_ids = torch.tensor([token_ids], device=model.device)
        return model(input_ids=input_ids, use_cache=False).logits[0].float().cpu()


def reference_logprobs(model, token_ids):
    return reference_logits(model, token_ids).log_softmax(-1).numpy()


def round_attention_to_fp8(monkeypatch, modeling, scales_of=lambda layer: (1, 1)):
    """Eager attention in that module of transformers then reads what an FP8 cache would hold."""
    attend = modeling.eager_attention_forward

    def rounded(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def attend_rounded(layer, q, k, v, *arguments, **keywords):
        k_scale, v_scale = scales_of(layer)
        return attend(layer, q, rounded(k, k_scale), rounded(v, v_scale), *arguments, **keywords)

    monkeypatch.setattr(modeling, "eager_attention_forward", attend_rounded)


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


def shaped(sampling=None, **form):
    """Settings for a structured output."""
    fields = {"n": 5, "seed": 1, "max_tokens": 100} | (sampling or {})
    return SamplingParams(structured_outputs=StructuredOutputsParams(**form), **fields)


def generate(llm, prompts, params=None):
    return llm.generate(prompts, params or greedy(), use_tqdm=False)


async def collect(stream):
    return [output async for output in stream]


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


@contextmanager
def assert_nothing_compiles(caplog):
    def compilations():
        return [record.message for record in caplog.records if record.name == _COMPILER_LOG]

    caplog.clear()
    with caplog.at_level(logging.DEBUG, _COMPILER_LOG):
        yield
        assert not compilations()
        jax.jit(lambda x: x + 1)(1)
        assert compilations(), "the log no longer shows compilations"


def assert_same_logits(folder, reference, **keywords):
    token_ids = random_prompts(100)[0]["prompt_token_ids"]
    model = load_model(folder, dtype="float32", use_tqdm_on_load=False, **keywords)
    logits = jax.jit(lambda model: model(token_ids))(model)
    np.testing.assert_allclose(logits, reference_logits(reference, token_ids), atol=1e-4)


def edit_json(path, **changes):
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def live_bytes(memory_kind):
    gc.collect()
    return sum(x.nbytes for x in jax.live_arrays() if x.sharding.memory_kind == memory_kind)


@contextmanager
def failing_transfer(number, message="RESOURCE_EXHAUSTED: out of memory"):
    """Makes one `jax.device_put` fail, counting from 0."""
    device_put, calls = jax.device_put, itertools.count()

    def failing_put(*arguments, **keywords):
        if next(calls) == number:
            raise jax.errors.JaxRuntimeError(message)
        return device_put(*arguments, **keywords)

    with mock.patch.object(jax, "device_put", failing_put):
        yield
