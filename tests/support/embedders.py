"""Tiny random embedding models, saved by sentence-transformers, which is also the oracle."""

import tempfile
from pathlib import Path

import numpy as np
import tokenizers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.families import make_variant
from tests.support.helpers import edit_json
from tests.support.scripted import TOKENIZER, save_tokenizer


def save_embedder(
    folder, variant="qwen3", mode="lasttoken", normalizes=True, *, is_chat=False, seed=0, **keywords
):
    """Returns the library's model, whose `encode(texts)` gives the expected vectors.

    A text is its bytes between <s> and </s>, or with `is_chat` a message in the chat template.
    """
    with tempfile.TemporaryDirectory() as name:
        source = Path(name)
        make_variant(variant, seed).save_pretrained(source)
        save_tokenizer(source)
        backend = tokenizers.Tokenizer.from_str(TOKENIZER.to_str())
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A </s>",
            special_tokens=[(x, backend.token_to_id(x)) for x in ("<s>", "</s>")],
        )
        backend.save(str(source / "tokenizer.json"))
        fields = {"eos_token": "</s>", "pad_token": "<pad>", "tokenizer_class": "TokenizersBackend"}
        fields |= {} if is_chat else {"chat_template": ...}
        edit_json(source / "tokenizer_config.json", **fields)
        decoder = modules.Transformer(name)
        parts = [decoder, modules.Pooling(decoder.get_embedding_dimension(), mode)]
        parts += [modules.Normalize()] if normalizes else []
        model = SentenceTransformer(modules=parts, device="cpu", **keywords)
        model.save(str(folder), create_model_card=False)
    return model


def vectors(llm, prompts, params=None):
    return np.array([x.outputs.embedding for x in llm.embed(prompts, params, use_tqdm=False)])


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
