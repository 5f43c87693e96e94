"""Rearranges the messages that a chat template would drop or refuse, and leaves the rest alone.

Nothing moves to an earlier turn, so a longer conversation begins with the same prompt.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile

from jaxllm.errors import InvalidArgumentError
from jaxllm.text.call_fitting import calls_as_text, fit_calls, kind_of
from jaxllm.text.messages import Message
from jaxllm.text.template_probe import ROLES, Probe

_NO_TEXT = "..."  # for templates that refuse an empty message
_LATE_SHAPES = {"u": "u{}au", "t": "uct{}au"}
_EMPTY_SHAPES = {"s": "Su", "u": "Uau", "a": "uAu", "t": "ucTau"}


def fit_messages(probe: Probe, messages: list[Message]) -> list[Message]:
    messages = _opening_joined(probe, [_with_known_role(probe, x) for x in messages])
    if not probe.shows("uau"):  # then it drops messages by design, or needs variables of its own
        return messages
    if any(kind_of(message) == "s" for message in messages):
        messages = _fit_instructions(probe, messages)
    messages = _in_turns(probe, _with_a_user(probe, fit_calls(probe, messages)))
    # Mistral's older templates print the system's text only if the user has the last word.
    ending = {"a": "ua", "c": "uc", "t": "uct"}.get(kind_of(messages[-1]), "u")
    if messages[0]["role"] == "system" and probe.shows(ending) and not probe.shows("s" + ending):
        messages = _in_turns(probe, [messages[0] | {"role": "user"}, *messages[1:]])
    return [_with_text(probe, message) for message in messages]


def as_plain_turns(messages: list[Message]) -> list[Message]:
    """A user and an assistant who take turns, which any template accepts."""
    if any(kind_of(message) == "x" for message in messages):
        return messages
    texts = calls_as_text(messages, keeps_results=False)
    turns = [
        {"role": role, "content": _joined(list(run))["content"] or _NO_TEXT}
        for role, run in groupby(texts, lambda x: "assistant" if kind_of(x) == "a" else "user")
    ]
    return turns if turns[0]["role"] == "user" else [{"role": "user", "content": _NO_TEXT}, *turns]


def _with_known_role(probe: Probe, message: Message) -> Message:
    role = message["role"]
    if kind_of(message) != "x" or probe.shows("uxau"):
        return message
    if role == "function":  # OpenAI's older name
        return message | {"role": "tool"}
    if probe.shows("uau") and not (probe.mentions(role) or probe.refuses("uxau")):
        raise InvalidArgumentError(f"the chat template drops messages of role {role!r:.100}")
    return message


def _opening_joined(probe: Probe, messages: list[Message]) -> list[Message]:
    """Joins the opening instructions if need be. An unknown "developer" becomes "system"."""
    opening = list(takewhile(lambda message: kind_of(message) == "s", messages))
    shape = "".join(message["role"][0] for message in opening)
    joins = False
    if not probe.mentions("developer"):
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
        joins, shape = "d" in shape, "s" * len(shape)
    if len(opening) > 1 and probe.shows("uau"):
        later = sorted(set(shape[1:]))
        joins |= not all(probe.shows(shape[0] + x * min(2, len(shape) - 1) + "u") for x in later)
    if len(opening) < 2 or not joins:
        return messages
    return [_joined(messages[: len(opening)]), *messages[len(opening) :]]


def _fit_instructions(probe: Probe, messages: list[Message]) -> list[Message]:
    """Instructions that cannot stand where they are become part of what the user says."""
    lead = "s" * probe.shows("su")
    fitted: list[Message] = []
    before = ""
    for kind, group in groupby(_after_results(probe, messages), kind_of):
        run = list(group)
        if kind != "s":
            fitted += run
            before = "u" if kind == "t" and not probe.call_style else kind
            continue
        shape = lead + _LATE_SHAPES.get(before, "ua{}u") if before else "{}u"
        shows = probe.shows_in_order if before else probe.shows
        letters = {x["role"][0] for x in run}
        if all(shows(shape.format(letter)) for letter in letters):
            fitted += run
        elif shows(shape.format("s")):
            fitted += [x | {"role": "system"} for x in run]
        elif before == "t" and probe.rewrites_turn_at_user:
            fitted[-1] = _joined([fitted[-1], *run])
        else:
            fitted.append({"role": "user", "content": _joined(run)["content"]})
    return fitted


def _after_results(probe: Probe, messages: list[Message]) -> Iterator[Message]:
    """Instructions among the results of a call wait for the last, if they would part them."""
    if probe.shows_in_order("ucstau") or not probe.call_style:
        yield from messages
        return
    held: list[Message] = []
    among_results = False
    for message in messages:
        kind = kind_of(message)
        if kind == "s" and among_results:
            held.append(message)
            continue
        if kind != "t":
            yield from held
            held, among_results = [], kind == "c"
        yield message
    yield from held


def _with_a_user(probe: Probe, messages: list[Message]) -> list[Message]:
    kinds = "".join(map(kind_of, messages))
    start = len(kinds) - len(kinds.lstrip("s"))
    if "u" in kinds or "x" in kinds or probe.shows("s" * bool(start) + "a" * (start < len(kinds))):
        return messages
    return [*messages[:start], {"role": "user", "content": ""}, *messages[start:]]


def _in_turns(probe: Probe, messages: list[Message]) -> list[Message]:
    """Joins neighbours that may not follow each other, or puts an empty message between them."""
    turns: list[list[Message]] = []
    before = ""
    for message in messages:
        kind = kind_of(message)
        if kind == "s" and before not in ("", "s"):  # it does not count as anyone's turn
            turns.append([message])
            continue
        if kind in "sx" or before == "x" or probe.allows(before, kind):
            turns.append([message])
        elif _can_join(probe, before, kind) and kind_of(turns[-1][-1]) == before:
            turns[-1].append(message)
        else:
            turns += [*([x] for x in _fillers(probe, before, kind, turns)), [message]]
        before = kind
    return [_joined(turn) for turn in turns]


def _can_join(probe: Probe, before: str, kind: str) -> bool:
    return before + kind in ("uu", "aa") or (before + kind == "ac" and probe.shows("ubtau"))


def _fillers(
    probe: Probe, before: str, after: str, turns: list[list[Message]]
) -> Iterable[Message]:
    if before + after == "tt":
        return []
    for kind in "tau" if before == "c" else "au":
        if kind in (before, after) or not probe.allows(before, kind):
            continue
        if kind == "t":
            calls = turns[-1][-1].get("tool_calls", ())
            empty = [{"role": "tool", "tool_call_id": x.get("id"), "content": ""} for x in calls]
            if probe.allows("t", after):
                return empty
        elif probe.allows(kind, after):
            return [{"role": ROLES[kind], "content": ""}]
    return []


def _with_text(probe: Probe, message: Message) -> Message:
    if message["content"] or not (shape := _EMPTY_SHAPES.get(kind_of(message))):
        return message
    is_refused = probe.refuses(shape.replace("A", "m") if message.get("thinking") else shape)
    return message | {"content": _NO_TEXT} if is_refused and probe.shows(shape.lower()) else message


def _joined(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    fields = {key: value for message in reversed(run) for key, value in message.items()}
    return fields | {"content": "\n\n".join(filter(None, (x["content"] for x in run)))}
