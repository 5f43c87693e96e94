"""What the grammars of schemas and of whole replies allow, with no model."""

import json

import jsonschema
import numpy as np
import pytest
import tokenizers

from jaxllm import InvalidArgumentError, StructuredOutputsParams
from jaxllm.models.decoder import Parsers
from jaxllm.server import chat_structure
from jaxllm.server.chat_structure import Function
from jaxllm.text import grammar
from jaxllm.text.tokenizer import Tokenizer
from tests.support.parsing import ANALYSIS, FINAL, TO_F, hermes, parse, xml
from tests.support.scripted import TOKENIZER
from tests.support.tool_schemas import MODELS, SCHEMAS

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"),
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>", "<|python_start|>"),
    *("<|python_end|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
]
EOS = TOKENIZER.token_to_id("</s>")


class Vocabulary:
    def __init__(self, special=(), plain=(), num_more_rows=0):
        backend = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
        backend.add_special_tokens(list(special))
        backend.add_tokens(list(plain))
        self.tokenizer = Tokenizer(json.loads(backend.to_str()), {})
        self.size = backend.get_vocab_size() + num_more_rows
        self.compiler = grammar.GrammarCompiler(self.tokenizer, self.size, [EOS])

    def allowed(self, state):
        row = np.zeros(-(-self.size // 32), np.int32)
        state.fill_mask(row)
        return np.unpackbits(row.view(np.uint8), bitorder="little")

    def accepts(self, form, text):
        state = self.compiler.compile(form)
        for token_id in self.tokenizer.encode(text, False):
            if not self.allowed(state)[token_id]:
                return False
            state.advance(token_id)
        return bool(self.allowed(state)[EOS])

    def draw(self, form, seed):
        """A random walk that likes to close what is open."""
        state, rng, token_ids = self.compiler.compile(form), np.random.default_rng(seed), []
        while not token_ids or state.advance(token_ids[-1]):
            weights = self.allowed(state).astype(float)
            weights[self.tokenizer.encode('"]}', False)] *= 20
            token_ids.append(int(rng.choice(len(weights), p=weights / weights.sum())))
        assert state.error is None
        return self.tokenizer.decode(token_ids).removesuffix("</s>")


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


@pytest.fixture
def no_trial(monkeypatch):
    """It costs a process for each grammar, and these are known to be harmless."""
    monkeypatch.setattr(grammar, "_survives_trial", lambda lark: True)


def forced(schema):
    functions = [Function(name="other"), Function(name="plan", parameters=schema)]
    return StructuredOutputsParams(json=chat_structure.calls_schema(functions, False))


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.usefixtures("no_trial")
def test_schemas_of_pydantic_and_zod_give_values_that_their_owners_accept(vocabulary, name):
    schema = SCHEMAS[name]
    named = chat_structure.arguments_schema(Function(name="plan", parameters=schema))
    for seed in range(4):
        text = vocabulary.draw(StructuredOutputsParams(json=named if seed else schema), seed)
        assert vocabulary.accepts(forced(schema), f'[{{"name": "plan", "parameters": {text}}}]')
        if name in MODELS:
            MODELS[name].model_validate_json(text)
        else:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.usefixtures("no_trial")
def test_what_is_relaxed_is_logged_by_tool_and_field(vocabulary, caplog):
    fields = {"tags": {"uniqueItems": True}, "a\nb": {"items": {"pattern": r"(a)\1"}}}
    fields |= {"kept": {"pattern": r"[(?=]\\1"}, "format": {"format": "uuid4"}}
    vocabulary.compiler.compile(forced({"properties": fields}))
    assert caplog.messages == [
        "a structured output will not enforce uniqueItems of field 'tags' in tool 'plan'; "
        "pattern of field 'a\\nb' in tool 'plan'"
    ]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"type": "dog"}, "Invalid type: dog"),
        ({"pattern": "(a"}, "unclosed group"),
        ({"$ref": "#/none"}, "does not exist"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
    ],
)
def test_a_wrong_schema_is_refused_by_tool_and_field(vocabulary, bad, cause):
    inner = {"type": "object", "properties": {"fine": {}, "b": bad}, "required": ["b"]}
    schema = {"properties": {"a": {"$ref": "#/$defs/A"}}, "required": ["a"], "$defs": {"A": inner}}
    function = Function(name="plan", parameters=schema)
    form = StructuredOutputsParams(json=chat_structure.calls_schema([function], True))
    formats = Parsers(reasoning="qwen3")
    form = chat_structure.whole_reply(form, formats, "", vocabulary.tokenizer, [])
    with pytest.raises(InvalidArgumentError, match=rf"field 'a\.b' in tool 'plan': .*{cause}"):
        vocabulary.compiler.compile(form)


def test_references_do_not_multiply_a_schemas_size():
    fields = {f"f{i}": {"propertyNames": {"$ref": "#/$defs/keys"}} for i in range(3000)}
    schema = {"properties": fields, "$defs": {"keys": {"enum": list(map(str, range(3000)))}}}
    assert len(grammar.lark_rule(StructuredOutputsParams(json=schema))) < 10**7


@pytest.mark.parametrize(
    ("prompt", "thoughts"),
    [
        ("<|turn>model\n", ["", "<|channel>thought\nHm.<channel|>"]),
        ("<tool_response|><|channel>thought\n", ["Hm.<channel|>"]),
        ("<|turn>model\n<|channel>thought\n<channel|>", [""]),
    ],
)
@pytest.mark.usefixtures("no_trial")
def test_a_call_is_forced_after_gemmas_thought(prompt, thoughts):
    vocabulary, formats = Vocabulary(special=MARKERS), Parsers(reasoning="gemma4")
    form = chat_structure.whole_reply(forced(None), formats, prompt, vocabulary.tokenizer, [])
    for thought in thoughts:
        text = thought + '[{"name": "plan", "parameters": {}}]'
        assert vocabulary.accepts(form, text)
        assert not vocabulary.accepts(form, thought + "Hello")
        found = parse(text, None, "gemma4", prompt=prompt, tool_choice="required")
        assert found == ("Hm." * bool(thought), "", [("plan", "{}")])


def test_a_regexs_error_says_its_cause(vocabulary):
    with pytest.raises(InvalidArgumentError, match=r"look-around.* is not supported"):
        vocabulary.compiler.compile(StructuredOutputsParams(regex="(?=a)b"))


@pytest.mark.parametrize(
    ("parsers", "thought", "calls"),
    [
        (("hermes", None), "", [hermes('{"a": 1}'), hermes("{}") + "\n" + hermes("{}")]),
        (("qwen3_xml", "qwen3"), "<think>Hm.</think>\n\n", [xml(text="a") + "\n" + xml()]),
        (
            ("mistral", None),
            "",
            ["[TOOL_CALLS]f[ARGS]{}" * 2, '[TOOL_CALLS][{"name": "f", "arguments": {}}]'],
        ),
        (
            ("llama4_pythonic", None),
            "",
            ["<|python_start|>[f(a=1)]<|python_end|>", "[f()]", '{"name": "f", "parameters": {}}'],
        ),
        (
            ("openai", None),
            ANALYSIS,
            [TO_F + "{}", " to=functions.f<|channel|>commentary json<|message|>{}"],
        ),
        (
            ("gemma4", "gemma4"),
            "<|channel>thought\nHm.<channel|>",
            ['<|tool_call>call:f{a:<|"|>b<|"|>,c:<|"|><|"|>}<tool_call|>' * 2],
        ),
    ],
    ids=["hermes", "xml", "mistral", "llama", "openai", "gemma4"],
)
@pytest.mark.parametrize("kind", ["special", "plain", None])
@pytest.mark.usefixtures("no_trial")
def test_with_tools_on_auto_a_reply_is_calls_or_the_form(kind, parsers, thought, calls):
    vocabulary = Vocabulary(**{kind: MARKERS} if kind else {})
    formats = Parsers(*reversed(parsers))
    schema = {"properties": {"n": {"type": "null"}}, "required": ["n"], "items": {"const": False}}
    form, names = StructuredOutputsParams(json=schema), ["f", "get-time"]
    form = chat_structure.whole_reply(form, formats, "", vocabulary.tokenizer, names)
    start = thought + FINAL * (parsers[0] == "openai")
    for answer in ('{"n": null}', "[false]"):
        assert vocabulary.accepts(form, start + answer)
        assert parse(start + answer, *parsers)[1:] == (answer, [])
    for answer in ("Hello", '{"n": 1}'):
        assert not vocabulary.accepts(form, start + answer)
    for text in calls:
        assert vocabulary.accepts(form, thought + text)
        _, content, found = parse(thought + text, *parsers)
        assert (content, found[0][0]) == ("", "f")


@pytest.mark.parametrize("num_more_rows", [-12, -1, 40])
def test_a_model_may_have_fewer_or_more_rows_than_its_tokenizer_has_tokens(num_more_rows):
    vocabulary = Vocabulary(plain=["yes!"], num_more_rows=num_more_rows)
    if num_more_rows < -1:  # that cuts into the vocabulary proper
        vocabulary.compiler = grammar.GrammarCompiler(vocabulary.tokenizer, vocabulary.size, [0])
    state = vocabulary.compiler.compile(StructuredOutputsParams(regex="(?s).+"))
    largest = np.flatnonzero(vocabulary.allowed(state)).max()
    assert largest < vocabulary.size
    assert vocabulary.tokenizer.has_token(largest)
    assert vocabulary.draw(StructuredOutputsParams(choice=["yes, hello"]), 0) == "yes, hello"


def test_a_form_is_compiled_once_and_each_request_starts_afresh(vocabulary):
    first, second = (vocabulary.compiler.compile(StructuredOutputsParams(regex="ab")) for _ in "12")
    assert first._matcher is second._matcher
    first.advance(TOKENIZER.token_to_id("a"))
    assert np.flatnonzero(vocabulary.allowed(second)).tolist() == [TOKENIZER.token_to_id("a")]


@pytest.mark.parametrize(
    ("n", "mask_ms", "fails"), [(4, 15, False), (200, 2, False), (200, 15, True)]
)
def test_many_samples_do_not_multiply_the_time_for_slow_masks(
    vocabulary, monkeypatch, n, mask_ms, fails
):
    request = vocabulary.compiler.compile(StructuredOutputsParams(regex="a*"))
    samples, now = [request.fork() for _ in range(n)], [0.0]
    tick = [0.0]

    def clock():
        now[0] += tick[0]
        return now[0]

    monkeypatch.setattr(grammar.time, "thread_time", clock)
    for _ in range(20):
        tick[0] = mask_ms / 1000
        for sample in samples:
            vocabulary.allowed(sample)
        tick[0] = 0
        for sample in samples:
            sample.advance(TOKENIZER.token_to_id("a"))
    assert bool(request.error) == fails
