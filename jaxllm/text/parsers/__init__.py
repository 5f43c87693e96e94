"""Splits a model's streamed text into reasoning, content and tool calls."""

from jaxllm.text.parsers.answer_start import AnswerStart, answer_finder
from jaxllm.text.parsers.output import Delta, ToolCallDelta
from jaxllm.text.parsers.parser import (
    REASONING_PARSERS,
    TOOL_PARSERS,
    OutputParser,
    make_parser,
    needs_special_tokens,
    parser_factory,
    reasoning_format,
)
from jaxllm.text.parsers.thinking import THOUGHT_TAGS, thinking_state

__all__ = [
    "REASONING_PARSERS",
    "THOUGHT_TAGS",
    "TOOL_PARSERS",
    "AnswerStart",
    "Delta",
    "OutputParser",
    "ToolCallDelta",
    "answer_finder",
    "make_parser",
    "needs_special_tokens",
    "parser_factory",
    "reasoning_format",
    "thinking_state",
]
