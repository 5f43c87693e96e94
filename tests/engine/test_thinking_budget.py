"""The thinking budget, judged by what the server's parsers take as reasoning and as the answer."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
import tokenizers

from jaxllm import InvalidArgumentError, SamplingParams, StructuredOutputsParams
from jaxllm.engine.requests.request import ReasoningParams
from jaxllm.models.decoder import Parsers
from jaxllm.server import chat_structure
from jaxllm.text.parsers.answer_start import answer_finder
from jaxllm.text.parsers.parser import parser_factory
from jaxllm.text.parsers.thinking import THOUGHT_TAGS
from jaxllm.text.thinking_budget import ThinkingBudget, ThoughtFormat
from jaxllm.text.tokenizer import Tokenizer
from tests.support.engine import assert_nothing_held, handle_of, interrupted, squeezed
from tests.support.families import make_variant
from tests.support.helpers import (
    assert_matches,
    assert_nothing_compiles,
    generate,
    greedy,
    reference_logprobs,
    small_engine,
    tokens_of,
)
from tests.support.scripted import TOKENIZER, byte_ids, ids, save_tokenizer

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
# What opens a thought, what closes it, and what then comes before the answer.
FORMATS = {name: (*tags, "") for name, tags in THOUGHT_TAGS.items()}
FORMATS["openai_gptoss"] = ANALYSIS, NEXT, FINAL
MARKERS = [tag for tags in THOUGHT_TAGS.values() for tag in tags]
MARKERS += ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
TURN = "<|start|>assistant"
THOUGHT = "1234567890" * 3

each_format = pytest.mark.parametrize("name", FORMATS)
each_vocabulary = pytest.mark.parametrize("has_markers", [True, False], ids=["single", "spelt"])
each_opener = pytest.mark.parametrize("prompt_opens", [True, False], ids=["prompt", "model"])


def backend_of_vocabulary(has_markers):
    backend = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
    backend.add_special_tokens(MARKERS if has_markers else [])
    return backend


@cache
def tokenizer_of(has_markers):
    return Tokenizer(json.loads(backend_of_vocabulary(has_markers).to_str()), {})


def play(name, has_markers, num_tokens, prompt, *parts):
    """The model writes `parts` in turn, and drops the rest of one when it is interrupted."""
    tokenizer, token_ids = tokenizer_of(has_markers), []
    budget = ThinkingBudget(ThoughtFormat(name, tokenizer, 300), num_tokens, prompt).fork()
    may_intervene = budget.may_intervene(1)
    for part in parts:
        wanted = tokenizer.encode(part, False)
        while (forced := budget.forced_id(None)) is not None or wanted:
            if forced is not None:
                assert may_intervene, "the engine would not have waited for the token before"
                wanted.clear()
            token_ids.append(wanted.pop(0) if forced is None else forced)
            may_intervene = budget.may_intervene(1)
            budget.advance(token_ids[-1])
    return tokenizer.decode(token_ids), budget


def parse(name, prompt, text):
    names = {"reasoning_parser": name, "tool_parser": None}
    parser = parser_factory(**names, prompt=prompt, tools=[], tool_choice="none")()
    pieces = parser.push(text) + parser.finish()
    kinds = "reasoning", "content"
    return tuple("".join(x.text for x in pieces if x.kind == kind) for kind in kinds)


@each_format
@each_vocabulary
@each_opener
def test_the_reasoning_has_exactly_its_budget(name, has_markers, prompt_opens):
    opening, closing, lead = FORMATS[name]
    prompt, start = (TURN + opening, "") if prompt_opens else (TURN, opening)
    if name in THOUGHT_TAGS:
        prompt = prompt.replace(TURN, "assistant\n")
    for num_tokens in (0, 1, 2, 7, 29, 30, 31, 33, 1000):
        parts = start + THOUGHT + closing, lead + "answer " * 9
        text, _ = play(name, has_markers, num_tokens, prompt, *parts)
        assert text == start + THOUGHT[:num_tokens] + closing + parts[1]
        assert parse(name, prompt, text) == (THOUGHT[:num_tokens], "answer " * 9)


@each_vocabulary
@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("qwen3", "assistant\n", "I use <think> as a tag"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", "<think> is a tag"),
        ("qwen3", "user: <think> is a tag<|im_end|>\nassistant\n", "It is"),
        ("gemma4", "model\n<|channel>thought\n<channel|>", "An answer"),
        ("openai_gptoss", TURN, FINAL + "analysis"),
        (
            "openai_gptoss",
            TURN,
            "<|channel|>analysis to=functions.f <|constrain|>json<|message|>{}",
        ),
        ("openai_gptoss", TURN, " to=functions.f<|channel|>analysis<|message|>{}"),
    ],
)
def test_an_answer_or_a_call_is_left_alone(name, prompt, text, has_markers):
    assert play(name, has_markers, 0, prompt, text)[0] == text


@each_vocabulary
def test_later_thoughts_share_the_budget(has_markers):
    first = ANALYSIS + "ab" + NEXT
    budget = 4 if has_markers else 4 + len("<|end|")  # a tag counts until it is whole
    text, _ = play("openai_gptoss", has_markers, budget, TURN, first + ANALYSIS + THOUGHT, "yes")
    assert text == first + ANALYSIS + "12" + NEXT + FINAL + "yes"
    text, budget = play("gemma4", has_markers, 1, "", "<|channel>12", "A<|channel>34", "B")
    assert text == "<|channel>1<channel|>A<|channel><channel|>B"
    assert budget.banned_id == tokenizer_of(has_markers).added_token_id("<|channel>")


def test_a_tag_that_the_model_cannot_write_is_refused():
    with pytest.raises(InvalidArgumentError, match="no tokens for '</think>'"):
        ThoughtFormat("qwen3", tokenizer_of(True), TOKENIZER.get_vocab_size())


@pytest.fixture(scope="module", params=[True, False], ids=["single", "spelt"])
def llm(request, tmp_path_factory):
    """A random Qwen3, which never closes a thought by itself."""
    folder = tmp_path_factory.mktemp("thinker")
    make_variant("qwen3").save_pretrained(folder)
    save_tokenizer(folder)
    backend_of_vocabulary(request.param).save(str(folder / "tokenizer.json"))
    with small_engine(folder, max_num_batched_tokens=16, max_num_seqs=4) as llm:
        yield llm
        assert_nothing_held(llm)


def in_digits(budget, **fields):
    defaults = {"seed": 0, "max_tokens": 50, "skip_special_tokens": False}
    digits = byte_ids("0123456789")
    return SamplingParams(
        allowed_token_ids=digits, thinking_token_budget=budget, **defaults | fields
    )


@pytest.mark.slow
def test_each_sample_closes_its_thought_at_the_budget_and_goes_on(llm):
    budgets = [0, 1, 2, 17, -1]
    as_ids = {"prompt_token_ids": handle_of(llm).inputs.encode("<think>\n", True)}
    outputs = generate(
        llm, ["<think>\n", as_ids] * 2 + [as_ids], [in_digits(x, n=2) for x in budgets]
    )
    for budget, output in zip(budgets, outputs, strict=True):
        pattern = rf"\d{{{budget}}}</think>\d+" if budget >= 0 else r"\d{50}"
        assert all(re.fullmatch(pattern, sample.text) for sample in output.outputs)


@pytest.mark.slow
def test_logprobs_are_the_models_own_and_earlier_tokens_are_unchanged(llm):
    params = [greedy(20, thinking_token_budget=x, ignore_eos=True) for x in (5, None)]
    limited, free = generate(llm, ["<think>"] * 2, params)
    closing = handle_of(llm).inputs.encode("</think>", False)
    assert tokens_of([limited])[0][: 5 + len(closing)] == tokens_of([free])[0][:5] + closing
    reference = make_variant("qwen3")
    assert_matches([limited], lambda x: reference_logprobs(reference, x), is_greedy=False)


@pytest.mark.slow
def test_preemption_and_sleep_change_nothing_and_nothing_compiles(llm, caplog):
    params = in_digits(20, n=4, max_tokens=60, bad_words=["11"])
    llm.warm_up()
    with assert_nothing_compiles(caplog):
        expected = tokens_of(generate(llm, "<think>", params))
        with squeezed(llm):
            assert tokens_of(generate(llm, "<think>", params)) == expected
        handle = handle_of(llm)
        changes = lambda: handle.sleep(1, "keep"), lambda: handle.wake_up(None)
        for num_steps in (21, 24):  # as the budget ends, and within a tag of several tokens
            with interrupted(llm, "<think>", params, num_steps, *changes) as (outputs, *_):
                assert tokens_of(outputs.result()) == expected


def told(name, prompt, params):
    return ReasoningParams(
        **vars(params), find_answer=answer_finder(name, prompt), reasoning_format=name
    )


@pytest.mark.slow
def test_stop_strings_and_min_tokens_apply_to_the_answer(llm):
    params = in_digits(6, stop=list("0123456789<"), include_stop_str_in_output=True)
    [sample] = generate(llm, "<|channel>", told("gemma4", "<|channel>", params))[0].outputs
    assert re.fullmatch(r"\d{6}<channel\|>\d", sample.text)
    eager = {"min_tokens": 20, "logit_bias": {ids("</s>")[0]: 100}, "skip_special_tokens": False}
    [sample] = generate(llm, "<think>", greedy(30, thinking_token_budget=0, **eager))[0].outputs
    assert (sample.text[:8], len(sample.token_ids), sample.finish_reason) == (
        "</think>",
        21,
        "stop",
    )


@pytest.mark.slow
@each_format
@each_opener
def test_the_servers_grammar_gets_its_answer_after_the_budget(llm, name, prompt_opens):
    opening, closing, _ = FORMATS[name]
    tokenizer, parsers = handle_of(llm).inputs.tokenizer, Parsers(reasoning=name)
    prompt = opening if prompt_opens and name in THOUGHT_TAGS else TURN
    answer = StructuredOutputsParams(regex="[xy]{5}")
    form = chat_structure.whole_reply(answer, parsers, prompt, tokenizer, [])
    # The grammar leaves it to the model whether to think.
    bias = dict.fromkeys(
        [*byte_ids("a"), tokenizer.encode(opening, False)[0]], 3 + 4 * prompt_opens
    )
    params = SamplingParams(n=8, seed=1, max_tokens=200, structured_outputs=form, logit_bias=bias)
    params = replace(params, thinking_token_budget=9, skip_special_tokens=False)
    lengths = []
    for sample in generate(llm, prompt, told(name, prompt, params))[0].outputs:
        assert sample.finish_reason == "stop"
        assert re.fullmatch("[xy]{5}", parse(name, prompt, sample.text)[1])
        if closing in sample.text:
            assert "\ufffd" not in sample.text  # a character that has begun is finished first
            around = ("" if prompt == opening else opening) + sample.text.partition(closing)[2]
            lengths.append(len(sample.token_ids) - len(tokenizer.encode(around + closing, False)))
    assert lengths
    assert max(lengths) <= 9 + 3


def test_a_form_that_leaves_no_room_to_reason_has_no_budget(llm):
    params = greedy(thinking_token_budget=1, structured_outputs=StructuredOutputsParams(regex=".*"))
    [request] = handle_of(llm).inputs.requests("<think>", params, streams=False, compiles=False)
    assert request.thinking_budget is None
