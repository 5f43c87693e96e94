"""Takes images and audio out of a conversation, and finds where its chat template puts them.

While messages are fitted to the template, each item is a mark in its message's text. So an item can
stand in any role, and a placeholder that a user typed is never taken for one.
"""

import re
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from jaxllm.errors import InvalidArgumentError
from jaxllm.media.fetching import decode_base64
from jaxllm.media.processor import Processor
from jaxllm.text.messages import Conversation, Message, is_reasoning, part_text

# vLLM's and OpenAI's types of part, and then transformers'.
_MODALITIES = {
    **dict.fromkeys(("image_url", "input_image", "image_pil", "image"), "image"),
    **dict.fromkeys(("audio_url", "input_audio", "audio"), "audio"),
}
_UNSUPPORTED = {
    **dict.fromkeys(("video_url", "input_video", "video"), "video"),
    **{f"{name}_embeds": f"{name}_embeds" for name in ("image", "audio", "video", "prompt")},
}
_MARK = f"item{secrets.token_hex(12)}n"  # letters and digits pass any filter of a template
_MARKS = re.compile(rf"{_MARK}(\d+)n")

Pieces = list[str | int]  # a prompt: text, and the numbers of items in turn


class MediaPart(NamedTuple):
    modality: str
    source: Any  # a URL, or what a decoder takes


def has_media(conversation: Any) -> bool:
    return isinstance(conversation, list | tuple) and any(map(_holds_media, conversation))


def take_media(conversation: Conversation) -> tuple[Conversation, list[MediaPart]]:
    """The conversation with marks in place of its items, and those."""
    items: list[MediaPart] = []

    def marked(message: Mapping[str, Any]) -> Mapping[str, Any]:
        text, separator = "", ""
        for part in message["content"]:
            if kind := _media_type(part):
                text, separator = f"{text}{_MARK}{len(items)}n", ""
                items.append(_read_part(kind, part))
            elif not is_reasoning(part):
                text, separator = text + separator + part_text(part), "\n"
        return {**message, "content": [*filter(is_reasoning, message["content"]), text]}

    return [marked(x) if _holds_media(x) else x for x in conversation], items


def render_with_media(render: Callable[..., str], processors: list[Processor]) -> Pieces:
    """`render` takes the `reshape` of `render_chat`, and each item has an entry in `processors`.

    A template may print more around a part than its placeholder, so it gets parts where it can.
    """
    with_marks = render()
    order = list(map(int, _MARKS.findall(with_marks)))
    if lost := set(range(len(processors))).difference(order):
        kind = processors[min(lost)].modality
        raise InvalidArgumentError(f"the chat template drops a message that holds an {kind} part")
    if not any(x.placeholder in with_marks for x in processors):
        for roles in (("user", "tool"), ("user",)):
            with suppress(InvalidArgumentError):
                text = render(reshape=partial(_with_parts, processors, roles))
                if pieces := _pieces(text, order, processors):
                    return pieces
    return _pieces(with_marks, [], processors)


def _holds_media(message: Any) -> bool:
    content = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(content, list | tuple) and any(map(_media_type, content))


def _media_type(part: Any) -> str | None:
    """As in vLLM, a part without a type is known by its key."""
    if not isinstance(part, Mapping):
        return None
    names = [part["type"]] if part.get("type") else part
    known = (x for x in names if isinstance(x, str) and (x in _MODALITIES or x in _UNSUPPORTED))
    return next(known, None)


def _read_part(kind: str, part: Mapping[str, Any]) -> MediaPart:
    if kind in _UNSUPPORTED:
        raise InvalidArgumentError(
            f"{_UNSUPPORTED[kind]} is not supported; a message may hold text, images and audio"
        )
    key = "image_url" if kind == "input_image" else kind
    source = part.get(key, part.get("url"))
    if isinstance(source, Mapping):
        source = source.get("data" if kind == "input_audio" else "url")
    if source is None:
        hint = "; a uuid cannot stand for it" if "uuid" in part else ""
        raise InvalidArgumentError(f"a message's {kind} part needs its data in {key!r}{hint}")
    if kind == "input_audio" and isinstance(source, str) and not source.startswith("data:"):
        source = decode_base64(source)
    return MediaPart(_MODALITIES[kind], source)


def _with_parts(
    processors: list[Processor], roles: Collection[str], messages: list[Message]
) -> list[Message]:
    def parts(text: str) -> list[dict[str, str]]:
        return [
            {"type": processors[int(x)].modality} if index % 2 else {"type": "text", "text": x}
            for index, x in enumerate(_MARKS.split(text))
            if x
        ]

    return [
        x | {"content": parts(x["content"])} if x["role"] in roles and _MARK in x["content"] else x
        for x in messages
    ]


def _pieces(text: str, order: list[int], processors: list[Processor]) -> Pieces:
    """Items in `order` whose marks are gone take its placeholders. Empty unless those match."""
    marked, waiting = set(map(int, _MARKS.findall(text))), defaultdict[str, deque[int]](deque)
    for number in order:
        if number not in marked:
            waiting[processors[number].placeholder].append(number)
    if any(text.count(x.placeholder) != len(waiting[x.placeholder]) for x in processors if order):
        return []
    pieces: Pieces = []
    end = 0
    for found in re.finditer("|".join([_MARKS.pattern, *map(re.escape, waiting)]), text):
        number = int(found[1]) if found[1] else waiting[found[0]].popleft()
        before, after = processors[number].markers if found[1] else ("", "")
        pieces += [text[end : found.start()] + before, number, after]
        end = found.end()
    return [*pieces, text[end:]]
