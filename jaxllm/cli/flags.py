"""The engine's keywords as flags, in each of the spellings that vLLM takes."""

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jaxllm.engine.options import EngineOptions

Kind = Callable[[str], Any]

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)([kmgt])\s*", re.IGNORECASE)
_DOTTED = re.compile(r"(--?[a-zA-Z][\w-]*)\.([^\s=]+?)(\+?)(?:=(.*))?", re.DOTALL)
_OTHER_SPELLINGS = {
    "tensor_parallel_size": "-tp",
    "data_parallel_size": "-dp",
    "quantization": "-q",
    "nnodes": "-n",
    "node_rank": "-r",
    "speculative_config": "-sc",
    "kv_cache_memory_bytes": "--kv-cache-memory",  # as vLLM's log advises
}

LISTED: dict[str, Any] = {"nargs": "+", "action": "extend"}
_PARSING: dict[str, dict[str, Any]] = {
    "lora_target_modules": LISTED,
    "allowed_media_domains": LISTED,
    "allowed_local_media_path": {"action": "append"},
}


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None


def json_or_text(text: str) -> Any:
    """For a setting whose reader decides whether a bad value stops the command."""
    with suppress(argparse.ArgumentTypeError):
        return json_value(text)
    return text


def size(text: str) -> int:
    """32k is 32,000, and 32K is 32,768."""
    if not (found := _SIZE.fullmatch(text)):
        return int(text)
    base = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else size(text)


ENGINE_FLAGS: dict[str, tuple[Kind, str]] = {
    "tokenizer": (str, "a hub id or folder to take the tokenizer from"),
    "revision": (str, "a branch, tag or commit on the hub"),
    "dtype": (str, "auto, bfloat16, float16 or float32"),
    "quantization": (
        str,
        "fp8 to quantize while loading, or vLLM's name for the checkpoint's scheme",
    ),
    "fp8_activations": (bool, "use the FP8 activations that a checkpoint declares (default: on)"),
    "batch_invariant": (bool, "give a token the same logits, bit for bit, in any batch"),
    "seed": (int, "seeds sampling and dummy weights"),
    "max_model_len": (length, "the longest sequence, such as 32K (default: auto, all that fits)"),
    "max_num_seqs": (int, "the most sequences in a step (default: up to 256 on a GPU)"),
    "max_num_batched_tokens": (size, "the most tokens in a step (default: up to 8192 on a GPU)"),
    "gpu_memory_utilization": (float, "the share of the GPU's memory to use (default: 0.92)"),
    "kv_cache_memory_bytes": (size, "the size of the cache, in place of that share"),
    "kv_cache_dtype": (str, "auto, or fp8 to hold keys and values in one byte each"),
    "enable_prefix_caching": (bool, "reuse the cache of a shared prefix"),
    "enable_sleep_mode": (
        bool,
        "prepare for a fast first sleep; a server adds /sleep and /wake_up",
    ),
    "sleep_level": (int, "1 or 2: the level of a sleep that names none"),
    "enable_return_routed_experts": (bool, "report the experts that each token was routed to"),
    "logprobs_mode": (str, "raw_logprobs, or processed_logprobs for those after sampling settings"),
    "max_logprobs": (int, "the most logprobs that a request may ask for (default: 20), or -1"),
    "step_timeout": (float, "seconds after which a step counts as hung; 0 is never"),
    "chat_template": (str, "a Jinja template, or a file that holds one"),
    "hf_overrides": (json_value, "a JSON object of fields that replace those of config.json"),
    "generation_config": (str, "auto for the model's default sampling, vllm for none, or a folder"),
    "override_generation_config": (json_value, "a JSON object of fields that replace those"),
    "runner": (str, "auto, generate, or pooling to serve only embeddings"),
    "convert": (str, "auto, none, or embed to serve only embeddings"),
    "task": (str, "auto, generate or embed; vLLM's older name for the two above"),
    "pooler_config": (json_value, "a JSON object of settings that replace the model's pooling"),
    "speculative_config": (
        json_or_text,
        """a JSON object, such as '{"method": "mtp", "num_speculative_tokens": 3}'""",
    ),
    "enable_lora": (bool, "let requests use LoRA adapters"),
    "max_loras": (int, "the most adapters in a step"),
    "max_lora_rank": (int, "the highest rank of an adapter"),
    "max_expert_lora_rank": (int, "the same for its matrices of experts"),
    "max_cpu_loras": (int, "the most adapters in host memory (default: 8, or --max-loras if more)"),
    "lora_dtype": (str, "the adapters' dtype; auto is the model's"),
    "lora_target_modules": (str, "the only modules that adapters may change, such as q_proj"),
    "enable_lora_embedding_modules": (bool, "let adapters change the embedding and the head"),
    "language_model_only": (bool, "load no tower, and refuse images and audio"),
    "limit_mm_per_prompt": (
        json_value,
        """the most items in a prompt, such as '{"image": 4, "audio": 0}'; 0 loads no tower""",
    ),
    "mm_processor_kwargs": (json_value, "a JSON object of settings for the model's processors"),
    "mm_processor_cache_gb": (float, "GiB of host memory for images and audio that are prepared"),
    "mm_encoder_tp_mode": (str, "weights splits a tower among GPUs (default); data copies it"),
    "allowed_local_media_path": (str, "a folder in which file: URLs may be read; it may repeat"),
    "allowed_media_domains": (str, "hosts from which URLs may be fetched, as NAME or NAME:PORT"),
    "load_format": (str, "auto, or dummy for random weights"),
    "tensor_parallel_size": (int, "how many GPUs share the model, over all hosts (default: 1)"),
    "data_parallel_size": (int, "how many replicas serve the model, each on GPUs of its own"),
    "distributed_executor_backend": (
        str,
        "where replicas run: mp for processes (default), ray for a cluster, or uni for threads",
    ),
    "nnodes": (int, "how many hosts run this command"),
    "node_rank": (int, "this host's number; 0 serves, and the others follow it"),
    "master_addr": (str, "the name or address of host 0"),
    "master_port": (int, "the port on which host 0 waits for the others"),
    "trust_remote_code": (bool, "has no effect"),
    "enforce_eager": (bool, "has no effect"),
    "async_scheduling": (bool, "has no effect"),
    "model_impl": (str, "has no effect"),
}


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([as_flag(name), "--" + name]))


def add_flag(
    parser: argparse._ActionsContainer,
    name: str,
    kind: Kind,
    text: str,
    usual: Any = None,
    **more: Any,
) -> None:
    """`usual` is the default, which only the help knows, so that a flag not given stays None."""
    parsing: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
    if usual not in (None, "", ()):
        shown = ("on" if usual else "off") if kind is bool else usual
        text += f" (default: {json.dumps(shown) if isinstance(shown, tuple) else shown})"
    dashed, *underscored = spellings(name)
    other = [_OTHER_SPELLINGS[name]] if name in _OTHER_SPELLINGS else []
    parser.add_argument(dashed, *other, help=text, **parsing, **more)
    if underscored:
        parser.add_argument(*underscored, help=argparse.SUPPRESS, **parsing, **more)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine")
    for name, (kind, text) in ENGINE_FLAGS.items():
        more = _PARSING.get(name, {})
        add_flag(group, name, kind, text, getattr(EngineOptions, name, None), **more)


def engine_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in ENGINE_FLAGS}
    return {name: value for name, value in values.items() if value is not None}


def join_dotted(words: list[str]) -> list[str]:
    """`--flag.a.b 1 --flag.c+ x,y` becomes `--flag '{"a": {"b": 1}, "c": ["x", "y"]}'`."""
    end = words.index("--") if "--" in words else len(words)
    kept, objects, rest = [], dict[str, Any](), iter(words[:end])
    for word in rest:
        found = _DOTTED.fullmatch(word)
        if not found or (text := next(rest, None) if found[4] is None else found[4]) is None:
            kept.append(word)
            continue
        holder, key = objects, found[1].replace("_", "-")
        for inner in found[2].split("."):
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder, key = holder[key], inner
        earlier = holder[key] if isinstance(holder.get(key), list) else []
        holder[key] = [*earlier, *text.split(",")] if found[3] else _dotted_value(text)
    return kept + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()] + words[end:]


def _dotted_value(text: str) -> Any:
    # Python's spellings are common here, and as text "False" would be true.
    for read in (json_value, size, {"True": True, "False": False, "None": None}.__getitem__):
        with suppress(argparse.ArgumentTypeError, ValueError, KeyError):
            return read(text)
    return text
