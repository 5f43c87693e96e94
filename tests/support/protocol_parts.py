"""The same messages with pictures, in the words of each protocol."""

from tests.support.media import data_url

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def part(path, source):
    """Text, a file's bytes, or a URL in a list."""
    if isinstance(source, str):
        return {"type": "input_text" if path == RESPONSES else "text", "text": source}
    if isinstance(source, dict):
        return source
    url = source[0] if isinstance(source, list) else data_url(source)
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}
    if path == RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    is_url = isinstance(source, list)
    return {"type": "image", "source": {"type": "url", "url": url} if is_url else inline}


def user(path, *sources):
    return [{"role": "user", "content": [part(path, x) for x in sources]}]


def result(path, *sources, call_id="a"):
    """A call, and its result."""
    parts, function = [part(path, x) for x in sources], {"name": "look", "arguments": "{}"}
    if path == CHAT:
        calls = [{"id": call_id, "type": "function", "function": function}]
        answer = {"role": "tool", "tool_call_id": call_id, "content": parts}
        return [{"role": "assistant", "tool_calls": calls}, answer]
    if path == RESPONSES:
        answer = {"type": "function_call_output", "call_id": call_id, "output": parts}
        return [{"type": "function_call", "call_id": call_id} | function, answer]
    call = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": call_id, "content": parts}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]


def count(server, path, messages, **fields):
    """By the protocol's own route. `server.anthropic` is a client."""
    if path == CHAT:
        return server.http.post("/tokenize", json={"messages": messages} | fields).json()["count"]
    if path == RESPONSES:
        counted = server.client.responses.input_tokens.count(model="m", input=messages, **fields)
        return counted.input_tokens
    return server.anthropic.messages.count_tokens(
        model="m", messages=messages, **fields
    ).input_tokens
