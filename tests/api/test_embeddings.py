"""Embeddings against sentence-transformers, on models that it saved."""

import asyncio
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import jaxllm
from jaxllm import AsyncLLM, CheckpointError, EngineError, InvalidArgumentError, PoolingParams
from jaxllm.files.export.convert import convert
from tests.support.embedders import assert_close, save_embedder, vectors
from tests.support.engine import (
    after_each_step,
    assert_nothing_held,
    blocked,
    handle_of,
    poison_state,
    preempt_within_step,
    program_names,
    stats_of,
)
from tests.support.families import make_reference
from tests.support.formats import W4A16, save_in_format
from tests.support.helpers import (
    assert_nothing_compiles,
    generate,
    greedy,
    random_prompts,
    small_engine,
    tokens_of,
)
from tests.support.scripted import byte_ids

pytestmark = pytest.mark.slow

LIMITS = {"max_model_len": 128, "max_num_batched_tokens": 16}


def random_texts(seed, *lengths):
    """They share a start, so that later ones hit the prefix cache."""
    rng = random.Random(seed)
    stem = "".join(rng.choices("abcdefgh ", k=50))
    return [(stem + "".join(rng.choices("ijklmn ", k=n)))[:n] for n in lengths]


TEXTS = random_texts(0, 100, 0, 1, 14, 15, 47, 126, 70, 31)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def last_states(reference, prompts):
    with torch.no_grad():
        inputs = (torch.tensor([prompt["prompt_token_ids"]]) for prompt in prompts)
        return np.array([reference.model(x).last_hidden_state[0, -1].numpy() for x in inputs])


@pytest.fixture(scope="module", params=["lasttoken", "mean"])
def pair(request, tmp_path_factory):
    """An engine for a hybrid with no head, and its oracle."""
    folder = tmp_path_factory.mktemp("embedder")
    oracle = save_embedder(folder, "qwen3_5", request.param, normalizes=request.param != "mean")
    with small_engine(folder, **LIMITS) as llm:
        yield llm, oracle
        assert_nothing_held(llm)


@contextmanager
def at_step(llm, number, action):
    with after_each_step(llm, lambda count: action() if count == number else None):
        yield


def test_vectors_do_not_depend_on_batches_chunks_or_the_cache(pair, caplog):
    (llm, oracle), rng = pair, random.Random(0)
    expected = oracle.encode(TEXTS)
    llm.warm_up()
    poison_state(llm)
    with assert_nothing_compiles(caplog):
        for _ in range(5):
            order = rng.choices(range(len(TEXTS)), k=rng.randint(1, 12))
            assert_close(vectors(llm, [TEXTS[index] for index in order]), expected[order])
        _, again = (llm.embed(TEXTS[6], use_tqdm=False)[0] for _ in range(2))
    assert len(again.prompt_token_ids) == LIMITS["max_model_len"]
    assert again.prompt_token_ids == oracle.preprocess([TEXTS[6]])["input_ids"][0].tolist()
    assert_close(again.outputs.embedding, expected[6])
    assert (again.num_cached_tokens > 0) == (oracle[1].pooling_mode != "mean")
    assert stats_of(llm).generated_tokens == 0
    assert "decode" not in program_names(llm)


def test_preemption_and_sleep_within_a_prompt_change_nothing(pair):
    (llm, oracle), handle = pair, handle_of(pair[0])
    actions = [lambda: preempt_within_step(llm)]
    actions += [lambda x=x: (handle.sleep(x, "keep"), handle.wake_up(None)) for x in (1, 2)]
    for action in actions:
        llm.reset_prefix_cache()
        with at_step(llm, 3, action):
            assert_close(vectors(llm, TEXTS[:4]), oracle.encode(TEXTS[:4]))
    with at_step(llm, 1, lambda: handle.sleep(1, "abort")):
        llm.reset_prefix_cache()
        with pytest.raises(EngineError, match="ended by abort"):
            vectors(llm, TEXTS[0])
    llm.wake_up()


def test_an_update_within_a_prompt_and_the_checkpoints_saved_after_it(pair, tmp_path):
    llm, oracle = pair
    mode = oracle[1].pooling_mode
    trained = save_embedder(tmp_path / "trained", "qwen3_5", mode, mode != "mean", seed=1)
    expected, handle = trained.encode(TEXTS), handle_of(llm)
    try:
        llm.reset_prefix_cache()
        with at_step(llm, 3, lambda: handle.update_weights(trained[0].auto_model, None)):
            assert_close(vectors(llm, TEXTS[0]), expected[:1])
        llm.save_checkpoint(tmp_path / "saved")
    finally:
        llm.update_weights(oracle[0].auto_model)
    with small_engine(tmp_path / "saved", **LIMITS) as reopened:
        assert_close(vectors(reopened, TEXTS), expected)
        with pytest.raises(InvalidArgumentError, match="no lm_head"):
            generate(reopened, "a")
    converted = convert(str(tmp_path / "saved"), str(tmp_path / "converted"), None, False)
    assert_close(SentenceTransformer(str(converted), device="cpu").encode(TEXTS), expected)


def test_dimensions_normalization_and_truncation(pair):
    llm, oracle = pair
    short = oracle.encode(TEXTS[:2], truncate_dim=7, normalize_embeddings=True)
    assert_close(vectors(llm, TEXTS[:2], PoolingParams(dimensions=7, use_activation=True)), short)
    long = "ab " * 300_000
    params = [PoolingParams(truncate_prompt_tokens=count) for count in (-1, 20, 20)]
    expected = [
        oracle.encode(text[:200], processing_kwargs={"text": {"max_length": count}})
        for text, count in ((long, 128), (TEXTS[0], 20), (TEXTS[3], 20))
    ]
    assert_close(vectors(llm, [long, TEXTS[0], TEXTS[3]], params), expected)
    [output] = llm.embed({"prompt_token_ids": np.arange(200)}, params[1], use_tqdm=False)
    assert output.prompt_token_ids == list(range(20))


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ("a" * 127, {}, "maximum context length is 128"),
        ("a" * 10**7, {}, "maximum context length is 128"),
        ({"prompt_token_ids": [1] * 129}, {}, "maximum context length is 128"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ({"prompt_token_ids": [300]}, {}, "from 0 to 299"),
        ({"prompt_token_ids": "abc"}, {}, "a list of token ids"),
        ({"prompt": None}, {}, "text"),
        ("a", {"dimensions": 49}, "from 1 to 48"),
        ("a", {"dimensions": 0}, "dimensions"),
        ("a", {"use_activation": "yes"}, "use_activation"),
        ("a", {"truncate_prompt_tokens": 0}, "-1 or at least 1"),
        ("a", {"truncate_prompt_tokens": 1}, "above the 1 that end"),
        ("a", {"truncate_prompt_tokens": 129}, "to 128"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_input_is_refused(pair, prompt, fields, message):
    with pytest.raises(InvalidArgumentError, match=message):
        pair[0].embed(["fine", prompt], [None, PoolingParams(**fields)])


def test_generation_is_refused_without_a_head(pair):
    llm, _ = pair
    for call in (lambda: llm.generate("a"), lambda: llm.chat([{"role": "user", "content": "a"}])):
        with pytest.raises(
            InvalidArgumentError, match="has no lm_head, so it can embed but cannot"
        ):
            call()
    with pytest.raises(CheckpointError, match="no lm_head"):
        jaxllm.load_model(handle_of(llm).info.name)


def test_a_non_finite_input_fails_alone_and_is_not_cached(pair):
    llm, oracle = pair
    good = oracle[0].auto_model.embed_tokens.weight.detach()
    llm.update_weights(
        {"embed_tokens.weight": good.index_fill(0, torch.tensor(byte_ids("!")), np.nan)}
    )
    try:
        inbox, handle, deltas = queue.SimpleQueue(), handle_of(llm), {}
        requests = handle.inputs.embedding_requests(["a", "b!", "c", "!" * 40])
        handle.submit(requests, inbox.put)
        while len(deltas) < 4:
            deltas |= {delta.request_id: delta for delta in inbox.get()}
        first, broken, last, _ = (deltas[request.id] for request in requests)
        assert_close([first.embedding, last.embedding], oracle.encode(["a", "c"]))
        assert (broken.embedding, broken.output.finish_reason) == (None, "error")
        with pytest.raises(EngineError, match=r"non-finite hidden states .* by token 16 "):
            vectors(llm, "!" * 40)
    finally:
        llm.update_weights({"embed_tokens.weight": good})


@pytest.mark.parametrize(
    ("variant", "mode", "keywords", "options"),
    [
        ("mistral-window", "mean", {}, {"tensor_parallel_size": 2}),
        ("gemma3", "lasttoken", {"is_chat": True, "default_prompt_name": "query"}, {}),
        ("qwen3", "cls", {"default_prompt_name": "query", "truncate_dim": 9}, {}),
    ],
)
def test_other_models_and_settings(variant, mode, keywords, options, tmp_path):
    oracle = save_embedder(tmp_path, variant, mode, prompts={"query": "Find: "}, **keywords)
    texts = TEXTS[2:6]
    with small_engine(tmp_path, **LIMITS, **options) as llm:
        assert_close(vectors(llm, texts), oracle.encode(texts, normalize_embeddings=True))
        [cut] = llm.embed(TEXTS[0], PoolingParams(truncate_prompt_tokens=40), use_tqdm=False)
    expected = oracle.preprocess(
        TEXTS[:1],
        prompt="Find: " if keywords else None,
        processing_kwargs={"text": {"max_length": 40}},
    )
    assert cut.prompt_token_ids == expected["input_ids"][0].tolist()


def test_a_chat_model_embeds_beside_its_generation(shared_llm):
    llm, prompts = shared_llm, random_prompts(1, 33, 70, 512)
    states, alone = last_states(make_reference("llama"), prompts), generate(llm, "a", greedy(40))
    with ThreadPoolExecutor(2) as threads:
        with blocked(llm):
            generated = threads.submit(generate, llm, "a", greedy(40))
            embedded = threads.submit(vectors, llm, prompts)
        assert_close(embedded.result(), unit(states))
        assert tokens_of(generated.result()) == tokens_of(alone)
    assert_close(vectors(llm, prompts, PoolingParams(use_activation=False)), states)
    assert_nothing_held(llm)


def test_a_quantized_model_embeds(tmp_path):
    reference, _ = save_in_format(tmp_path, "qwen3", *W4A16)
    prompts = random_prompts(5, 40)
    with small_engine(tmp_path, **LIMITS, task="embed", pooler_config={"normalize": False}) as llm:
        assert_close(vectors(llm, prompts), last_states(reference, prompts))
        with pytest.raises(InvalidArgumentError, match="started only to embed"):
            generate(llm, prompts)


def test_an_engine_that_only_generates_has_no_program_for_embeddings(tiny_folder, shared_llm):
    with small_engine(tiny_folder, runner="generate") as llm:
        assert program_names(shared_llm) - program_names(llm) == {"pool"}
        with pytest.raises(InvalidArgumentError, match="started only to generate"):
            llm.embed("a")


def test_async_embeddings_and_their_cancellation(tiny_folder):
    prompts = random_prompts(3, 40, 500)

    async def run():
        async with small_engine(tiny_folder, AsyncLLM) as llm:
            with blocked(llm):
                dropped = asyncio.create_task(llm.embed(prompts[2]))
                await asyncio.sleep(0.2)
                dropped.cancel()
                await asyncio.wait([dropped])
            outputs = await asyncio.gather(*(llm.embed(x, priority=-1) for x in prompts[:2]))
            assert stats_of(llm).finished["abort"] == 1
            return [output.outputs.embedding for output in outputs]

    assert_close(asyncio.run(run()), unit(last_states(make_reference("llama"), prompts[:2])))
