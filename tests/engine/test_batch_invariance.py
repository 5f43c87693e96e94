"""A token's bits are the same alone and under any schedule, but only with the option."""

from functools import partial

import pytest

from jaxllm import InvalidArgumentError, LoRARequest
from jaxllm.engine.options import EngineOptions
from tests.support.adapted import LORA
from tests.support.adapters import KINDS, make_adapter
from tests.support.engine import cutting_chunks_at
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.families import VARIANTS, VOCAB_SIZE, make_variant
from tests.support.helpers import (
    assert_matches,
    generate,
    random_prompts,
    reference_logprobs,
    small_engine,
)
from tests.support.invariance import DRAFTS, SCHEDULES, Trial, bits_of, random_cases, run
from tests.support.media import CASES as MEDIA_CASES
from tests.support.media import assert_media_matches, media_prompt, plain_tokens
from tests.support.towers import save_media_model

LENGTHS, MAX_TOKENS = (70, 1, 37, 18), 10
BUCKETS, LARGEST = ([1, 3], [16, 48]), ([3], [48])
SIZES = {"max_num_seqs": 3, "max_num_batched_tokens": 48}
FORMS = {
    "bfloat16": {},
    "fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
}
SETTINGS = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "logprob_token_ids": [3, 7], "logprobs": 2},
    {"top_p": 0.9, "logprobs": 30},
    {"top_p": 0.5, "min_p": 0.01, "logprobs": 0},
    {"frequency_penalty": 0.3, "repetition_penalty": 1.3, "logit_bias": {4: 1.1}, "top_k": 100},
)
FAMILIES = [name for name in VARIANTS if not name.endswith("-wrapped")]


def engine(folder, **keywords):
    return small_engine(folder, **{"dtype": "bfloat16", "batch_invariant": True} | SIZES | keywords)


def cases(**keywords):
    """A token's own log-probability depends on every logit, and needs the fewest programs."""
    settings = [{"logprobs": 5 * IS_EXHAUSTIVE}]
    return random_cases(LENGTHS, MAX_TOKENS, VOCAB_SIZE, settings, **keywords)


def assert_invariant(trial, schedules=SCHEDULES):
    assert not trial.differences(schedules), trial.first_operation_that_differs()


def sampled(some, others):
    return in_ci(some, [x for x in others if x not in some])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "form"),
    sampled([("qwen3_5_moe", "bfloat16")], [(x, y) for x in FAMILIES for y in ("bfloat16", "fp8")])
    + in_ci([], [("gemma4", "float16"), ("gemma4-small", "float32"), ("nemotron_h", "float32")]),
)
def test_no_schedule_changes_a_bit(family, form, tmp_path):
    reference = make_variant(family)
    reference.save_pretrained(tmp_path)
    with engine(tmp_path, **FORMS[form]) as llm:
        trial = Trial(llm, cases(), BUCKETS)
        assert_invariant(trial)
        if form == "float32":
            assert_matches(run(llm, cases()), partial(reference_logprobs, reference), False)
    with engine(tmp_path, **FORMS[form], speculative_config=DRAFTS) as llm:
        assert not trial.differences_with_drafts(llm, LARGEST)


@pytest.mark.slow
def test_without_the_option_the_same_trial_fails(tiny_folder):
    with engine(tiny_folder, batch_invariant=False, dtype="float32") as llm:
        trial = Trial(llm, cases(), BUCKETS)
        assert len(trial.differences()) == len(SCHEDULES)
        if IS_EXHAUSTIVE:
            assert trial.first_operation_that_differs().startswith("layer 0")


@pytest.mark.slow
@pytest.mark.parametrize("mode", in_ci(["processed_logprobs"], ["raw_logprobs"]))
def test_neighbours_settings_change_no_bit(mode, tiny_folder):
    own = random_cases([5] * len(SETTINGS), 6, VOCAB_SIZE, SETTINGS)
    with engine(tiny_folder, logprobs_mode=mode, max_logprobs=30) as llm:
        assert_invariant(Trial(llm, own, ([1, 3], [48])), ["together"] * 3 + ["preempted"])


@pytest.mark.slow
@pytest.mark.parametrize("family", in_ci([], ["llama", "qwen3_moe", "nemotron_h"]))
def test_other_adapters_change_no_bit(family, tmp_path):
    reference = make_variant(family)
    reference.save_pretrained(tmp_path)
    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    make_adapter(reference, tmp_path / "all", kinds=KINDS, r=6)
    make_adapter(reference, tmp_path / "dora", 1, use_dora=True, target_modules=attention)
    adapters = [LoRARequest(x, n, tmp_path / x) for n, x in enumerate(["all", "dora"], 1)]
    with engine(tmp_path, **LORA) as llm:
        assert_invariant(Trial(llm, cases(adapters=[*adapters, None]), BUCKETS))


@pytest.mark.slow
@pytest.mark.parametrize("size", in_ci([], [2, 3]))
def test_tensor_parallelism_keeps_the_promise(size, tmp_path):
    reference = make_variant("llama", num_key_value_heads=6, intermediate_size=96)
    reference.save_pretrained(tmp_path)
    with engine(tmp_path, tensor_parallel_size=size, dtype="float32") as llm:
        assert not Trial(llm, cases(), BUCKETS).differences()
        assert_matches(run(llm, cases()), partial(reference_logprobs, reference), False)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci([], ["qwen3_5", "gemma3", "gemma4-audio"]))
def test_a_prompt_with_media_keeps_the_promise(name, tmp_path):
    family, modality, make_files, *_ = MEDIA_CASES[name]
    model, files = save_media_model(family, tmp_path), make_files()
    prompts = [media_prompt(model, "Here is {}. What is it?", x, modality=modality) for x in files]
    params = plain_tokens(prompt_logprobs=2)
    with engine(tmp_path, dtype="float32") as llm:
        alone = [generate(llm, prompt, params)[0] for prompt in prompts]
        llm.reset_prefix_cache()
        with cutting_chunks_at(llm, range(0, 200, 7)):
            together = generate(llm, prompts, params)
    assert_media_matches(model, prompts, together)
    for first, second in zip(alone, together, strict=True):
        assert (bits_of(first), first.prompt_logprobs) == (bits_of(second), second.prompt_logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", in_ci([], ["float32"]))
def test_an_embedding_of_the_last_token_keeps_the_promise(dtype, tiny_folder):
    prompts = random_prompts(*LENGTHS)
    with engine(tiny_folder, dtype=dtype, enable_prefix_caching=False) as llm:
        alone = [llm.embed(x, use_tqdm=False)[0].outputs.embedding for x in prompts]
        assert [x.outputs.embedding for x in llm.embed(prompts, use_tqdm=False)] == alone


@pytest.mark.slow
def test_another_process_gives_the_same_bits(tiny_folder):
    with engine(tiny_folder, dtype="float32") as llm:
        trial = Trial(llm, cases(), LARGEST)
    sizes = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    assert not trial.differences_in_another_process(tiny_folder, dtype="float32", **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", in_ci([], ["mp"]))
def test_replicas_give_the_same_bits(kind, tiny_folder):
    with engine(tiny_folder) as llm:
        alone = Trial(llm, cases(), BUCKETS).alone
    with engine(tiny_folder, data_parallel_size=2, distributed_executor_backend=kind) as llm:
        assert list(map(bits_of, run(llm, cases()))) == alone


def test_the_keyword_overrules_vllms_variable(monkeypatch):
    def is_on(**keywords):
        return EngineOptions.from_keywords(keywords).batch_invariant

    assert not is_on()
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert is_on()
    assert not is_on(batch_invariant=False)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "yes")
    with pytest.raises(InvalidArgumentError, match="VLLM_BATCH_INVARIANT"):
        is_on()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"pooler_config": {"pooling_type": "MEAN"}}, "MEAN pooling"),
        (
            {
                "speculative_config": DRAFTS
                | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
            },
            "synthetic",
        ),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(keywords, cause, tiny_folder):
    with pytest.raises(InvalidArgumentError, match=f"batch_invariant cannot .*{cause}"):
        engine(tiny_folder, **keywords)
