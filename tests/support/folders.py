"""Opens a model's files as an engine does, without the cost of starting one."""

import json
from typing import NamedTuple

from safetensors.numpy import load_file, save_file

from jaxllm import SamplingParams
from jaxllm.engine.drafting import attach_draft
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.requests import defaults
from jaxllm.files.checkpoint import Checkpoint
from jaxllm.files.contents.tokenizer_files import read_chat_templates, read_tokenizer
from jaxllm.files.tensors import ALL_ROWS
from jaxllm.text.chat_template import render_chat

HELLO = [{"role": "user", "content": "hi"}]


class Opened(NamedTuple):
    tensors: dict[str, bytes]
    chat_ids: dict[str, list[int]]  # by the template's name
    text_ids: list[int]
    eos_ids: frozenset[int]
    sampling: SamplingParams


def open_checkpoint(name, **keywords):
    options = {"dtype": "auto", "revision": None, "hf_overrides": None, "load_format": "auto"}
    return Checkpoint(name, **options | keywords)


def open_with_draft(name, config, num_devices=1, **keywords):
    """The checkpoint whose model holds the proposer, and the rules for using that."""
    options = EngineOptions(speculative_config=config, **keywords)
    target = open_checkpoint(name, load_format=options.load_format)
    tokenizer = read_tokenizer(target.folder) if target.folder.vocabulary_file() else None
    return attach_draft(target, options, tokenizer, num_devices)


def read_draft(checkpoint):
    """The draft's tensors, by the names that the model gives them."""
    tensors = checkpoint.open_tensors(seed=0).tensors.items()
    return {name: x.read(ALL_ROWS) for name, x in tensors if checkpoint.naming.is_draft(name)}


def open_files(name, **keywords):
    checkpoint = open_checkpoint(name, **keywords)
    tokenizer = read_tokenizer(checkpoint.folder)
    options = {"add_generation_prompt": True, "continue_final_message": False}
    chats = {
        name: render_chat(template, HELLO, variables=tokenizer.special_tokens, **options)
        for name, template in read_chat_templates(checkpoint.folder).items()
    }
    tensors = checkpoint.open_tensors(seed=0).tensors
    return Opened(
        {name: tensor.read(ALL_ROWS).tobytes() for name, tensor in tensors.items()},
        {name: tokenizer.encode(text, False) for name, text in chats.items()},
        tokenizer.encode("hi</s>", True),
        defaults.read_eos_ids(checkpoint, tokenizer),
        defaults.read_generation_defaults(
            checkpoint.folder, checkpoint.model.vocab_size, EngineOptions()
        ).params,
    )


def save_in_shards(folder):
    """Replaces `model.safetensors` with three shards and their index."""
    tensors = load_file(folder / "model.safetensors")
    shards = [folder / f"model-{number:05}-of-00003.safetensors" for number in (1, 2, 3)]
    file_of = {name: shards[index % 3].name for index, name in enumerate(tensors)}
    for shard in shards:
        save_file({name: tensors[name] for name in tensors if file_of[name] == shard.name}, shard)
    index = {"metadata": {"total_size": 1}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (folder / "model.safetensors").unlink()
    return shards
