"""An engine that speculates gives what one without drafts gives, under every setting."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import torch

from jaxllm import AsyncLLM, RequestOutputKind, SamplingParams
from tests.support.engine import assert_nothing_held, poison_state, scripted_drafts, stats_of
from tests.support.families import VOCAB_SIZE, make_reference
from tests.support.helpers import (
    assert_nothing_compiles,
    collect,
    generate,
    greedy,
    random_prompts,
    shaped,
    small_engine,
    tokens_of,
)
from tests.support.proposers import ALWAYS, NUM_DRAFTS, PROPOSERS, counted_drafts, proposing
from tests.support.scripted import byte_ids, save_tokenizer

pytestmark = pytest.mark.slow

SIZES = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [3, 120]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
FEW = [40, 41, 42, 43, 44]


def seeded(**fields):
    return SamplingParams(**{"seed": 3, "max_tokens": 24, "logprobs": 2} | fields)


SETTINGS = {
    "draws": [
        seeded(n=3),
        seeded(top_p=0.9),
        seeded(top_p=0.3, temperature=1.4),
        seeded(top_k=5, min_p=0.05),
        seeded(top_k=100, logprobs=None),
        seeded(logprobs=None, logprob_token_ids=[7, 9]),
        *(greedy(count) for count in (1, 2, 3, 5)),
    ],
    "penalties": [
        greedy(24, frequency_penalty=0.7, logit_bias=dict.fromkeys(FEW, 5)),
        seeded(presence_penalty=2, logit_bias=dict.fromkeys(FEW, 6)),
        seeded(repetition_penalty=2, allowed_token_ids=FEW),
        seeded(),
    ],
    "stops": [
        *(greedy(24, logit_bias={9: 50}, stop_token_ids=[9], min_tokens=n) for n in (6, 7, 8, 9)),
        seeded(allowed_token_ids=FEW[:2], stop_token_ids=FEW[:1], min_tokens=7),
        seeded(n=4, allowed_token_ids=FEW, stop_token_ids=[42]),
    ],
    "grammars": [
        shaped({"n": 3, "logprobs": 1}, json=SCHEMA),
        shaped({"n": 3, "repetition_penalty": 1.3}, regex=r"[a-c/]{2,9}-\d\d( once| upon)?"),
        shaped({"n": 3, "ignore_eos": True}, choice=["yes", "yes, but", "😀"]),
        shaped({"n": 2}, grammar='start: head "!"\nhead[stop=";"]: /[a-c]{4,9}/'),
        seeded(),
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen3, since its format has thoughts."""
    make_reference("qwen3").save_pretrained(folder := tmp_path_factory.mktemp("model"))
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    with small_engine(folder, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="module")
def started(folder):
    config = ALWAYS | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with small_engine(folder, speculative_config=config, **SIZES) as llm:
        yield llm


@pytest.fixture
def llm(started):
    poison_state(started)
    yield started
    assert_nothing_held(started)


def assert_same(outputs, expected):
    def samples(of):
        return [sample for output in of for sample in output.outputs]

    for ours, theirs in zip(samples(outputs), samples(expected), strict=True):
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(ours, name) == getattr(theirs, name)
        for own, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
            wanted = pytest.approx({id_: x.logprob for id_, x in other.items()}, abs=1e-4)
            assert {id_: x.logprob for id_, x in own.items()} == wanted


def check(llm, plain, proposer, params, prompts=None):
    prompts = prompts or random_prompts(*range(3, 3 + 4 * len(params), 4))
    expected = generate(plain, prompts, params)
    with proposing(llm, proposer, expected):
        assert_same(generate(llm, prompts, params), expected)
    return expected


@pytest.mark.parametrize("proposer", PROPOSERS)
@pytest.mark.parametrize("kind", SETTINGS)
def test_settings(llm, plain, kind, proposer):
    check(llm, plain, proposer, SETTINGS[kind])


@pytest.mark.parametrize("proposer", PROPOSERS)
def test_stop_strings_and_bad_words(llm, plain, proposer):
    letters = byte_ids("xyz")
    common = {"n": 3, "allowed_token_ids": letters}
    dead_end = seeded(**common, bad_words=["xyx", "xyy", "xyz"])
    params = [seeded(**common, stop=["zx"]), seeded(**common, bad_words=["xx", "yzy"]), dead_end]
    stopped, banned, failed = check(llm, plain, proposer, params)
    assert {sample.stop_reason for sample in stopped.outputs} >= {"zx"}
    assert not any("xx" in sample.text or "yzy" in sample.text for sample in banned.outputs)
    assert {sample.finish_reason for sample in failed.outputs} >= {"error"}


def test_drafts_that_a_grammar_allows_but_the_model_does_not_draw_are_taken_back(llm, plain):
    prompts = random_prompts(5)
    params = [shaped({"n": 4, "seed": seed}, regex=r"([a-c]{1,3},){3,6}") for seed in (1, 2)]
    expected, others = (generate(plain, prompts, x) for x in params)
    with proposing(llm, "right", others) as counts:
        assert_same(generate(llm, prompts, params[0]), expected)
    assert counts.accepted < counts.drafted


def test_right_drafts_save_steps_and_are_counted_as_vllm_counts_them(llm, plain):
    stats, prompts, params = stats_of(llm), random_prompts(5), greedy(1 + 5 * (1 + NUM_DRAFTS))
    before = stats.num_drafts, stats.accepted_by_position.copy()
    check(llm, plain, "right", [params], prompts)
    assert stats.num_drafts - before[0] == 5
    assert stats.accepted_by_position - before[1] == dict.fromkeys(range(NUM_DRAFTS), 5)


@pytest.mark.parametrize("is_cached", [False, True], ids=["computed", "cached"])
def test_ngram_drafts_what_came_before(llm, is_cached):
    prompt, params = "abcdefghi" + "." * 40, shaped({"n": 1, "max_tokens": 9}, regex="abcdefghi")
    if is_cached:
        generate(llm, prompt, greedy(1))
        generate(llm, random_prompts(50, 50), greedy(3))  # these write over the slots' histories
    with counted_drafts(llm) as counts:
        [output] = generate(llm, prompt, params)
    assert (output.outputs[0].text, bool(output.num_cached_tokens)) == ("abcdefghi", is_cached)
    assert counts.accepted == counts.drafted == 2 * NUM_DRAFTS


def test_nothing_compiles_after_warm_up(llm, caplog):
    llm.warm_up()
    params = [x for settings in SETTINGS.values() for x in settings]
    with assert_nothing_compiles(caplog), counted_drafts(llm) as counts:
        generate(llm, [{"prompt_token_ids": FEW * 8}] * len(params), params)
    assert counts.drafted


def test_only_a_token_of_the_text_can_fail_a_request_with_its_nan(tmp_path):
    reference, bad_id = make_reference("llama"), VOCAB_SIZE - 1
    with torch.no_grad():
        reference.model.embed_tokens.weight[bad_id] = np.nan
    reference.save_pretrained(tmp_path)
    prompts, avoiding = random_prompts(9), greedy(9, logit_bias={bad_id: -100})
    meeting = greedy(9, logit_bias={bad_id: 100})
    with small_engine(tmp_path, speculative_config=ALWAYS, **SIZES) as llm:
        expected = generate(llm, prompts, avoiding)
        with scripted_drafts(llm, lambda *_: [bad_id] * NUM_DRAFTS):
            assert_same(generate(llm, prompts, avoiding), expected)
            [failed] = generate(llm, prompts, meeting)[0].outputs
        assert (failed.token_ids, failed.finish_reason) == ([bad_id], "error")
        assert "non-finite logits (NaN or infinity) by token 10 " in failed.stop_reason
        assert_nothing_held(llm)


@pytest.mark.parametrize("proposer", PROPOSERS)
def test_thinking_budgets(llm, plain, proposer):
    """Only the budget makes some of these wait for their masks."""
    params = [seeded(max_tokens=40, thinking_token_budget=count) for count in (0, 1, 6, 15, 16, 17)]
    prompts = [{"prompt_token_ids": byte_ids(f"{x}<think>")} for x in range(len(params))]
    outputs = check(llm, plain, proposer, params, prompts)
    assert all("</think>" in output.outputs[0].text for output in outputs)


def test_a_stream_has_each_steps_tokens_and_adds_up_to_the_answer(folder, plain):
    prompts, params = random_prompts(5), seeded(output_kind=RequestOutputKind.DELTA)
    expected = generate(plain, prompts, seeded())
    with (
        closing(small_engine(folder, AsyncLLM, speculative_config=ALWAYS, **SIZES)) as llm,
        proposing(llm, "random", expected),
    ):
        deltas = asyncio.run(collect(llm.generate(prompts[0], params, "only")))
    [whole] = expected[0].outputs
    assert "".join(delta.outputs[0].text for delta in deltas) == whole.text
    assert [x for part in tokens_of(deltas) for x in part] == whole.token_ids
    assert len(deltas) < len(whole.token_ids)
