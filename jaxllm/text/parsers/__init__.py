"""Splits a model's streamed text into reasoning, content and tool calls."""
