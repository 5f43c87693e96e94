"""A real chat model from the hub, against transformers."""

import json
import os
import subprocess
import sys
from typing import Literal

import peft
import pydantic
import pytest
import torch
import transformers

from jaxllm import LLM, LoRARequest, SamplingParams
from tests.support.exhaustive import IS_EXHAUSTIVE, in_ci
from tests.support.servers import server_process

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 40 if IS_EXHAUSTIVE else 16
CONVERSATIONS = [
    [{"role": "user", "content": "Where is Machu Picchu?"}],
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 2?"}],
    [
        {
            "role": "user",
            "content": "Translate to French: 你好 😀 " + "The cat sat on the mat. " * 6,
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
    return answers_of(load_reference(), CONVERSATIONS)


def load_reference():
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def answers_of(model, conversations):
    tokenizer, results = transformers.AutoTokenizer.from_pretrained(MODEL), []
    for conversation in conversations:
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


def chat(llm, conversations, **keywords):
    params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
    outputs = llm.chat(conversations, params, **keywords)
    return [
        (out.prompt_token_ids, out.outputs[0].token_ids, out.outputs[0].text) for out in outputs
    ]


def test_greedy_tokens_equal_transformers_alone_in_a_batch_and_after_sleep(expected):
    with LLM(MODEL, enable_sleep_mode=True, max_num_batched_tokens=16, dtype="float32") as llm:
        assert [chat(llm, conversation)[0] for conversation in CONVERSATIONS] == expected
        for level in in_ci([2], [1]):
            llm.sleep(level)
            llm.wake_up()
            assert chat(llm, CONVERSATIONS) == expected
    assert "Peru" in expected[0][2]


def test_the_command_runs_offline_without_torch_or_transformers(expected):
    block = "import sys, runpy; sys.modules.update(torch=None, transformers=None); "
    command = [sys.executable, "-c", block + "runpy.run_module('jaxllm', run_name='__main__')"]
    command += ["chat", MODEL, "--prompt", CONVERSATIONS[0][0]["content"], "--dtype", "float32"]
    command += ["--temperature", "0", "--max-tokens", str(MAX_TOKENS), "--sleep-level", "2"]
    command += ["--max-num-batched-tokens", "16"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=offline, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert done.stdout == (expected[0][2] + "\n") * 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--enable-sleep-mode", "--dtype", "float32", "--max-num-batched-tokens", "16"]
    with server_process(tmp_path_factory.mktemp("server") / "log", MODEL, *flags) as server:
        yield server


def test_the_server_says_the_same_through_the_official_client(server, expected):
    class Answer(pydantic.BaseModel):
        country: Literal["Peru", "Chile", "Japan"]

    completions, (prompt, _, text) = server.client.chat.completions, expected[0]
    request = {"model": MODEL, "messages": CONVERSATIONS[0], "temperature": 0}
    reply = completions.create(**request, max_tokens=MAX_TOKENS)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, len(prompt))
    assert server.http.post("/sleep?level=2").is_success
    assert server.http.post("/wake_up").is_success
    stream = completions.create(**request, max_completion_tokens=MAX_TOKENS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
    parsed = completions.parse(**request, response_format=Answer).choices[0].message.parsed
    assert isinstance(parsed, Answer)


def test_lm_eval_scores_it_as_it_does_transformers(server, tmp_path):
    lm_eval = pytest.importorskip("lm_eval", reason="install lm-eval[api] and accelerate")
    cities, countries = ["Paris", "Lima", "Oslo", "Accra"], ["France", "Peru", "Norway", "Ghana"]
    rows = [{"country": name, "label": index} for index, name in enumerate(countries)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": cities, "doc_to_target": "label"}
    write = {"output_type": "generate_until", "doc_to_target": "country"}
    write["generation_kwargs"] = {"until": ["."], "do_sample": False, "max_gen_toks": 8}

    def responses(backend, **arguments):
        tasks = [shared | choose | {"task": "choose"}, shared | write | {"task": "write"}]
        samples = lm_eval.simple_evaluate(backend, arguments, tasks, device="cpu")["samples"]
        by_task = ([x for row in samples[name] for [x] in row["resps"]] for name in sorted(samples))
        return *by_task, [row["acc"] for row in samples["choose"]]

    scores, texts, hits = responses("hf", pretrained=MODEL, dtype="float32")
    served = responses("local-completions", model=MODEL, base_url=f"{server.url}/v1/completions")
    assert served[0] == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in scores]
    assert served[1:] == (texts, hits)


@pytest.mark.skipif(not IS_EXHAUSTIVE, reason="trains for a minute on a CPU")
def test_an_adapter_trained_with_peft_gives_its_greedy_tokens(expected, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(load_reference(), config)
    lesson = [*CONVERSATIONS[1], {"role": "assistant", "content": "Arr, that be four, matey!"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    inputs = tokenizer.apply_chat_template(lesson, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(12):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(tmp_path)
    [adapted], asked = answers_of(model, CONVERSATIONS[1:2]), CONVERSATIONS[1]
    assert "matey" in adapted[2]
    assert adapted != expected[1]

    options = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "dtype": "float32"}
    with LLM(MODEL, enable_lora=True, max_lora_rank=8, **options) as llm:
        requests = [LoRARequest("pirate", 1, str(tmp_path)), None]
        assert chat(llm, [asked] * 2, lora_request=requests) == [adapted, expected[1]]
        llm.update_weights(tmp_path)
        assert chat(llm, [asked] * 2) == [adapted] * 2
    with LLM(tmp_path, **options) as llm:
        assert chat(llm, CONVERSATIONS) == answers_of(model, CONVERSATIONS)
