"""Turns prompts and conversations into checked requests, on the caller's thread."""

import itertools
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jaxllm._checks as check
from jaxllm.engine.requests import media_inputs, media_placing
from jaxllm.engine.requests.defaults import GenerationDefaults
from jaxllm.engine.requests.embedding_inputs import EmbeddingInputs
from jaxllm.engine.requests.media_inputs import MediaInputs
from jaxllm.engine.requests.media_placing import Expanded
from jaxllm.engine.requests.media_prompts import MediaPrompt
from jaxllm.engine.requests.request import ReasoningParams, Request
from jaxllm.engine.requests.token_rules import TokenRules
from jaxllm.engine.sampling.settings import Lookups
from jaxllm.engine.scheduling.media import PromptMedia
from jaxllm.engine.scheduling.sequence import Salts
from jaxllm.errors import InvalidArgumentError, PromptTooLongError
from jaxllm.files.pooling_files import Pooling
from jaxllm.models.decoder import Parsers
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.chat_template import Conversation, read_template, render_chat
from jaxllm.text.detokenizer import decode_in_parts
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.long_text import LazyTokens
from jaxllm.text.media_parts import MediaPart, has_media, take_media
from jaxllm.text.thinking_budget import ThinkingBudget, ThoughtFormat
from jaxllm.text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None
PoolingSettings = PoolingParams | Sequence[PoolingParams] | None
Priorities = int | Sequence[int] | None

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
class InputProcessor:
    tokenizer: Tokenizer | None
    chat_templates: dict[str, str]
    defaults: GenerationDefaults
    vocab_size: int
    max_model_len: int
    grammars: GrammarCompiler | None
    eos_ids: frozenset[int] = frozenset()
    parsers: Parsers = field(default_factory=Parsers)
    pooling: Pooling = field(default_factory=Pooling)
    hidden_size: int = 0
    generation_obstacle: str | None = None  # why it can only embed
    max_logprobs: int = 20
    media: MediaInputs = field(default_factory=MediaInputs)
    _ids: itertools.count = field(default_factory=itertools.count)
    _thought_formats: dict[str, ThoughtFormat] = field(default_factory=dict)

    def requests(
        self,
        prompts: Any,
        params: Params,
        streams: bool,
        compiles: bool = True,
        priority: Priorities = None,
    ) -> list[Request]:
        """Checks all of them first, so that no part of a refused batch is queued.

        Without `compiles`, they must still pass through `compiled`.
        """
        self.require_generation()
        prompts, given = _paired(prompts, "sampling_params", params)
        priorities = _priorities(priority, len(prompts))
        # Whatever several prompts have in common is checked and built once.
        distinct = (
            {id(entry): entry for entry in given} if given is params else {id(params): params}
        )
        checked = {key: self.check_params(entry) for key, entry in distinct.items()}
        lookups = {key: Lookups(x, self.defaults.suppressed_ids) for key, x in checked.items()}
        rules = {key: self._token_rules(x) for key, x in checked.items()}
        requests = []
        for prompt, key, own_priority in zip(prompts, map(id, given), priorities, strict=True):
            text, token_ids, salts, media = self.check_prompt(prompt, checked[key].max_tokens != 0)
            if (start := checked[key].routed_experts_prompt_start) > len(token_ids):
                limit = f"at most the prompt's length ({len(token_ids)})"
                check.refuse("routed_experts_prompt_start", limit, start)
            request = Request(
                self.new_id(),
                text,
                token_ids,
                checked[key],
                lookups[key],
                streams,
                salts,
                priority=own_priority,
                token_rules=rules[key],
                thinking_budget=self._thinking_budget(checked[key], text, token_ids),
                media=media,
            )
            requests.append(request)
        return self.compiled(requests) if compiles else requests

    def embedding_requests(
        self, prompts: Any, params: PoolingSettings = None, priority: Priorities = None
    ) -> list[Request]:
        """Each gets one `SampleDelta`, which holds its `embedding`. All are checked first."""
        inputs = self.embedding_inputs
        prompts, given = _paired(prompts, "pooling_params", params)
        priorities = _priorities(priority, len(prompts))
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        lookups, requests = Lookups(one_token), []
        for prompt, own, own_priority in zip(prompts, given, priorities, strict=True):
            (pooling, cut), (text, given_ids, salts) = (
                inputs.resolve(own),
                self.split_prompt(prompt),
            )
            if media_inputs.has_media_data(prompt):  # which is cut only once it is expanded
                given_ids = inputs.tokens_of(text, given_ids, None)
            if expanded := self._expand(prompt, text, given_ids):
                given_ids = expanded.token_ids
            token_ids = self._shared_ids(inputs.tokens_of(text, given_ids, cut))
            *_, salts, media = self._with_media(CheckedPrompt(text, token_ids, salts), expanded)
            fields = self.new_id(), text, token_ids, one_token, lookups, False, salts
            requests.append(Request(*fields, priority=own_priority, pooling=pooling, media=media))
        return requests

    @cached_property
    def embedding_inputs(self) -> EmbeddingInputs:
        if self.pooling.obstacle:
            raise InvalidArgumentError(self.pooling.obstacle)
        template, sizes = self.chat_templates.get("default"), (self.max_model_len, self.hidden_size)
        return EmbeddingInputs(self.pooling, self.require_tokenizer, template, *sizes)

    def require_generation(self) -> None:
        if self.generation_obstacle:
            raise InvalidArgumentError(self.generation_obstacle)

    def _token_rules(self, params: SamplingParams) -> TokenRules | None:
        if not (params.allowed_token_ids or params.bad_words):
            return None
        suppressed = self.defaults.suppressed_ids
        return TokenRules(params, self.tokenizer, self.vocab_size, self.eos_ids, suppressed)

    def _thinking_budget(
        self, params: SamplingParams, text: str | None, token_ids: list[int]
    ) -> ThinkingBudget | None:
        if params.thinking_token_budget is None:
            return None
        name = (
            params.reasoning_format
            if isinstance(params, ReasoningParams)
            else self.parsers.reasoning
        )
        form = params.structured_outputs
        # Any other form shapes the output from its first token, which leaves no room to reason.
        if not name or (form and not form.grammar):
            return None
        tokenizer = self.require_tokenizer("thinking_token_budget")
        if name not in self._thought_formats:
            self._thought_formats[name] = ThoughtFormat(name, tokenizer, self.vocab_size)
        prompt = "".join(decode_in_parts(tokenizer, token_ids)) if text is None else text
        return ThinkingBudget(self._thought_formats[name], params.thinking_token_budget, prompt)

    def compiled(self, requests: list[Request]) -> list[Request]:
        """With their grammars, which can take seconds."""
        forms = {id(form): form for x in requests if (form := x.params.structured_outputs)}
        if not (forms and self.grammars):
            return requests
        grammars = {key: self.grammars.compile(form) for key, form in forms.items()}
        return [replace(x, grammar=grammars.get(id(x.params.structured_outputs))) for x in requests]

    def new_id(self) -> int:
        return next(self._ids)

    def chat_prompts(
        self,
        messages: Conversation | Sequence[Conversation],
        chat_template: Any = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        add_special_tokens: bool = False,  # a template writes its own, and would get a second BOS
        **unknown: Any,
    ) -> list[Prompt]:
        """It fetches and prepares their media. The tokens are then expanded, and not the text."""
        if unknown:
            raise InvalidArgumentError(f"unknown argument {next(iter(unknown))!r}")
        tokenizer = self.require_tokenizer("chat")
        if not isinstance(chat_template_kwargs, Mapping | None):
            check.refuse("chat_template_kwargs", "a dict", chat_template_kwargs)
        tools = None if tools is None else _as_list("tools", tools)
        if not all(isinstance(tool, Mapping) for tool in tools or ()):
            check.refuse("tools", "a list of JSON schemas", tools)
        template = self._pick_template(chat_template, has_tools=bool(tools))
        variables = {**tokenizer.special_tokens, "tools": tools, "documents": None}
        listed = _as_list("messages", messages)
        prompts: list[Prompt] = []
        for conversation in [listed] if listed and isinstance(listed[0], Mapping) else listed:
            parts: list[MediaPart] = []
            if has_media(conversation):
                conversation, parts = take_media(conversation)
            render = partial(
                render_chat,
                template,
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=variables | dict(chat_template_kwargs or {}),
            )
            if not parts:
                token_ids = self.encode(text := render(), add_special_tokens)
                prompts.append({"prompt": text, "prompt_token_ids": token_ids})
                continue
            encode = partial(self._encode_whole, add_special_tokens=add_special_tokens)
            text, own = self._media_prompt(parts, mm_processor_kwargs).from_chat(render, encode)
            prompts.append(
                {"prompt": text, "prompt_token_ids": own.token_ids, "multi_modal_data": own}
            )
        return prompts

    def _pick_template(self, given: Any, has_tools: bool) -> str:
        if given is not None:
            return read_template(given)
        name = "tool_use" if has_tools and "tool_use" in self.chat_templates else "default"
        if name not in self.chat_templates:
            self.require_generation()  # which is the likelier cause
            raise InvalidArgumentError(
                "the model has no chat template; pass chat_template=, or use generate()"
            )
        return self.chat_templates[name]

    def check_prompt(self, prompt: Any, has_output: bool = True) -> CheckedPrompt:
        text, given_ids, salts = self.split_prompt(prompt)
        if isinstance(prompt, Mapping) and isinstance(prompt.get("multi_modal_data"), Expanded):
            expanded = prompt["multi_modal_data"]  # by `chat_prompts`
        elif expanded := self._expand(prompt, text, given_ids):
            given_ids = expanded.token_ids
        if given_ids is None:
            given_ids = self.encode(text, add_special_tokens=True)
        self.require_room(given_ids, has_output)
        token_ids = self._shared_ids(given_ids)
        self.require_room(token_ids, has_output)
        return self._with_media(CheckedPrompt(text, token_ids, salts), expanded)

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
        media = media_placing.place(expanded, self.media.towers, prompt.salts)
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

    def split_prompt(self, prompt: Any) -> tuple[str | None, Any, Salts]:
        """Its text, its unchecked token ids, and its salts."""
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
        """A list, unless the text is far too long for the context."""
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
        """Without looking at each of them, which need not have been checked."""
        if isinstance(token_ids, LazyTokens):
            raise self._too_long(f"at least {token_ids.count_up_to(self.max_model_len)} tokens")
        longest = self.max_model_len - has_output
        if isinstance(token_ids, list | tuple | array) and len(token_ids) > longest:
            raise self._too_long(f"{len(token_ids)} tokens", has_output)

    def _too_long(self, size: str, has_output: bool = True) -> PromptTooLongError:
        # Agents look for OpenAI's or Anthropic's words, and then shorten their history.
        return PromptTooLongError(
            f"prompt is too long: {size} > {self.max_model_len - has_output} maximum. "
            f"A prompt of {size} leaves no room for output. This model's maximum context length "
            f"is {self.max_model_len} tokens (max_model_len={self.max_model_len})"
        )

    def check_params(self, params: Any) -> SamplingParams:
        if not isinstance(params, SamplingParams | None):
            check.refuse("sampling_params", "a SamplingParams, or one for each prompt", params)
        # A copy, checked again: the caller may have changed it, and may do so later.
        params = replace(params or self.defaults.params)
        check.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        check.token_ids("the ids in logit_bias", list(params.logit_bias or ()), self.vocab_size)
        check.token_ids("allowed_token_ids", params.allowed_token_ids or (), self.vocab_size)
        self._resolve_logprobs(params)
        if params.bad_words:
            self.require_tokenizer("bad_words")
        if params.stop:
            self.require_tokenizer("a stop string")
        if params.structured_outputs:
            self.require_tokenizer("structured_outputs")
        return params

    def _resolve_logprobs(self, params: SamplingParams) -> None:
        """Makes each count the number of entries that a position has beside its own token."""
        listed = params.logprob_token_ids
        for name in ("prompt_logprobs",) if listed else ("logprobs", "prompt_logprobs"):
            if count := getattr(params, name):
                count = self.vocab_size if count == -1 else count
                if count > self.max_logprobs >= 0:
                    limit = f"at most the engine's max_logprobs ({self.max_logprobs})"
                    check.refuse(name, limit, count)
                setattr(params, name, min(count, self.vocab_size))
        if listed:
            params.logprobs = len(check.token_ids("logprob_token_ids", listed, self.vocab_size))

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidArgumentError(f"{purpose} needs a tokenizer, but skip_tokenizer_init=True")
        return self.tokenizer


def _paired(prompts: Any, name: str, params: Any) -> tuple[list[Any], Sequence[Any]]:
    """The prompts as a list, and the settings of each."""
    prompts = _as_list("prompts", prompts, is_single=isinstance(prompts, str | Mapping))
    given = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(given) != len(prompts):
        raise InvalidArgumentError(f"{len(given)} {name} for {len(prompts)} prompts")
    return prompts, given


def check_priority(priority: Any) -> int:
    return 0 if priority is None else check.integer("priority", priority, -(2**63), 2**63 - 1)


def _priorities(priority: Any, num_prompts: int) -> list[int]:
    given = priority.tolist() if hasattr(priority, "tolist") else priority
    if not isinstance(given, list | tuple | range):
        return [check_priority(given)] * num_prompts
    if len(given) != num_prompts:
        raise InvalidArgumentError(f"{len(given)} values of priority for {num_prompts} prompts")
    return list(map(check_priority, given))


def _salts(cache_salt: Any) -> Salts:
    if cache_salt is None:
        return ()
    if not isinstance(cache_salt, str) or len(cache_salt) > _MAX_SALT_CHARACTERS:
        # Unlike other values it is not quoted, since it may be a secret.
        raise InvalidArgumentError(
            f"cache_salt must be a string of at most {_MAX_SALT_CHARACTERS:,} characters"
        )
    return ((0, cache_salt.encode(errors="surrogatepass")),) if cache_salt else ()


def _as_list(name: str, value: Any, is_single: bool = False) -> list[Any]:
    if is_single:
        return [value]
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        check.refuse(name, "a list", value)
    return list(value)
