"""Command lines that vLLM's users really run, each on a small checkpoint of its kind."""

from functools import partial

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers.models.llama4 import modeling_llama4

from jaxllm.engine.planning import memory
from tests.support.families import make_reference
from tests.support.formats import PUBLISHED_FORMATS, save_in_format
from tests.support.gguf_files import write_gguf
from tests.support.helpers import TOLERANCE, edit_json, reference_logprobs, round_attention_to_fp8
from tests.support.scripted import TEMPLATE, save_tokenizer
from tests.support.servers import run_serve_command

pytestmark = pytest.mark.slow

LONG = {"max_position_embeddings": 262_144, "num_key_value_heads": 1}  # with a small cache
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def quantized(name, root, **fields):
    reference, _ = save_in_format(root / "M", *PUBLISHED_FORMATS[name], **LONG, **fields)
    save_tokenizer(root / "M")
    return reference


def hybrid_in_nvfp4(root):
    heads = {"num_attention_heads": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
    experts = {"num_experts": 8, "shared_expert_intermediate_size": 64}
    return quantized("nvfp4-coder-next", root, **heads, **experts)


def gemma_with_its_tokenizer_elsewhere(root):
    reference = quantized("w4a16", root)
    (root / "T").mkdir()
    for file in (root / "M").glob("tokenizer*"):
        file.rename(root / "T" / file.name)
    return reference


def mistral_in_gguf(root):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 16}
    reference = make_reference("mistral", sliding_window=None, num_hidden_layers=1, **sizes, **LONG)
    reference.save_pretrained(root / "source")
    save_tokenizer(root / "source")
    exact = write_gguf(root / "source", root / "M.gguf", lambda _: Type.Q4_K)
    reference.load_state_dict({name: torch.tensor(x) for name, x in exact.items()})
    return reference


def llama_4_with_a_template_file(root):
    """Its rope's two frequency factors are both 1."""
    reference = quantized("modelopt-scout", root)
    reference.set_attn_implementation("eager")
    edit_json(root / "M/tokenizer_config.json", chat_template=...)
    (root / "M/chat_template.jinja").write_text(TEMPLATE)
    return reference


COMMANDS = {
    "hybrid-nvfp4": (
        hybrid_in_nvfp4,
        "M --enable-sleep-mode --quantization compressed-tensors --tensor-parallel-size 4 "
        "--gpu-memory-utilization 0.85",
        ("M", 262_144),
    ),
    "gemma3-w4a16": (
        gemma_with_its_tokenizer_elsewhere,
        "--model M --tokenizer T --gpu-memory-utilization 0.9 --max-model-len 32000 "
        "--max_num_seqs 8 --served-model-name N --tensor_parallel_size 2",
        ("N", 32_000),
    ),
    "devstral-gguf": (
        mistral_in_gguf,
        "--model M.gguf --gpu-memory-utilization 0.95 --max-model-len 32768 --served-model-name N",
        ("N", 32_768),
    ),
    "qwen3.6-fp8": (
        partial(quantized, "fp8-blocks"),
        "M --max-model-len 262144 --gpu-memory-utilization 0.60 --reasoning-parser qwen3 "
        "--enable-auto-tool-choice --tool-call-parser qwen3_xml --max-log-len 200 --max-num-seqs 6",
        ("M", 262_144),
    ),
    "llama4-modelopt": (
        llama_4_with_a_template_file,
        "--model M --trust-remote-code --max-model-len 131072 "
        "--chat-template M/chat_template.jinja --kv-cache-dtype fp8 --no-enable-prefix-caching "
        "--async-scheduling --mm-encoder-tp-mode data --enable-auto-tool-choice "
        "--tool-call-parser llama4_pythonic --quantization modelopt_fp4",
        ("M", 131_072),
    ),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_it_starts_a_server_that_answers_a_chat(name, tmp_path, monkeypatch):
    save, flags, (served_name, max_model_len) = COMMANDS[name]
    reference = save(tmp_path)
    if "--kv-cache-dtype fp8" in flags:
        round_attention_to_fp8(monkeypatch, modeling_llama4)
    monkeypatch.chdir(tmp_path)
    # Little more than one sequence needs: unoptimised, as in CI, a step copies an FP8 cache whole.
    token_bytes = 36 if "fp8" in flags else 320
    monkeypatch.setattr(memory, "_MIN_CPU_CACHE_BYTES", max_model_len * token_bytes)

    def chat(server):
        [card] = server.client.models.list()
        assert (card.id, card.max_model_len) == (served_name, max_model_len)
        reply = server.client.chat.completions.create(
            model=served_name,
            messages=[{"role": "user", "content": "hi"}],
            tools=TOOLS if "--enable-auto-tool-choice" in flags else [],
            max_tokens=1,  # more would double the time, by compiling the decode step
            temperature=0,
            logprobs=True,
            extra_body={"return_token_ids": True},
        )
        [entry] = reply.choices[0].logprobs.content
        expected = reference_logprobs(reference, reply.prompt_token_ids)[-1]
        assert reply.choices[0].token_ids == [expected.argmax()]
        assert entry.logprob == pytest.approx(expected.max(), abs=TOLERANCE)

    run_serve_command(flags.split(), chat)
