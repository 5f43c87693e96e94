"""Structured outputs from a random model, which would never keep to a form by itself."""

import json
import re

import jsonschema
import pytest

from jaxllm import InvalidArgumentError
from tests.support.engine import squeezed
from tests.support.helpers import generate, greedy, shaped, tokens_of
from tests.support.scripted import TOKENIZER

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
    },
    "required": ["name", "pets", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "犬", None]}},
}
PATTERN = r"[a-c/]{2,5}-\d\d( once| upon)?"
CHOICES = ["yes", "yes, but", 'a "quote"\n', "😀"]
CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(5000)}
CHAIN["d5000"] = {}


@pytest.fixture
def llm(shared_llm):
    return shared_llm


def texts(output):
    assert {sample.finish_reason for sample in output.outputs} == {"stop"}
    return [sample.text for sample in output.outputs]


def test_each_form_in_one_batch_leaves_its_neighbour_alone(llm):
    penalised = {"repetition_penalty": 1.3, "top_k": 9, "min_tokens": 50}
    params = [
        shaped(json=SCHEMA),
        shaped(penalised, regex=PATTERN),
        shaped({"n": 30, "ignore_eos": True}, choice=CHOICES),
        shaped(grammar='start: "(" start? ")"'),
        greedy(40),
    ]
    objects, matches, choices, brackets, free = generate(llm, ["a"] * 5, params)
    for text in texts(objects):
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(PATTERN, text) for text in texts(matches))
    assert len(set(texts(choices))) > 1 and set(texts(choices)) <= set(CHOICES)  # noqa: PT018
    assert all(text == "".join(sorted(text)) for text in texts(brackets))
    assert tokens_of([free]) == tokens_of(generate(llm, "a", greedy(40)))


def test_wide_forms(llm):
    labels = [f"label {number}" for number in range(5000)]
    optional = {"properties": {name: {"const": 1} for name in labels[:600]}, "type": "object"}
    short = {"logit_bias": {TOKENIZER.token_to_id("}"): 100}}
    chosen, objects = generate(
        llm, ["a"] * 2, [shaped(choice=labels), shaped(short, json=optional)]
    )
    assert set(texts(chosen)) <= set(labels)
    assert set(texts(objects)) == {"{}"}


@pytest.mark.slow
def test_a_slow_grammar_fails_only_its_own_request(llm):
    long = {"n": 1, "max_tokens": 400, "min_tokens": 400}
    slow = shaped(long, grammar="start: e\ne: e e | /./ | e e e")
    ambiguous, free = generate(llm, ["a"] * 2, [slow, greedy(40)])
    assert "cannot go on" in ambiguous.outputs[0].stop_reason
    assert free.outputs[0].finish_reason == "length"


def test_preemption_does_not_change_the_draws(llm):
    params = shaped(regex="[a-z]{60}")
    expected = tokens_of(generate(llm, "abc" * 6, params))
    with squeezed(llm):
        assert tokens_of(generate(llm, "abc" * 6, params)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"choice": []}, "a list of strings"),
        ({"choice": "abc"}, "a list of strings"),
        ({"regex": "(a"}, "structured_outputs"),
        ({"regex": "a" * 2**21}, "at most"),
        ({"json": "{"}, "structured_outputs"),
        ({"json": "[1]"}, "must be an object"),
        ({"json": {"type": "dog"}}, "dog"),
        ({"json": {"$ref": "https://example.invalid/schema"}}, "example.invalid"),
        ({"json": {"const": float("nan")}}, "not JSON"),
        ({"choice": ["\ud800"]}, "structured_outputs"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": 'root ::= "a"'}, "GBNF"),
        ({"json": {"$ref": "#/$defs/d0", "$defs": CHAIN}}, "too deeply nested"),
        ({"regex": "a?" * 100_000}, "too large"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_form_is_refused(llm, form, message):
    with pytest.raises(InvalidArgumentError, match=message):
        generate(llm, "a", shaped(**form))
