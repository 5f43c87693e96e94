"""The pictures and sounds of one request, from any protocol's parts to those that a chat takes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.media.downloads import is_remote
from jaxllm.server.history import Piece, refuse_part
from jaxllm.text.messages import REASONING_PART_TYPES, TEXT_PART_TYPES

_MODALITIES = {
    **dict.fromkeys(("image_url", "input_image", "image"), "image"),
    **dict.fromkeys(("audio_url", "input_audio"), "audio"),
}
_NO_FILES = "documents are not supported; send their text, or their pages as images"
_UNSUPPORTED = {
    **dict.fromkeys(("video_url", "input_video", "video"), "video is not supported"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), _NO_FILES),
}
_TEXT_TYPES = (*TEXT_PART_TYPES, *REASONING_PART_TYPES)


class _Item(NamedTuple):
    modality: str
    part: dict[str, Any]  # which a message holds, and which is changed in place
    kind: str  # as the client named it
    is_in_result: bool


class Attachments:
    """What a tool's result holds and the model cannot be shown becomes a note, and not an error.

    An agent would send it again with every turn, and so could never go on.
    """

    def __init__(self, inputs: InputProcessor) -> None:
        self._media, self._items = inputs.media, list[_Item]()

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, part: dict[str, Any], where: str, role: Any) -> Piece:
        """For any part that is not text. The role of a result is "tool"."""
        kind, is_in_result = _kind_of(part), role in ("tool", "function")
        if not (modality := _MODALITIES.get(kind)):
            problem = note = _UNSUPPORTED.get(kind, "this type is not supported")
        elif problem := self._media.obstacle(modality) or "":
            sees = modality != "image" and not self._media.obstacle("image")
            note = "this model cannot hear" if sees else "this model reads only text"
        elif role == "assistant":
            problem = note = "the assistant's own turns hold only text"
        elif url := _url_of(part, kind, where):
            own = {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
            self._items.append(_Item(modality, own, kind, is_in_result))
            return own
        else:
            problem = note = "file ids are not supported; send the file itself"
        if is_in_result:
            return _note(kind, note)
        refuse_part(where, f"a part of type {kind!r:.40} cannot be read: {problem}")

    def in_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """For those of chat completions. No part of a client's but text reaches the engine."""
        return [self._in_message(x, f"messages.{index}") for index, x in enumerate(messages)]

    def fit_limits(self) -> None:
        """Over the limit for one prompt, the oldest in tools' results make way."""
        counts, kept = Counter(item.modality for item in self._items), []
        for item in self._items:
            if item.is_in_result and counts[item.modality] > self._media.limit(item.modality):
                counts[item.modality] -= 1
                item.part.clear()
                item.part.update(type="text", text=_note(item.kind, "newer ones took its place"))
            else:
                kept.append(item)
        if kept:
            self._media.check_counts(+counts)
        self._items = kept

    def remote_urls(self) -> list[str]:
        return [source["url"] for source in self._sources() if is_remote(source["url"])]

    def fill(self, downloads: dict[str, bytes]) -> None:
        for source in self._sources():
            if is_remote(source["url"]):
                source["url"] = downloads[source["url"]]

    def _sources(self) -> Iterable[dict[str, Any]]:
        return (item.part[item.part["type"]] for item in self._items)

    def _in_message(self, message: dict[str, Any], where: str) -> dict[str, Any]:
        if not isinstance(content := message.get("content"), list):
            return message
        parts = list(content)
        for index, part in enumerate(parts):
            if isinstance(part, dict) and (kind := _kind_of(part)) in _TEXT_TYPES:
                parts[index] = part | {"type": kind}
            elif isinstance(part, dict):
                parts[index] = self.add(part, f"{where}.content.{index}", message.get("role"))
        return message | {"content": parts}


def _kind_of(part: dict[str, Any]) -> str:
    """vLLM lets the type be left out, where a key tells it."""
    if isinstance(kind := part.get("type"), str):
        return kind
    keys = (*_MODALITIES, *_UNSUPPORTED, "text") if kind is None else ()
    return next((key for key in keys if key in part), "none")


def _url_of(part: dict[str, Any], kind: str, where: str) -> str | None:
    """None if it names a file that was uploaded to its vendor."""
    key = {"input_image": "image_url", "image": "source"}.get(kind, kind)
    match part.get(key):
        case str(url) | {"url": str(url)} if url and kind != "input_audio":
            return url
        case {"data": str(data)} if data:
            return data if data.startswith("data:") else f"data:;base64,{data}"
        case given if part.get("file_id") or (isinstance(given, dict) and given.get("file_id")):
            return None
    refuse_part(where, f"a part of type {kind!r} needs a URL or data in base64 under {key!r}")


def _note(kind: str, reason: str) -> str:
    return f"[{kind:.40} left out: {reason}]"
