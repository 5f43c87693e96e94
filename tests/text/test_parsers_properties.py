"""Generated text: any split gives the same result, and whole calls come back as written."""

import json
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parsing import (
    ASSISTANT,
    CLOSED,
    FRAGMENTS,
    OPEN,
    WRITERS,
    parse_pieces,
    parts_of,
)

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)

TEXT = st.text(" \n\0\"'\\{}[](),=<>aé😀", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


def refuse_constant(word):
    raise AssertionError(f"{word} is not JSON")


@pytest.mark.parametrize("parser", WRITERS)
@seeded
@given(random=st.randoms(use_true_random=True))
def test_damaged_text_is_parsed_alike_however_it_is_split(parser, random):
    for _ in range(5):
        text = random.choice(["", "<think>\na\n</think>\n\n"]) + WRITERS[parser](["a\n", {}]) * 2
        for _ in range(random.randrange(6)):
            at = random.choice([0, random.randint(0, len(text))])
            text = text[:at] + random.choice(FRAGMENTS) + text[at + random.choice([0, 1, 9, 999]) :]
        options = {
            "reasoning_parser": random.choice([None, "qwen3"]),
            "prompt": random.choice([ASSISTANT, ASSISTANT, OPEN, CLOSED]),
            "tool_choice": random.choice(["auto"] * 4 + ["none", "named", "required"]),
        }
        cuts = [0, *sorted(random.choices(range(len(text) + 1), k=8)), len(text)]
        parts, whole = parts_of([text], parser, **options), parse_pieces([text], parser, **options)
        assert parts_of(text, parser, **options) == parts
        assert parts_of([text[a:b] for a, b in pairwise(cuts)], parser, **options) == parts
        keeps_markers = parser in ("hermes", "qwen3_xml", "mistral")
        if keeps_markers and not whole[2] and not options["reasoning_parser"]:
            assert whole[1].strip() == text.replace("\udc00", "\ufffd").strip()


@pytest.mark.parametrize("parser", [name for name in WRITERS if name != "openai"])
def test_a_word_put_anywhere_in_a_call_is_not_lost(parser):
    """gpt-oss's headers are left out, since they hold words that mean nothing to a client."""
    text = WRITERS[parser](["a", {"b": 1}])
    for word, at in product(["Ж", '"Ж"', ", Ж"], range(len(text) + 1)):
        assert "Ж" in str(parse_pieces([text[:at] + word + text[at:]], parser)), (word, at)


@seeded
@given(value=st.lists(VALUES, max_size=3))
def test_any_value_comes_back(value):
    for parser, write in WRITERS.items():
        _, content, [(name, arguments)] = parse_pieces(write(value), parser)
        assert (content, name) == ("", "f")
        assert json.loads(arguments, parse_constant=refuse_constant) == {"items": value}
