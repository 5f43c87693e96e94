"""Where chat templates put images and audio, whichever message holds them."""

from functools import partial

import pytest

from jaxllm import InvalidArgumentError
from jaxllm.media.processor import Processor
from jaxllm.text.chat_template import render_chat
from jaxllm.text.media_parts import render_with_media, take_media
from tests.support.conversations import OWN_TEMPLATES
from tests.support.published import PUBLISHED_TEMPLATES
from tests.support.rendering import call, oracle, render

# Like Idefics 3's, which prints nothing of a string.
ONLY_PARTS = """{% for m in messages %}{{ m.role }}:{{ ' ' if m.content[0].type != 'image' }}
{%- for x in m.content %}{{ x.text if x.type == 'text' }}{{ '<image>' if x.type == 'image' }}
{%- endfor %};{% endfor %}"""
TEMPLATES = OWN_TEMPLATES | PUBLISHED_TEMPLATES | {"only_parts": ONLY_PARTS}
# What those that take parts write for an image.
WRITTEN = {
    "only_parts": ("", "<image>", ""),
    "gemma3": ("", "<start_of_image>", ""),
    "devstral_2507_unsloth": ("", "[IMG]", ""),
    **dict.fromkeys(("gemma4", "llama4"), ("", "<|image|>", "")),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_6"), ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
    ),
}


def text(words):
    return {"type": "text", "text": words}


def image(name):
    return {"type": "image_url", "image_url": {"url": name}}


def rendered(name, messages, **variables):
    """The prompt, and the same with each item's URL in braces for its placeholder."""
    before, token, after = WRITTEN.get(name, WRITTEN["only_parts"])
    processor = Processor(placeholder=token, row_token=token, markers=(before, after))
    marked, parts = take_media(messages)
    options = {"add_generation_prompt": True, "continue_final_message": False}
    variables |= {"bos_token": "<s>", "eos_token": "</s>"}
    own = partial(render_chat, TEMPLATES[name], marked, variables=variables, **options)
    pieces = render_with_media(own, [processor] * len(parts))
    return (
        "".join(x if isinstance(x, str) else token for x in pieces),
        "".join(x if isinstance(x, str) else f"{{{parts[x].source}}}" for x in pieces),
    )


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() & TEMPLATES.keys()))
def test_a_users_pictures_are_printed_as_transformers_prints_them(name):
    def chat(part):
        return [
            {"role": "user", "content": [part("a"), text(" Is this\n"), part("b"), text("that?")]},
            {"role": "assistant", "content": [text("No.")]},
            {"role": "user", "content": [part("c")]},
        ]

    expected = oracle(TEMPLATES[name], chat(lambda _: {"type": "image"}), add_vision_id=True)
    assert rendered(name, chat(image), add_vision_id=True)[0] == expected


@pytest.mark.parametrize("types_placeholder", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_role_keeps_its_pictures_beside_their_text(name, types_placeholder):
    typed = WRITTEN.get(name, WRITTEN["only_parts"])[1] * types_placeholder
    messages = [
        {"role": "system", "content": [text("Rules."), image("logo")]},
        {"role": "user", "content": [text(f"Look{typed}."), image("first")]},
        {"role": "assistant", "tool_calls": [call("shoot", {"at": typed})]},
        {"role": "tool", "tool_call_id": "shoot", "content": [text("Shot."), image("screen")]},
        {"role": "assistant", "content": [text("Drawn."), image("own")]},
        {"role": "user", "content": [text("Again."), image("last")]},
    ]
    _, named = rendered(name, messages)
    marks = ["Rules.", "{logo}", f"Look{typed}.", "{first}", "Shot.", "{screen}"]
    marks += ["Drawn.", "{own}", "Again.", "{last}"]
    assert [named.count(x) for x in marks] == [1] * len(marks)
    places = list(map(named.index, marks))
    assert all(a < b for a, b in zip(places[::2], places[1::2], strict=True))
    assert places[2:-2] == sorted(places[2:-2])


def test_a_template_that_takes_only_parts_prints_plain_text_too():
    assert render(ONLY_PARTS, [{"role": "user", "content": "Hi"}]) == "user: Hi;"


def test_a_picture_that_the_template_drops_is_not_lost_in_silence(monkeypatch):
    monkeypatch.setitem(TEMPLATES, "last", "{{ messages[-1].content }}")
    messages = [{"role": "user", "content": [image("a")]}, {"role": "user", "content": "Well?"}]
    with pytest.raises(InvalidArgumentError, match="drops a message that holds an image"):
        rendered("last", messages)
