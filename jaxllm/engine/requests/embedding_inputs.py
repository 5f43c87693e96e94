"""Turns an embedding's input into checked tokens, as the model's pooling files ask."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

import jaxllm._checks as check
from jaxllm.errors import InvalidArgumentError, PromptTooLongError
from jaxllm.files.contents.pooling_files import Pooling
from jaxllm.pooling_params import PoolingParams
from jaxllm.text.chat_template import render_chat
from jaxllm.text.tokenizer import Tokenizer

# A long text is tokenized only as far as it is needed. So far from a cut, no token depends on it.
_USUAL_CHARACTERS_PER_TOKEN, _SPARE_TOKENS = 8, 512


class EmbeddingInputs:
    def __init__(
        self,
        pooling: Pooling,
        require_tokenizer: Callable[[str], Tokenizer],
        chat_template: str | None,
        max_length: int,
        hidden_size: int,
    ) -> None:
        self.pooling, self.hidden_size = pooling, hidden_size
        self.max_length = min(max_length, pooling.max_length or max_length)
        self._require_tokenizer, self._chat_template = require_tokenizer, chat_template

    def resolve(self, params: Any) -> tuple[Pooling, int | None]:
        """A request's own pooling, and the length to which its input is cut, if any."""
        if not isinstance(params, PoolingParams | None):
            check.refuse("pooling_params", "a PoolingParams, or one for each prompt", params)
        params, pooling = replace(params or PoolingParams()), self.pooling  # checked again
        if params.dimensions is not None:
            dimensions = check.integer("dimensions", params.dimensions, 1, self.hidden_size)
            pooling = replace(pooling, dimensions=dimensions)
        if params.use_activation is not None:
            pooling = replace(pooling, normalizes=params.use_activation)
        if (cut := params.truncate_prompt_tokens) is not None:
            check.integer("truncate_prompt_tokens", cut, -1, self.max_length)
        return pooling, self.max_length if cut == -1 else cut

    def tokens_of(self, text: str | None, given_ids: Any, cut: int | None) -> Any:
        """Ids that were given are cut as they are, and are still unchecked."""
        if given_ids is None:
            if not isinstance(text, str):
                check.refuse("a prompt", "text", text)
            return self._tokenize(text, cut)
        token_ids = given_ids.tolist() if hasattr(given_ids, "tolist") else given_ids
        if not isinstance(token_ids, list | tuple | range):
            check.refuse("prompt_token_ids", "a list of token ids", given_ids)
        if not cut and token_ids[self.max_length :]:
            raise self._too_long()
        return token_ids[:cut]

    def _tokenize(self, text: str, cut: int | None) -> list[int]:
        limit = cut or self.max_length
        size = _USUAL_CHARACTERS_PER_TOKEN * (limit + _SPARE_TOKENS)
        while len(token_ids := self._encode(text[:size])) <= limit + _SPARE_TOKENS:
            if size >= len(text):
                break
            size *= 2
        if len(token_ids) <= limit:
            return token_ids
        if not cut:
            raise self._too_long()
        if cut <= len(ending := self._ending):
            check.refuse(
                "truncate_prompt_tokens", f"above the {len(ending)} that end each input", cut
            )
        return token_ids[: cut - len(ending)] + ending

    @cached_property
    def _ending(self) -> list[int]:
        """The tokens that follow every text, such as the EOS at which a model is pooled."""
        first, second = self._encode("a"), self._encode("7")
        count = sum(takewhile(bool, map(eq, reversed(first), reversed(second))))
        return first[len(first) - count :]

    def _encode(self, text: str) -> list[int]:
        tokenizer, pooling = self._require_tokenizer("a text prompt"), self.pooling
        if not pooling.uses_chat_template:
            return tokenizer.encode(pooling.prompt + text, add_special_tokens=True)
        if self._chat_template is None:
            raise InvalidArgumentError(
                "the model's pooling files need a chat template; it has none"
            )
        system = [{"role": "system", "content": pooling.prompt}] if pooling.prompt else []
        rendered = render_chat(
            self._chat_template,
            [*system, {"role": "user", "content": text}],
            add_generation_prompt=pooling.add_generation_prompt,
            continue_final_message=False,
            variables={**tokenizer.special_tokens, "tools": None, "documents": None},
        )
        return tokenizer.encode(rendered, add_special_tokens=False)

    def _too_long(self) -> PromptTooLongError:
        origin = "max_seq_length" if self.max_length == self.pooling.max_length else "max_model_len"
        return PromptTooLongError(
            f"an input is too long to embed. This model's maximum context length is "
            f"{self.max_length} tokens ({origin}); truncate_prompt_tokens=-1 cuts longer inputs"
        )
