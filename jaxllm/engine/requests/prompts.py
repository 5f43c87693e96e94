"""Turns one prompt, with any images and audio, into checked tokens that fit the context."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import jaxllm._checks as check
from jaxllm.engine.requests.embedding_inputs import EmbeddingInputs
from jaxllm.engine.requests.media import inputs as media_inputs
from jaxllm.engine.requests.media import placing
from jaxllm.engine.requests.media.inputs import MediaInputs
from jaxllm.engine.requests.media.placing import Expanded
from jaxllm.engine.requests.media.prompts import MediaPrompt
from jaxllm.engine.scheduling.media import PromptMedia
from jaxllm.engine.scheduling.sequence import Salts
from jaxllm.errors import InvalidArgumentError, PromptTooLongError
from jaxllm.text.long_text import LazyTokens
from jaxllm.text.media_parts import MediaPart, has_media, take_media
from jaxllm.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]

# Far above any tokenizer's, so it only spares us tokenizing text that cannot fit.
_MAX_CHARACTERS_PER_TOKEN = 256
# Text is tokenized at once if it is short, or about as long as prompts that fit.
_SHORT_TEXT_BYTES, _USUAL_BYTES_PER_TOKEN = 2**17, 5
_MAX_SALT_CHARACTERS = 4096
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"} | media_inputs.PROMPT_KEYS


class CheckedPrompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    salts: Salts
    media: PromptMedia | None = None


@dataclass
class PromptReader:
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    media: MediaInputs = field(default_factory=MediaInputs)

    def check_prompt(self, prompt: Any, has_output: bool = True) -> CheckedPrompt:
        text, given_ids, salts = self.split_prompt(prompt)
        if isinstance(prompt, Mapping) and isinstance(prompt.get("multi_modal_data"), Expanded):
            expanded = prompt["multi_modal_data"]  # by `render_prompt`
        elif expanded := self._expand(prompt, text, given_ids):
            given_ids = expanded.token_ids
        if given_ids is None:
            given_ids = self.encode(text, add_special_tokens=True)
        self.require_room(given_ids, has_output)
        token_ids = self._shared_ids(given_ids)
        self.require_room(token_ids, has_output)
        return self._with_media(CheckedPrompt(text, token_ids, salts), expanded)

    def check_embedding_prompt(
        self, prompt: Any, inputs: EmbeddingInputs, cut: int | None
    ) -> CheckedPrompt:
        text, given_ids, salts = self.split_prompt(prompt)
        if media_inputs.has_media_data(prompt):  # which is cut only once it is expanded
            given_ids = inputs.tokens_of(text, given_ids, None)
        if expanded := self._expand(prompt, text, given_ids):
            given_ids = expanded.token_ids
        token_ids = self._shared_ids(inputs.tokens_of(text, given_ids, cut))
        return self._with_media(CheckedPrompt(text, token_ids, salts), expanded)

    def render_prompt(
        self,
        render: Callable[..., str],
        conversation: Any,
        mm_processor_kwargs: Mapping[str, Any] | None,
        add_special_tokens: bool,
    ) -> Prompt:
        """It fetches and prepares the chat's media, and expands the tokens but not the text."""
        parts: list[MediaPart] = []
        if has_media(conversation):
            conversation, parts = take_media(conversation)
        if not parts:
            text = render(conversation)
            return {"prompt": text, "prompt_token_ids": self.encode(text, add_special_tokens)}
        encode = partial(self._encode_whole, add_special_tokens=add_special_tokens)
        media_prompt = self._media_prompt(parts, mm_processor_kwargs)
        text, expanded = media_prompt.from_chat(partial(render, conversation), encode)
        return {
            "prompt": text,
            "prompt_token_ids": expanded.token_ids,
            "multi_modal_data": expanded,
        }

    def split_prompt(self, prompt: Any) -> tuple[str | None, Any, Salts]:
        """A prompt's text, its unchecked token ids, and its salts."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields.keys() & {"prompt", "prompt_token_ids"}:
            check.refuse("a prompt", "text or {'prompt_token_ids': [...]}", prompt)
        for key in fields.keys() - _PROMPT_KEYS:
            if fields[key] is not None:
                raise InvalidArgumentError(f"{key!r} in a prompt is not supported")
        text, given_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if not isinstance(text, str | None):
            check.refuse("a prompt", "text", text)
        return text, given_ids, _salts(fields.get("cache_salt"))

    def encode(self, text: Any, add_special_tokens: bool) -> Sequence[int]:
        """A list of tokens, or `LazyTokens` if the text is far too long for the context."""
        tokenizer = self.check_text(text)
        limit = max(_SHORT_TEXT_BYTES, _USUAL_BYTES_PER_TOKEN * self.max_model_len)
        if len(text) <= limit and len(text.encode(errors="ignore")) <= limit:
            return tokenizer.encode(text, add_special_tokens)
        token_ids = LazyTokens(tokenizer, text, add_special_tokens)
        if token_ids.count_up_to(self.max_model_len) >= self.max_model_len:
            return token_ids
        return tokenizer.encode(text, add_special_tokens)  # so that no seam can change a prompt

    def check_text(self, text: Any) -> Tokenizer:
        if not isinstance(text, str):
            check.refuse("a prompt", "text", text)
        if len(text) > self.max_model_len * _MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return self.require_tokenizer("a text prompt")

    def require_room(self, token_ids: Any, has_output: bool = True) -> None:
        """It only counts the tokens, so they need not have been checked."""
        if isinstance(token_ids, LazyTokens):
            raise self._too_long(f"at least {token_ids.count_up_to(self.max_model_len)} tokens")
        longest = self.max_model_len - has_output
        if isinstance(token_ids, list | tuple | array) and len(token_ids) > longest:
            raise self._too_long(f"{len(token_ids)} tokens", has_output)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer, but skip_tokenizer_init=True")
        return self.tokenizer

    def _expand(self, prompt: Any, text: Any, given_ids: Any) -> Expanded | None:
        """None if the prompt has no media."""
        if isinstance(prompt, str) or not (parts := media_inputs.read_parts(prompt)):
            return None
        own = self._media_prompt(parts, prompt.get("mm_processor_kwargs"))
        if given_ids is None:
            self.check_text(text)
            return own.from_text(text, partial(self._encode_whole, add_special_tokens=True))
        self.require_room(given_ids, has_output=False)
        return own.from_tokens(self._shared_ids(given_ids))

    def _media_prompt(self, parts: list[MediaPart], options: Any) -> MediaPrompt:
        def check_rows(num_rows: int) -> None:
            if num_rows > self.max_model_len:
                raise self._too_long(f"at least {num_rows} tokens")

        return MediaPrompt(self.media, parts, options, self.require_tokenizer, check_rows)

    def _with_media(self, prompt: CheckedPrompt, expanded: Expanded | None) -> CheckedPrompt:
        if expanded is None:
            return prompt
        expanded.require_kept(prompt.token_ids)
        media = placing.place(expanded, self.media.towers, prompt.salts)
        return prompt._replace(salts=prompt.salts + expanded.salts(), media=media)

    def _encode_whole(self, text: str, add_special_tokens: bool) -> list[int]:
        if isinstance(token_ids := self.encode(text, add_special_tokens), LazyTokens):
            self.require_room(token_ids)
        return list(token_ids)

    def _shared_ids(self, given_ids: Any) -> list[int]:
        if not (token_ids := check.token_ids("prompt_token_ids", given_ids, self.vocab_size)):
            raise InvalidArgumentError("the prompt is empty")
        return list(map(self._all_token_ids.__getitem__, token_ids))

    @cached_property
    def _all_token_ids(self) -> list[int]:
        """Prompts share these objects, and so take 8 bytes a token where they would take 40."""
        return list(range(self.vocab_size))

    def _too_long(self, size: str, has_output: bool = True) -> PromptTooLongError:
        # Agents look for OpenAI's or Anthropic's words, and then shorten their history.
        return PromptTooLongError(
            f"prompt is too long: {size} > {self.max_model_len - has_output} maximum. "
            f"A prompt of {size} leaves no room for output. This model's maximum context length "
            f"is {self.max_model_len} tokens (max_model_len={self.max_model_len})"
        )


def _salts(cache_salt: Any) -> Salts:
    if cache_salt is None:
        return ()
    if not isinstance(cache_salt, str) or len(cache_salt) > _MAX_SALT_CHARACTERS:
        # Unlike other values it is not quoted, since it may be a secret.
        raise InvalidArgumentError(
            f"cache_salt must be a string of at most {_MAX_SALT_CHARACTERS:,} characters"
        )
    return ((0, cache_salt.encode(errors="surrogatepass")),) if cache_salt else ()
