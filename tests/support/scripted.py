"""Real checkpoints that are arranged to say chosen things, with a byte-level tokenizer."""

import json

import tokenizers
import torch

from tests.support.families import VOCAB_SIZE, make_reference

WORDS = ["EN", "D!x", "ough", " once", " upon", " a", " time", "hello"]
SPECIAL = ["<s>", "</s>", "<eot>", "<pad>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    """256 bytes, then `WORDS` and `SPECIAL`. The model's ids beyond those have no text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [word.replace(" ", "Ġ") for word in WORDS]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
    return tokenizer


TOKENIZER = byte_tokenizer()


def ids(*pieces):
    return [TOKENIZER.token_to_id(piece.replace(" ", "Ġ")) for piece in pieces]


def byte_ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False).ids


def save_tokenizer(folder):
    TOKENIZER.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_scripted(folder, scripts, nan_token):
    """In each script, a token is always followed by the next. `nan_token` embeds to NaN."""
    model = make_reference("llama", hidden_size=VOCAB_SIZE, num_hidden_layers=1)
    with torch.no_grad():
        layer = model.model.layers[0]
        for weight in (layer.self_attn.o_proj, layer.mlp.down_proj, model.lm_head):
            weight.weight.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(VOCAB_SIZE))
        model.model.embed_tokens.weight[nan_token] = torch.nan
        for script in scripts:
            model.lm_head.weight[script[1:], script[:-1]] = 2
    model.save_pretrained(folder)
    save_tokenizer(folder)
