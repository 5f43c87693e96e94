"""Writes a Hugging Face folder as a GGUF file, with llama.cpp's own writer, names and decoders."""

import json
import struct
import zlib

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

_ARCHITECTURES = {"mistral": "llama", "ministral3": "mistral3"}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "vocab_size": "vocab_size",
}
_ROPE_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "mscale_all_dim": "yarn_log_multiplier",
}
# Where a block keeps `d` and `dmin`, and sizes for them at which random values spread by about 1.
_RANDOM_SCALES = {
    Type.Q2_K: {80: 1 / 13, 82: 1.5 / 13},
    Type.Q3_K: {108: 1 / 43},
    Type.Q4_K: {0: 1 / 260, 2: 7.5 / 260},
    Type.Q5_K: {0: 1 / 530, 2: 15.5 / 530},
    Type.Q6_K: {208: 1 / 1370},
    Type.IQ4_NL: {0: 1 / 68},
    Type.IQ4_XS: {0: 1 / 1260},
}


class _Writer(gguf.GGUFWriter):
    """Also writes an empty list, as a tokenizer without merges needs."""

    def _pack_val(self, val, vtype, *arguments, **keywords):
        if isinstance(val, list) and not val:
            return struct.pack("<IIQ", vtype, gguf.GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, *arguments, **keywords)


def write_gguf(
    hf_folder, path, type_of=lambda name: Type.F32, *, metadata=None, tensors=None, **options
):
    """Returns the float32 weights that the file stands for, by Hugging Face name and in its order.

    `type_of` gives a matrix's type from its GGUF name; vectors are always F32. Types that
    `gguf` cannot encode are random blocks. `metadata` and `tensors` add, replace or, with None,
    remove entries. `options` are `GGUFWriter`'s.
    """
    config = json.loads((hf_folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"]
    )
    stored, exact = {}, {}
    for hf_name, values in load_file(hf_folder / "model.safetensors").items():
        name = names.get_name(hf_name, try_suffixes=(".weight", ".bias"))
        kind = type_of(name) if values.ndim == 2 else Type.F32
        data = _encode(values.astype(np.float32), kind, seed=zlib.crc32(values.tobytes()))
        exact[hf_name] = gguf.dequantize(data, kind).astype(np.float32)
        if architecture in ("llama", "mistral3") and name.split(".")[-2] in ("attn_q", "attn_k"):
            halves = data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stored[name] = data, kind
    rope = config["rope_parameters"]
    fields = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    fields["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    fields["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        stored["rope_freqs.weight"] = _llama3_divisors(rope, config["head_dim"]), Type.F32
    elif rope["rope_type"] != "default":
        fields |= {f"rope.scaling.{_ROPE_KEYS[key]}": rope[key] for key in _ROPE_KEYS.keys() & rope}
    fields = {f"{architecture}.{key}": value for key, value in fields.items()}
    fields["general.architecture"] = architecture
    if (hf_folder / "tokenizer.json").exists():
        fields |= _folder_vocabulary(hf_folder, config["vocab_size"])
    stored |= {name: (values, None) for name, values in (tensors or {}).items()}
    write_raw(path, fields | (metadata or {}), stored, **options)
    return exact


def write_raw(path, metadata, tensors=None, **options):
    """`tensors` are pairs of data and type, by GGUF name."""
    metadata = dict(metadata)
    writer = _Writer(path, metadata.pop("general.architecture", "llama"), **options)
    if alignment := metadata.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in metadata.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            is_count = kind == gguf.GGUFValueType.INT32 and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else kind)
    for name, (data, kind) in (tensors or {}).items():
        if data is not None:
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def byte_level_vocabulary(definition, pre, size=0):
    """The metadata for a `tokenizer.json`, padded to `size` tokens."""
    added = {token["id"]: token for token in definition["added_tokens"]}
    texts = {id_: text for text, id_ in definition["model"]["vocab"].items()}
    texts |= {id_: token["content"] for id_, token in added.items()}
    types = dict.fromkeys(texts, gguf.TokenType.NORMAL) | {
        id_: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for id_, token in added.items()
    }
    ids = range(max(size, len(texts)))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [texts.get(id_, f"[PAD{id_}]") for id_ in ids],
        "tokenizer.ggml.token_type": [int(types.get(id_, gguf.TokenType.UNUSED)) for id_ in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in definition["model"]["merges"]],
    }


def _folder_vocabulary(folder, size):
    definition = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    fields = byte_level_vocabulary(definition, "gpt-2", size)
    for name in ("bos", "eos"):
        if token := config.get(f"{name}_token"):
            text = token["content"] if isinstance(token, dict) else token
            fields[f"tokenizer.ggml.{name}_token_id"] = fields["tokenizer.ggml.tokens"].index(text)
    adds_bos = (definition["post_processor"] or {}).get("type") == "TemplateProcessing"
    template = config.get("chat_template")
    return fields | {"tokenizer.ggml.add_bos_token": adds_bos, "tokenizer.chat_template": template}


def _encode(values, kind, seed):
    if kind not in _RANDOM_SCALES:
        return gguf.quantize(values, kind)
    (num_rows, width), (num_values, num_bytes) = values.shape, gguf.GGML_QUANT_SIZES[kind]
    assert width % num_values == 0, f"{kind.name} needs rows of a multiple of {num_values}"
    rng = np.random.default_rng(seed)
    blocks = rng.integers(256, size=(num_rows, width // num_values, num_bytes), dtype=np.uint8)
    spread = rng.uniform(0.5, 1.5, (*blocks.shape[:2], 1)) * width**-0.5
    for offset, size in _RANDOM_SCALES[kind].items():
        scale = spread * size * rng.uniform(0.9, 1.1, spread.shape)
        blocks[..., offset : offset + 2] = scale.astype("<f2").view(np.uint8)
    return blocks.reshape(num_rows, -1)


def _llama3_divisors(rope, head_dim):
    frequencies = np.float32(rope["rope_theta"]) ** -(np.arange(0, head_dim, 2, "f4") / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    ends = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return (1 / np.interp(turns, ends, [1 / rope["factor"], 1])).astype(np.float32)
