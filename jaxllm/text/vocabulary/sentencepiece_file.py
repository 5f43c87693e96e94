"""Reads SentencePiece's `tokenizer.model`."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf import (  # type: ignore[import-untyped]
    descriptor_pb2,
    descriptor_pool,
    message,
    message_factory,
)

from jaxllm.errors import InvalidArgumentError
from jaxllm.text.vocabulary.definition import (
    Definition,
    TokenType,
    add_tokens,
    sentencepiece_definition,
)

# The parts of the file's schema that matter here: each field's number, type and default. The
# schema that the sentencepiece package ships runs only on the very newest protobuf.
_SCHEMA: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Piece": {"text": (1, "bytes", None), "score": (2, "float", None), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", None),
        "bos_piece": (46, "bytes", "<s>"),
        "eos_piece": (47, "bytes", "</s>"),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", None),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
        "escape_whitespaces": (5, "bool", "true"),
    },
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer": (2, "Trainer", None),
        "normalizer": (3, "Normalizer", None),
    },
}
_BPE = 2


def read_sentencepiece(
    data: bytes, added: Mapping[int, str], adds_space: bool | None, is_legacy: bool
) -> tuple[Definition, Mapping[str, str]]:
    """Also returns the special tokens that the file names. The rest is from the config."""
    try:
        model = _model_class().FromString(data)
        tokens = [piece.text.decode() for piece in model.pieces]
        bos, eos = model.trainer.bos_piece.decode(), model.trainer.eos_piece.decode()
    except (message.DecodeError, UnicodeDecodeError):
        tokens = []
    # The settings come last, so a file that is cut between two pieces has none.
    if not tokens or not model.HasField("normalizer"):
        raise InvalidArgumentError("is incomplete, or neither a SentencePiece nor a tiktoken file")
    trainer, normalizer = model.trainer, model.normalizer
    unsupported = {
        "a model_type other than BPE": trainer.model_type != _BPE,
        "rules that normalize text": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        "no escape_whitespaces": not normalizer.escape_whitespaces,
    }
    if found := [name for name, is_set in unsupported.items() if is_set]:
        raise InvalidArgumentError(f"has {' and '.join(found)}, which is not supported")
    types: list[int] = [piece.type for piece in model.pieces]
    scores = [piece.score for piece in model.pieces]
    add_tokens(tokens, types, added, TokenType.USER_DEFINED)
    adds_space = normalizer.add_dummy_prefix if adds_space is None else adds_space
    space_before = "never" if not adds_space else "always" if is_legacy else "first"
    named = {"bos_token": bos, "eos_token": eos}
    if TokenType.UNKNOWN in types:
        named["unk_token"] = tokens[types.index(TokenType.UNKNOWN)]
    named = {name: token for name, token in named.items() if token in tokens}
    return sentencepiece_definition(tokens, types, scores, space_before), named


@cache
def _model_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="model")
    kinds = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _SCHEMA.items():
        own = file.message_type.add(name=message_name)
        for name, (number, kind, default) in fields.items():
            label = kinds.LABEL_REPEATED if name == "pieces" else kinds.LABEL_OPTIONAL
            field = own.field.add(name=name, number=number, label=label, default_value=default)
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
