"""A real chat model from the hub, against transformers."""

import os
import subprocess
import sys

import pytest
import torch
import transformers

from jaxllm import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 40
CONVERSATIONS = [
    [{"role": "user", "content": "Where is Machu Picchu?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 2?"}],
    [
        {
            "role": "user",
            "content": "Translate to French: 你好 😀 " + "The cat sat on the mat. " * 20,
        }
    ],
    [
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": "Hello, Ada!"},
        {"role": "user", "content": "What is my name?"},
    ],
]


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results = []
    for conversation in CONVERSATIONS:
        inputs = tokenizer.apply_chat_template(
            conversation, add_generation_prompt=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[
            0, len(prompt) :
        ]
        results.append(
            (prompt, tokens.tolist(), tokenizer.decode(tokens, skip_special_tokens=True))
        )
    return results


def chat(llm, conversations):
    outputs = llm.chat(conversations, SamplingParams(temperature=0, max_tokens=MAX_TOKENS))
    return [
        (out.prompt_token_ids, out.outputs[0].token_ids, out.outputs[0].text) for out in outputs
    ]


def test_greedy_tokens_equal_transformers_alone_in_a_batch_and_after_sleep(expected):
    with LLM(MODEL, enable_sleep_mode=True, max_num_batched_tokens=64, dtype="float32") as llm:
        assert [chat(llm, conversation)[0] for conversation in CONVERSATIONS] == expected
        for level in (1, 2):
            llm.sleep(level)
            llm.wake_up()
            assert chat(llm, CONVERSATIONS) == expected
    assert "Peru" in expected[0][2]


def test_the_command_runs_offline_without_torch_or_transformers(expected):
    block = "import sys, runpy; sys.modules.update(torch=None, transformers=None); "
    command = [sys.executable, "-c", block + "runpy.run_module('jaxllm', run_name='__main__')"]
    command += ["chat", MODEL, "--prompt", CONVERSATIONS[0][0]["content"], "--dtype", "float32"]
    command += ["--temperature", "0", "--max-tokens", str(MAX_TOKENS), "--sleep-level", "2"]
    command += ["--max-num-batched-tokens", "64"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (expected[0][2] + "\n") * 2
