"""Which parsers a model needs, and the names that vLLM has for them."""

from collections.abc import Iterable, Mapping

from jaxllm.models.decoder import Parsers
from jaxllm.text.parsers.parser import REASONING_PARSERS, TOOL_PARSERS

AUTO = "auto"
# Each name that a flag takes, with the parser that reads its format.
REASONING_NAMES: dict[str, str | None] = {
    AUTO: AUTO,
    "none": None,
    **{name: name for name in REASONING_PARSERS},
    **dict.fromkeys(("deepseek_r1", "nemotron_v3", "nano_v3", "super_v3"), "qwen3"),
}
TOOL_NAMES: dict[str, str | None] = {
    AUTO: AUTO,
    **{name: name for name in TOOL_PARSERS},
    "qwen3_json": "hermes",
    **dict.fromkeys(("llama3_json", "llama4_json", "pythonic"), "llama4_pythonic"),
}

# What a template must hold to print each format. The first that is found decides.
_REASONING_MARKS = {
    "<|channel|>": "openai_gptoss",
    "<channel|>": "gemma4",
    "[/THINK]": "mistral",
    "</think>": "qwen3",
}
_CALL_MARKS = {
    "<|channel|>": "openai",
    "<|tool_call>": "gemma4",
    "[TOOL_CALLS]": "mistral",
    "<parameter=": "qwen3_coder",
    "<tool_call>": "hermes",
    "<|python_start|>": "llama4_pythonic",
    "<|python_tag|>": "llama4_pythonic",
}


def choose_parsers(family: Parsers, templates: Iterable[str]) -> Parsers:
    """The template comes first, since one family may hold Qwen3 and Qwen3-Coder, or a fine-tune.

    Where a template prints no calls, they reach it in Hermes's format, which the model copies.
    """
    text = "\n".join(templates)

    def find(marks: Mapping[str, str]) -> str | None:
        return next((name for mark, name in marks.items() if mark in text), None)

    calls = find(_CALL_MARKS) or family.calls or "hermes"
    return Parsers(find(_REASONING_MARKS) or family.reasoning, calls)
