"""Small random models that see or hear, and a check of their towers against transformers'."""

import json
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
import torch
import transformers
from flax import nnx
from safetensors.torch import load_file

from jaxllm.files.folder import ModelFolder
from jaxllm.media.decoding import decode_audio, decode_image
from jaxllm.models import find_family
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.inspect import name_of
from pallas_kernels.backend import Backend
from tests.support.families import VARIANTS, VOCAB_SIZE, make_reference, randomize
from tests.support.helpers import TOLERANCE
from tests.support.pictures import open_picture

_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
# `written` has what a published template writes for each type of part.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else written[part.type] }}{% endfor %}{% endif %}\n\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


@dataclass(frozen=True)
class MediaFamily:
    """How to make a family's small model, and transformers' processor for it."""

    variant: str  # of its language model
    model_type: str
    fields: dict[str, Any]  # of the wrapper's config
    make_processor: Callable[[Any], Any]  # from a tokenizer
    written: dict[str, str]  # by modality, what its chat template writes for an item
    tokens: dict[str, str]  # its special tokens, by the tokenizer's attribute for each
    ids: dict[str, str]  # the fields of the wrapper's config that hold one of those tokens' ids
    more_tokens: tuple[str, ...] = ()
    text_fields: dict[str, Any] = field(default_factory=dict)  # changes to the variant


class MediaModel(NamedTuple):
    folder: Path
    reference: Any  # transformers' model
    processor: Any  # and its processor
    written: dict[str, str]


def make_tokenizer(family):
    """Bytes, and a merge of two newlines, which shows whether text was cut before tokenizing."""
    pieces = ["<pad>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([*_SPECIAL.values(), *family.tokens.values(), *family.more_tokens])
    assert inner.get_vocab_size() <= family.text_fields.get("vocab_size", VOCAB_SIZE)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, extra_special_tokens=dict(family.tokens), **_SPECIAL
    )


def save_media_model(family, folder, seed=0):
    """With its tokenizer, a chat template and its processor's files."""
    tokenizer, (text_type, text) = make_tokenizer(family), VARIANTS[family.variant]
    text = make_reference(text_type, **text | family.text_fields).config.to_dict()
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in family.ids.items()}
    fields = json.loads(json.dumps(family.fields)) | ids | {"text_config": text}
    config = transformers.AutoConfig.for_model(family.model_type, **fields)
    model = transformers.AutoModelForMultimodalLM.from_config(config, dtype=torch.float32)
    randomize(model.eval(), seed)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):  # it scaled by one axis alone
            layer.weight.data *= layer.weight[0, ..., 0].numel() ** -0.5
    model.save_pretrained(folder)
    # Without torchvision there are no video processors, and None must do for one.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = family.make_processor(tokenizer)
    processor.chat_template = f"{{% set written = {family.written!r} %}}{_TEMPLATE}"
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(processor.chat_template)
    (folder / "processor_config.json").write_text(processor.to_json_string())
    return MediaModel(folder, model, processor, family.written)


def load_tower(folder, modality="image", dtype="float32"):
    """The tower with its weights, and its processor, as the folder's files give them."""
    files = ModelFolder(folder)
    config = HFConfig(files.read_json("config.json"))
    [spec] = (x for x in find_family(config).towers if x.modality == modality)
    stored = {k: x for path in files.weight_files() for k, x in load_file(path).items()}
    tensors = {path: x for name, x in stored.items() if (path := spec.path_of(name))}
    tensors = {path: x for path, x in tensors.items() if x.is_floating_point()}  # not counters
    tower = spec.build(config, jnp.dtype(dtype))
    for path, parameter in nnx.iter_graph(tower):
        if isinstance(parameter, nnx.Param):
            name = name_of(path)
            assert spec.path_of(spec.name_of(name)) == name
            if name.endswith(spec.gains):
                tensors.setdefault(name, torch.ones(parameter.shape))
            assert tensors[name].shape == parameter.shape, name
            parameter.set_value(jnp.asarray(tensors.pop(name).float().numpy(), parameter.dtype))
    assert [path for path in tensors if not path.startswith(spec.unused)] == []
    return tower, pickle.loads(pickle.dumps(spec.read_processor(config, files.read_json)))


@partial(jax.jit, static_argnums=(0, 4))
def _call(graph, weights, arrays, size, backend):
    return nnx.merge(graph, weights)(arrays, size, backend)


def encode(tower, prepared, backend=None):
    """An item's rows, with each crop in the least bucket that holds it."""
    rows = []
    for crop in prepared.crops:
        bucket = min(size for size in tower.buckets if size >= crop.size)
        arrays, size = tower.pad(crop, bucket), np.int32(crop.size)
        padded = _call(*nnx.split(tower), arrays, size, backend or Backend())
        assert len(padded) == tower.num_rows(bucket)
        rows.append(np.asarray(padded, np.float32)[: crop.num_rows])
    return np.concatenate(rows)


def decoder_inputs(reference, inputs):
    """The keywords with which transformers calls its language model, which then does not run."""
    seen = {}

    def stop(_, __, keywords):
        seen.update(keywords)
        raise InterruptedError

    decoder = reference.get_decoder()
    hook = decoder.register_forward_pre_hook(stop, with_kwargs=True)
    try:
        with torch.no_grad():
            reference(**inputs, use_cache=False)
    except InterruptedError:
        return seen
    finally:
        hook.remove()
    raise AssertionError("the language model was not called")


def assert_tower_matches(model, files, options=None, modality="image", their_options=None):
    """From the files' bytes to the prompt's ids, their embeddings and M-RoPE's positions."""
    tower, processor = load_tower(model.folder, modality)
    processor, written = processor.with_options(options or {}), model.written[modality]
    assert written == processor.placeholder.join(processor.markers)
    if modality == "image":
        decoded, media = map(decode_image, files), {"images": [list(map(open_picture, files))]}
    else:
        decoded = [decode_audio(file, processor.sampling_rate) for file in files]
        media = {"audio": decoded}
    items = list(map(processor.prepare, decoded))
    prompt = "".join(f"{index}\n{written}\n" for index in range(len(files)))
    keywords = {"add_special_tokens": False} | (their_options or options or {})
    inputs = model.processor(text=[prompt], **media, **keywords, return_tensors="pt")

    tokenizer = model.processor.tokenizer
    first, *rest = prompt.split(processor.placeholder)
    text = first + "".join(item.text + after for item, after in zip(items, rest, strict=True))
    ids = np.array(tokenizer.encode(text, add_special_tokens=False))
    assert ids.tolist() == inputs["input_ids"][0].tolist()
    at = np.flatnonzero(ids == tokenizer.convert_tokens_to_ids(processor.row_token))
    theirs = decoder_inputs(model.reference, inputs)
    expected = theirs["inputs_embeds"][0].numpy()[at]
    rows = np.concatenate([encode(tower, item) for item in items])
    assert rows.shape == expected.shape
    # The second bound is for rows that are far smaller than 1.
    assert np.abs(rows - expected).max() < TOLERANCE * min(1, np.abs(expected).max())
    ends = np.cumsum([item.num_rows for item in items])
    for item, own in zip(items, np.split(at, ends[:-1]), strict=True):
        if item.rope_positions is not None:
            positions = theirs["position_ids"][-3:, 0].numpy()
            start = positions[0, own[0] - 1] + 1
            np.testing.assert_array_equal(start + item.rope_positions, positions[:, own])
            assert (positions[:, own[-1] + 1] == start + item.rope_positions.max() + 1).all()
