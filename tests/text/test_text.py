import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm import InvalidArgumentError
from jaxllm.text.chat_template import render_chat
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.stop_strings import StopFinder, StopStrings
from tests.support.decoders import BYTE_FALLBACK, BYTE_LEVEL, SENTENCEPIECE
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.scripted import TEMPLATE, TOKENIZER, byte_ids

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


def streamed(tokenizer, prompt, token_ids, skip_special=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip_special)
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


def runs_of(*choices):
    return st.lists(st.one_of(*choices), max_size=30).map(lambda runs: [i for r in runs for i in r])


@seeded
@given(
    runs_of(st.characters(codec="utf-8").map(byte_ids), st.lists(st.integers(0, 299), max_size=9)),
    st.text(max_size=3),
    st.booleans(),
)
def test_any_bytes_stream_to_what_one_decode_gives(token_ids, prompt, skip_special):
    expected = TOKENIZER.decode(token_ids, skip_special_tokens=skip_special)
    assert streamed(BYTE_LEVEL, byte_ids(prompt), token_ids, skip_special) == expected


@seeded
@given(
    runs_of(
        st.sampled_from("\n é中😀").map(lambda character: list(character.encode())),
        st.lists(st.integers(256, 261), max_size=3),
    ),
    st.sampled_from([[257], [257, 261], list("😀中".encode())]),
)
def test_sentencepiece_keeps_its_spaces(token_ids, prompt):
    expected = SENTENCEPIECE.decode(prompt + token_ids)
    assert SENTENCEPIECE.decode(prompt) + streamed(BYTE_FALLBACK, prompt, token_ids) == expected


def test_a_sentencepiece_token_keeps_its_space_beside_its_logprob():
    text_of = BYTE_FALLBACK.text_of
    assert [text_of(id_) for id_ in (258, 259, 256, 0xE4, 261)] == [
        " cat",
        "s",
        " ",
        "\ufffd",
        "<s>",
    ]


def test_a_cut_character_does_not_void_the_one_before_it():
    assert streamed(BYTE_FALLBACK, [257], list("中文".encode()[:4])) == "中\ufffd"


def test_endless_invalid_bytes_neither_pile_up_nor_stay_silent():
    detokenizer, [_, stray] = Detokenizer(BYTE_LEVEL, [], True), byte_ids("é")
    assert sum(len(detokenizer.push(stray)) for _ in range(500)) >= 490
    assert len(detokenizer._pending) < 10


@seeded
@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_stop_strings_do_not_depend_on_how_text_is_split(pieces, stops, include):
    text, expected = "".join(pieces), None
    for end in range(len(text), 0, -1):
        if matching := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matching, key=len)
            expected = (text[: end if include else end - len(stop)], stop)
    finder, shown, matched = StopFinder(StopStrings(stops), include), "", None
    for piece in pieces:
        released, matched = finder.push(piece)
        shown += released
        if matched:
            break
    assert (shown + finder.flush(), matched) == (expected or (text, None))


def render(template, messages, add_generation_prompt=True, continue_final_message=False, **more):
    return render_chat(
        template,
        messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        variables={"bos_token": "<s>", "eos_token": "</s>", "tools": None, **more},
    )


CONVERSATION = [
    {"role": "system", "content": "Be <brief> & {{ kind }}."},
    {"role": "user", "content": "héllo"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "{% endfor %} "},
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "In °C, <b>now</b>",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where"}},
                "required": ["city"],
            },
        },
    }
]
OWN_TEMPLATE = """{{ tools | tojson(indent=2) }}
{% for m in messages %}
  {% if loop.index > 9 %}{% break %}{% endif %}
  {% generation %}{{ m.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}"""


@pytest.mark.parametrize(
    "options",
    [{}, {"tools": TOOLS}, {"add_generation_prompt": False, "continue_final_message": True}],
    ids=["plain", "tools", "continued"],
)
@pytest.mark.parametrize(
    "template",
    [TEMPLATE, OWN_TEMPLATE, *PUBLISHED_TEMPLATES.values()],
    ids=["simple", "tags", *PUBLISHED_TEMPLATES],
)
def test_templates_render_as_in_transformers(template, options):
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_object=TOKENIZER, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    options = {"add_generation_prompt": True} | options
    expected = oracle.apply_chat_template(CONVERSATION, tokenize=False, **options)
    assert render(template, CONVERSATION, **options) == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_one_text_part_is_the_same_as_a_string(role):
    as_part = render(TEMPLATE, [{"role": role, "content": [{"type": "text", "text": "hi"}]}])
    assert as_part == f"<s>[{role}]hi<eot>[assistant]"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% for %}", "line 2"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_a_clear_error(template, message):
    with pytest.raises(InvalidArgumentError, match=message):
        render(template, CONVERSATION)


def test_tool_call_arguments_reach_the_template_as_an_object():
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(template, [{"role": "assistant", "tool_calls": [call]}]) == '{"a": 1}'
