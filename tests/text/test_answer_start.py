"""Where stop strings begin to count, however the text is split."""

import random

import pytest

from jaxllm.text.parsers.answer_start import answer_finder
from jaxllm.text.parsers.parser import parser_factory

ANALYSIS = "<|channel|>analysis<|message|>a final word<|end|><|start|>assistant"
CASES = [
    ("qwen3", "[a]\n", "\n<think>a\n\nb</thin</think>\n\n", "One.\n\n</think>"),
    ("qwen3", "[a]\n<think>\n", "a\n\nb</think> ", "<tool_call>"),
    ("qwen3", "[a]\n<think>\n", "never closed </thi", ""),
    ("qwen3", "[a]\n<think></think>\n\n", "", "<think>One."),
    ("qwen3", "[a]\n", "", " <thing> One."),
    ("qwen3", "[a]\n", "", "<thi"),
    ("gemma4", "<|turn>model\n", "<|channel>thought\na<channel|>", "One."),
    ("gemma4", "<|channel>thought\n<channel|>", "<|channel>thought\na<channel|>", "One."),
    ("gemma4", "<|channel>thought\n<channel|>", "", "One."),
    ("openai_gptoss", "<|start|>assistant", f"{ANALYSIS * 2}<|channel|>final<|message|>", "One."),
    (
        "openai_gptoss",
        "<|start|>assistant",
        "<|channel|>commentary to=functions.f<|message|>",
        "{}",
    ),
    ("openai_gptoss", "<|start|>assistant<|channel|>final<|message|>", "", "One."),
    ("openai_gptoss", "<|start|>assistant<|channel|>analysis<|message|>", "a<|end|>", "One."),
    ("openai_gptoss", "<|start|>assistant", "", " One."),
]


@pytest.mark.parametrize(("parser", "prompt", "before", "answer"), CASES)
def test_the_answer_starts_after_all_that_the_parser_calls_reasoning(
    parser, prompt, before, answer
):
    rng, text = random.Random(0), before + answer
    for _ in range(30):
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text))))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        finder = answer_finder(parser, prompt)()
        parts = [*(finder.split(piece, False) for piece in pieces), finder.split("", True)]
        assert tuple(map("".join, zip(*parts, strict=True))) == (before, answer)

    def reasoning(text):
        options = {"tool_parser": None, "tools": [], "tool_choice": "none"}
        whole = parser_factory(reasoning_parser=parser, prompt=prompt, **options)()
        return "".join(x.text for x in whole.push(text) + whole.finish() if x.kind == "reasoning")

    assert reasoning(text) == reasoning(before)
