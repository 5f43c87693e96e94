"""Arranges tool calls and their results in the way that a chat template can print them."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping
from itertools import groupby
from typing import Any

from jaxllm.text.messages import REASONING_KEYS, Message
from jaxllm.text.template_probe import CallStyle, Probe

_SHORT_ID_LENGTH = 9


def kind_of(message: Message) -> str:
    """The letter that stands for the message in the shapes of `template_probe`."""
    if message["role"] == "assistant":
        return "c" if "tool_calls" in message else "a"
    return {"system": "s", "developer": "s", "user": "u", "tool": "t"}.get(message["role"], "x")


def fit_calls(probe: Probe, messages: list[Message]) -> list[Message]:
    if not any(kind_of(message) in "ct" for message in messages):
        return messages
    takes_lone_results = probe.shows("utau") and probe.shows("uatau")
    if not (style := probe.call_style):
        return calls_as_text(messages, keeps_results=takes_lone_results)
    if probe.names_results or not (takes_lone_results and probe.shows("upttau")):
        messages = list(_paired(probe, messages, takes_lone_results and not probe.names_results))
    messages = list(_with_text_shown(probe, messages))
    return messages if style == CallStyle() else [_in_style(x, style) for x in messages]


def calls_as_text(messages: list[Message], keeps_results: bool) -> list[Message]:
    names: dict[str, str] = {}
    written = []
    for message in messages:
        if kind_of(message) == "c":
            names |= _names_by_id(message)
            texts = [message["content"], *map(_call_text, message["tool_calls"])]
            message = _without(message, "tool_calls") | {"content": "\n".join(filter(None, texts))}
        elif kind_of(message) == "t" and not keeps_results:
            message = _result_as_text(message, names)
        written.append(message)
    return written


def _paired(probe: Probe, messages: list[Message], takes_lone_results: bool) -> Iterator[Message]:
    """Puts each result after its own call. One that has no call there becomes a user's text."""
    names: dict[str, str] = {}
    callers: list[Message] = []
    open_id = None  # of the last call, while a late result would still be given its name
    runs = [(kind, list(run)) for kind, run in groupby(messages, kind_of)]
    for kind, run in [*runs, ("", [])]:
        if kind == "c":
            callers = run
            continue
        if callers:
            if not probe.names_results:
                yield from _answered(probe, callers[:-1], [], ())[0]
                callers = callers[-1:]
            arranged, unmatched = _answered(probe, callers, run if kind == "t" else [], names)
            yield from arranged
            for caller in callers:
                names |= _names_by_id(caller)
            open_id, callers = _id(callers[-1]["tool_calls"][-1], "id"), []
            run = unmatched if kind == "t" else run
        open_id = None if kind == "a" else open_id
        for message in run:
            is_open = _id(message, "tool_call_id") == open_id and probe.shows("ucutau")
            stays = kind != "t" or takes_lone_results or is_open
            yield message if stays else _result_as_text(message, names)


def _answered(
    probe: Probe, callers: list[Message], results: list[Message], earlier_ids: Container[str]
) -> tuple[list[Message], list[Message]]:
    """The messages with calls, each followed by its results; and the results that are left."""
    is_parallel = probe.shows("upttau")
    if not is_parallel or (probe.names_results and any(map(_repeats_an_id, callers))):
        callers = [single for caller in callers for single in _one_call_each(caller)]
    groups = [[caller] for caller in callers]
    calls = [(call, group) for group in groups for call in group[0]["tool_calls"]]
    by_id = defaultdict[str, deque[list[Message]]](deque)
    for call, group in calls:
        by_id[_id(call, "id")].append(group)
    claimed = {_id(result, "tool_call_id") for result in results}
    unclaimed = deque((call, group) for call, group in calls if _id(call, "id") not in claimed)
    left = []
    for result in results:
        if owners := by_id.get(call_id := _id(result, "tool_call_id")):
            (owners.popleft() if len(owners) > 1 else owners[0]).append(result)
        elif call_id in earlier_ids:
            left.append(result)
        elif unclaimed:  # without a known id, order decides
            unclaimed.popleft()[1].append(result)
        elif is_parallel:
            groups[-1].append(result)
        else:
            left.append(result)
    return [message for group in groups for message in group], left


def _repeats_an_id(message: Message) -> bool:
    """Calls without ids, as is usual outside OpenAI's API, count as having the same one."""
    calls = message["tool_calls"]
    return len({_id(call, "id") for call in calls}) < len(calls)


def _one_call_each(message: Message) -> list[Message]:
    first, *others = message["tool_calls"]
    rest = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    return [message | {"tool_calls": [first]}, *rest]


def _with_text_shown(probe: Probe, messages: list[Message]) -> Iterator[Message]:
    """Some templates drop the text beside a call: always, or once the turn is over."""
    last = {kind_of(message): index for index, message in enumerate(messages)}
    for index, message in enumerate(messages):
        if kind_of(message) == "c" and message["content"]:
            answer, question = (last.get(kind, -1) > index for kind in "au")
            answer |= question and not probe.allows("t", "u")
            lead = "ubtbt" if probe.allows("t", "c") else "ubt"
            if not probe.shows(lead + "a" * answer + "u" * question):
                yield {"role": "assistant", "content": message["content"]}
                message = message | {"content": ""}
            elif message.get("thinking") and probe.refuses("urt"):
                content = f"{message['thinking']}\n\n{message['content']}"
                message = _without(message, *REASONING_KEYS) | {"content": content}
        yield message


def _in_style(message: Message, style: CallStyle) -> Message:
    if kind_of(message) == "t" and style.has_short_ids:
        return message | {"tool_call_id": _short(_id(message, "tool_call_id"))}
    if kind_of(message) != "c":
        return message
    calls = []
    for call in message["tool_calls"]:
        function = _function(call)
        if style.has_text_arguments:
            function = function | {"arguments": _dumps(function["arguments"])}
        call = {"type": "function", **call, "function": function}
        calls.append(call | {"id": _short(_id(call, "id"))} if style.has_short_ids else call)
    return message | {"tool_calls": calls}


def _short(call_id: str) -> str:
    if len(call_id) == _SHORT_ID_LENGTH:
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]


def _call_text(call: Message) -> str:
    function = _function(call)
    written = _dumps({"name": function["name"], "arguments": function["arguments"]})
    return f"<tool_call>\n{written}\n</tool_call>"


def _result_as_text(message: Message, names: Mapping[str, str]) -> Message:
    name = names.get(_id(message, "tool_call_id")) or message.get("name") or "a tool"
    return {"role": "user", "content": f"Result of {name!s:.256}:\n{message['content']}"}


def _names_by_id(message: Message) -> dict[str, str]:
    calls = message["tool_calls"]
    return {call_id: _function(call)["name"] for call in calls if (call_id := _id(call, "id"))}


def _function(call: Message) -> Message:
    return call.get("function", call)


def _id(fields: Message, key: str) -> str:
    return str(fields.get(key) or "")


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}
