"""Tokenizers rebuilt from GGUF metadata, against the ones that the metadata came from."""

import json

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType
from tokenizers import pre_tokenizers

from jaxllm.errors import CheckpointError
from jaxllm.files.contents.tokenizer_files import read_tokenizer
from jaxllm.files.opening import find_folder
from tests.support.gguf_files import byte_level_vocabulary, write_raw
from tests.support.vocabularies import PATTERNS, awkward_texts, train_sentencepiece


def _rebuilt(tmp_path, metadata):
    write_raw(tmp_path / "vocabulary.gguf", metadata)
    return read_tokenizer(find_folder(tmp_path / "vocabulary.gguf"))


def _byte_level(pre):
    """Trained on unsplit text, so that any other split would give other tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, special_tokens=["<s>"], initial_alphabet=to_bytes.alphabet()
    )
    tokenizer.train_from_iterator(awkward_texts(0), trainer)
    definition = json.loads(tokenizer.to_str())
    definition["model"]["vocab"]["unmerged"] = tokenizer.get_vocab_size()
    definition["model"]["ignore_merges"] = pre in ("tekken", "llama-bpe")
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if pre in PATTERNS:
        steps = [pre_tokenizers.Split(tokenizers.Regex(PATTERNS[pre]), "isolated"), to_bytes]
    else:
        steps = [pre_tokenizers.Digits(True)] * (pre == "smollm") + [
            pre_tokenizers.ByteLevel(False)
        ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize("pre", ["tekken", "llama-bpe", "qwen2", "smollm", "gpt-2"])
def test_byte_level(pre, tmp_path):
    original = _byte_level(pre)
    metadata = byte_level_vocabulary(json.loads(original.to_str()), pre, size=1000)
    tokenizer = _rebuilt(tmp_path, metadata | {"tokenizer.ggml.bos_token_id": 0})
    for text in [*awkward_texts(1), "unmerged", "<s> a<think>\n<s>", "[PAD999]"]:
        expected = original.encode(text).ids
        assert tokenizer.encode(text, False) == expected, text
        assert tokenizer.decode(expected) == original.decode(expected, skip_special_tokens=False)
    assert tokenizer.encode("", True) == [0] * (pre in ("tekken", "llama-bpe"))
    assert tokenizer.special_ids == {0}
    assert not tokenizer.has_token(999)


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece(adds_space, tmp_path):
    model = train_sentencepiece(add_dummy_prefix=adds_space)
    original = sentencepiece.SentencePieceProcessor(model_proto=model)
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": original.id_to_piece(list(range(500))),
        "tokenizer.ggml.scores": original.get_score(list(range(500))),
        "tokenizer.ggml.token_type": list(map(int, types + [TokenType.NORMAL] * 241)),
        "tokenizer.ggml.add_space_prefix": None if adds_space else False,
        "tokenizer.ggml.add_eos_token": True,
    }
    tokenizer = _rebuilt(tmp_path, metadata)
    for text in awkward_texts(1):
        expected = original.encode(text)
        assert tokenizer.encode(text, True) == [1, *expected, 2], text
        assert tokenizer.decode(expected) == text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer.ggml.model is 'bert'"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"merges": None}, "lacks the metadata tokenizer.ggml.merges"),
        ({"tokens": ["a", "b", "a"]}, "the token 'a' twice"),
        ({"tokens": [1, 2, 3]}, "not a list of str"),
        ({"token_type": [1]}, "3 tokens, but 1 of"),
    ],
)
def test_refusals_advise_another_tokenizer(changes, message, tmp_path):
    fields = {"model": "gpt2", "pre": "tekken", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in (fields | changes).items()}
    with pytest.raises(CheckpointError, match=f"{message}.* tokenizer="):
        _rebuilt(tmp_path, metadata)
