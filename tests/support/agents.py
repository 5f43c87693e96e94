"""Models of each family that play an agent's script, and the official clients that talk to them."""

import json
import re

import anthropic
import pydantic
import tokenizers
import torch
from anthropic.types import Message, RawMessageStreamEvent
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.families import VARIANTS, VOCAB_SIZE, make_reference
from tests.support.helpers import edit_json
from tests.support.scripted import TOKENIZER, save_tokenizer
from tests.support.servers import KEY

# It ends in a cue: the last message if that is one, or else the number of results so far.
TEMPLATE = """
{%- for t in tools or [] %}{{ t.function.name }};{% endfor %}
{%- for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}
  {%- for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
{%- endfor %}
{%- if enable_thinking is defined %}[{{ enable_thinking }}]{% endif %}{{ reasoning_effort }}
{%- if add_generation_prompt and not messages[-1].content.startswith('<cue') -%}
  <cue {{ messages | selectattr('role', 'eq', 'tool') | list | length }}>
{%- elif add_generation_prompt %}{{ messages[-1].content }}
{%- endif %}"""
INSTRUCTIONS = "You tell the weather. " * 3
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}

_THINK = "<think>\nPlan #.\n</think>\n\n"
_HERMES = '<tool_call>\n{"name": "weather", "arguments": {"town": "T#"}}\n</tool_call>'
_XML = (
    "<tool_call>\n<function=weather>\n<parameter=town>\nT#\n</parameter>\n</function>\n</tool_call>"
)
# For each family: a thought, a call, and how an answer starts. # is the number of the turn.
FORMATS = {
    "qwen3": (_THINK, _HERMES, ""),
    "qwen2": ("", _HERMES, ""),
    "qwen3_5": (_THINK, _XML, ""),
    "nemotron_h": (_THINK, _XML, ""),
    "llama": ("", '<|python_tag|>{"name": "weather", "parameters": {"town": "T#"}}', ""),
    "llama4": ("", '<|python_start|>[weather(town="T#")]<|python_end|>', ""),
    "ministral3": ("[THINK]Plan #.[/THINK]", '[TOOL_CALLS]weather[ARGS]{"town": "T#"}', ""),
    "gemma4": (
        "<|channel>thought\nPlan #.<channel|>",
        '<|tool_call>call:weather{town:<|"|>T#<|"|>}<tool_call|>',
        "",
    ),
    "gpt_oss": (
        "<|channel|>analysis<|message|>Plan #.<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"town": "T#"}',
        "<|channel|>final<|message|>",
    ),
}
_SPECIAL_FORMATS = ("llama", "llama4", "ministral3", "gemma4", "gpt_oss")


def agent_scripts(family):
    """Two calls and an answer. Each is cut before its digits, so that no token is in two."""
    thought, call, start = FORMATS[family]
    scripts = {}
    for turn, text in enumerate([call, call, f"{start}Sunny for # days."]):
        head, second, *rest = re.split("(?=#)", thought + text)
        scripts[f"<cue {turn}>"] = [x.replace("#", str(turn)) for x in (head + second, *rest)]
    return scripts


def save_agent(folder, family, scripts=None):
    """After each cue of `scripts` it says those tokens, and stops. The token "NaN" breaks it."""
    scripts = agent_scripts(family) | (scripts or {})
    tokenizer = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
    add = tokenizer.add_special_tokens if family in _SPECIAL_FORMATS else tokenizer.add_tokens
    add([piece for cue, script in scripts.items() for piece in (cue, *script)])
    assert tokenizer.get_vocab_size() <= VOCAB_SIZE
    model_type, fields = VARIANTS[family]
    model = make_reference(model_type, **fields | {"tie_word_embeddings": False})
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    with torch.no_grad():
        # With no layer left, the last token alone decides the next.
        for name, weight in model.named_parameters():
            if ".layers." in name and (weight.ndim > 1 or name.endswith("bias")):
                weight.zero_()
        ids = [tokenizer.token_to_id(x) for cue, rest in scripts.items() for x in (cue, *rest)]
        hidden = model.model(torch.tensor(ids)[:, None]).last_hidden_state[:, 0]
        following = [tokenizer.token_to_id(x) for rest in scripts.values() for x in (*rest, "</s>")]
        wanted = torch.nn.functional.one_hot(torch.tensor(following), VOCAB_SIZE).float()
        head.copy_((torch.linalg.pinv(hidden) @ wanted).T * 30)
        if (broken := tokenizer.token_to_id("NaN")) is not None:
            embedding[broken] = torch.nan
    model.save_pretrained(folder)
    save_tokenizer(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    # Only its template shows that a Mistral reasons.
    mark = "{# [/THINK] #}" * (family == "ministral3")
    edit_json(folder / "tokenizer_config.json", chat_template=mark + TEMPLATE)
    edit_json(folder / "generation_config.json", temperature=0)
    return folder


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=server.url,
        api_key=KEY,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


_ADAPTERS = {x: pydantic.TypeAdapter(x) for x in (ResponseStreamEvent, RawMessageStreamEvent)}


def events_of(server, path, body):
    """A stream as it is sent, with each event checked strictly against the client's types."""
    reply = server.http.post(path, json=body | {"stream": True})
    assert reply.status_code == 200, reply.text
    *texts, rest = reply.text.split("\n\n")
    assert not rest
    adapter, events = (
        _ADAPTERS[RawMessageStreamEvent if "messages" in path else ResponseStreamEvent],
        [],
    )
    for text in texts:
        name, data = re.fullmatch("event: (.*)\ndata: (.*)", text).groups()
        events.append(json.loads(data))
        assert events[-1]["type"] == name
        if name != "ping" and (name != "error" or "responses" in path):
            adapter.validate_json(data, strict=True)
    return events


def whole_reply(server, path, body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    (Message if "messages" in path else Response).model_validate_json(reply.text, strict=True)
    return reply.json()


class ChatAgent:
    """`turn` streams a reply, sends it back with a result for each call, and sums it up."""

    def __init__(self, server, model):
        function = {"name": "weather", "description": "", "parameters": SCHEMA}
        self._request = {"model": model, "tools": [{"type": "function", "function": function}]}
        self._request |= {"stream": True, "stream_options": {"include_usage": True}}
        self._client = server.client
        self._history = [{"role": "system", "content": INSTRUCTIONS}, _QUESTION]

    def turn(self):
        state = ChatCompletionStreamState()
        for chunk in self._client.chat.completions.create(messages=self._history, **self._request):
            ChatCompletionChunk.model_validate(chunk.to_dict())
            state.handle_chunk(chunk)
        message, usage = state.current_completion_snapshot.choices[0].message, chunk.usage
        calls = message.tool_calls or []
        results = [{"role": "tool", "tool_call_id": x.id, "content": _RESULT} for x in calls]
        self._history += [message.to_dict(), *results]
        made = [(x.function.name, json.loads(x.function.arguments)) for x in calls]
        counts = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens
        return getattr(message, "reasoning", ""), message.content or "", made, counts


class ResponsesAgent:
    def __init__(self, server, model, is_stateful=False):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
        self._request = {"model": model, "tools": tools, "instructions": INSTRUCTIONS}
        self._request |= {"input": [_QUESTION], "store": is_stateful}
        self._client = server.client

    def turn(self):
        with self._client.responses.stream(**self._request) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": x.call_id, "output": _RESULT} for x in calls
        ]
        if self._request["store"]:
            self._request |= {"previous_response_id": response.id, "input": results}
        else:
            self._request["input"] += [*response.output, *results]
        thought = "".join(x.content[0].text for x in response.output if x.type == "reasoning")
        counts = response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens
        return (
            thought,
            response.output_text,
            [(x.name, json.loads(x.arguments)) for x in calls],
            counts,
        )


class MessagesAgent:
    def __init__(self, server, model):
        self._request = {"model": model, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
        self._request |= {"system": INSTRUCTIONS, "messages": [_QUESTION], "max_tokens": 100}
        self._client = anthropic_client(server)

    def turn(self):
        counted = {key: value for key, value in self._request.items() if key != "max_tokens"}
        num_tokens = self._client.messages.count_tokens(**counted).input_tokens
        with self._client.messages.stream(**self._request) as stream:
            message = stream.get_final_message()
        blocks, usage = message.content, message.usage
        calls = [block for block in blocks if block.type == "tool_use"]
        assert message.stop_reason == ("tool_use" if calls else "end_turn")
        assert usage.input_tokens + usage.cache_read_input_tokens == num_tokens
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": _RESULT} for x in calls]
        self._request["messages"] += [
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": results},
        ]
        thought = "".join(block.thinking for block in blocks if block.type == "thinking")
        text = "".join(block.text for block in blocks if block.type == "text")
        counts = num_tokens, usage.cache_read_input_tokens
        return thought, text, [(x.name, x.input) for x in calls], counts


_QUESTION, _RESULT = {"role": "user", "content": "And here?"}, "It is dry, and will stay so."
