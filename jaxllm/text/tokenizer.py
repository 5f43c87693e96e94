"""A checkpoint's `tokenizer.json`, with the special tokens named in its config."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from jaxllm.errors import CheckpointError, InvalidArgumentError
from jaxllm.text.vocabulary.definition import Definition
from jaxllm.text.vocabulary.pre_tokenizers import LETTER_OF_BYTE

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}


class Tokenizer:
    def __init__(
        self, definition: Definition, config: Mapping[str, Any], origin: str = "tokenizer.json"
    ) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
            self._backend.encode("")  # which is when a broken post-processor shows
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in the library is no Exception
            raise CheckpointError(f"{origin} is not a tokenizer: {error!s:.300}") from None
        # Training scripts often leave these switched on in the file.
        self._backend.no_truncation()
        self._backend.no_padding()
        self.special_tokens = named_tokens(config)
        self._register_declared_tokens(config)
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        eos = self.special_tokens.get("eos_token")
        self.eos_token_id: int | None = None if eos is None else self._backend.token_to_id(eos)
        self._texts: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self._backend.encode_batch_fast, text, add_special_tokens).ids

    def encode_with_offsets(self, text: str) -> tokenizers.Encoding:
        return _encode(self._backend.encode_batch, text, add_special_tokens=False)

    def tokens_around(self, text: str) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` adds before and after it."""
        encoding = _encode(self._backend.encode_batch, text, add_special_tokens=True)
        own = [index for index, source in enumerate(encoding.sequence_ids) if source is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens are kept. Ids that the tokenizer lacks give no text."""
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def text_of(self, token_id: int) -> str:
        """The token as it reads within a text. Alone, SentencePiece's lose their leading space."""
        if (text := self._texts.get(token_id)) is None:
            text = self._texts[token_id] = self.decode_after(*self.plain_context, [token_id])
        return text

    def decode_after(self, context: list[int], context_text: str, token_ids: list[int]) -> str:
        """The text that `token_ids` add to `context`, which decides their leading space."""
        text = self.decode(context + token_ids)
        if text.startswith(context_text):
            return text[len(context_text) :]
        # SentencePiece voids a whole run of byte tokens for one bad byte, context included.
        return self.decode(token_ids)

    @cached_property
    def plain_context(self) -> tuple[list[int], str]:
        """The tokens and the text of one letter, for when there is no usable context."""
        try:
            token_ids = self.encode("a", add_special_tokens=False)
        except InvalidArgumentError:  # it is asked for in a step, which must not fail for this
            token_ids = []
        return token_ids, self.decode(token_ids)

    def token_text(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """The token's UTF-8, even if that is only part of a character."""
        text, spelt = self.decode([token_id]), self.token_text(token_id)
        if "\ufffd" in text:
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", spelt):
                return bytes.fromhex(match[1])
            if _BYTE_OF_LETTER.keys() >= set(spelt):
                return bytes(map(_BYTE_OF_LETTER.__getitem__, spelt))
        return text.encode()

    def added_token_id(self, text: str) -> int | None:
        added = self._backend.get_added_tokens_decoder()
        return next((id_ for id_, token in added.items() if token.content == text), None)

    def to_json(self) -> str:
        return self._backend.to_str()

    def has_token(self, token_id: int) -> bool:
        return self._backend.id_to_token(token_id) is not None

    def _register_declared_tokens(self, config: Mapping[str, Any]) -> None:
        """A fine-tune may declare new tokens in the config alone, or make known ones special."""
        known = {x.content: x for x in self._backend.get_added_tokens_decoder().values()}
        changed = []
        for _, token in sorted(declared_tokens(config).items()):
            if not (earlier := known.get(token.content)):
                token.special |= token.content in self.special_tokens.values()
                changed.append(known.setdefault(token.content, token))
            elif token.special and not earlier.special:
                earlier.special = True
                changed.append(earlier)
        self._backend.add_tokens(changed)
        self._backend.add_special_tokens([x for x in all_special_tokens(config) if x not in known])


def _encode(
    encode_batch: Callable[..., Any], text: str, add_special_tokens: bool
) -> tokenizers.Encoding:
    """Only the methods for batches release the GIL, without which a prompt stalls the engine."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the prompt is not valid Unicode: {error}") from None
    try:
        return encode_batch([text], add_special_tokens=add_special_tokens)[0]
    except Exception as error:  # such as an unknown character, without a token for those
        raise InvalidArgumentError(f"the tokenizer cannot encode the prompt: {error}") from None


def all_special_tokens(config: Mapping[str, Any]) -> list[str]:
    listed = [
        _read_token(name, token).content
        for name in _TOKEN_LISTS
        if isinstance(config.get(name), list)
        for token in config[name]
    ]
    return [*named_tokens(config).values(), *listed]


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """Tokens by names like `eos_token`. Multimodal models have more in `extra_special_tokens`."""
    extra = config.get("extra_special_tokens")
    fields = {**config, **extra} if isinstance(extra, dict) else config
    return {
        name: _read_token(name, value).content
        for name, value in fields.items()
        if name.endswith("_token") and value and isinstance(value, str | dict)
    }


def declared_tokens(config: Mapping[str, Any]) -> dict[int, tokenizers.AddedToken]:
    name = "added_tokens_decoder"
    by_id = config.get(name) or {}
    if not isinstance(by_id, dict) or not all(re.fullmatch("[0-9]{1,9}", id_) for id_ in by_id):
        raise CheckpointError(f"tokenizer_config.json: {name} must map ids to tokens")
    return {int(id_): _read_token(name, token) for id_, token in by_id.items()}


def _read_token(name: str, given: Any) -> tokenizers.AddedToken:
    """`given` is a string, or an object with the string as its `content`."""
    fields = given if isinstance(given, dict) else {"content": given}
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if fields.get(flag) is not None}
    try:
        fields["content"].encode()
        return tokenizers.AddedToken(fields["content"], **flags)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CheckpointError(
            f"tokenizer_config.json or special_tokens_map.json: {name} has the bad token "
            f"{given!r:.200}"
        ) from None
