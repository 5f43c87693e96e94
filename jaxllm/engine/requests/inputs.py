"""Turns prompts and conversations into checked requests, on the caller's thread."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jaxllm._checks as check
from jaxllm.engine.requests.defaults import GenerationDefaults
from jaxllm.engine.requests.embedding_inputs import EmbeddingInputs
from jaxllm.engine.requests.prompts import Prompt, PromptReader
from jaxllm.engine.requests.request import ReasoningParams, Request
from jaxllm.engine.requests.token_rules import TokenRules
from jaxllm.engine.sampling.settings import Lookups
from jaxllm.errors import InvalidArgumentError
from jaxllm.files.contents.pooling_files import Pooling
from jaxllm.models.decoder import Parsers
from jaxllm.pooling_params import PoolingParams
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.chat_template import Conversation, read_template, render_chat
from jaxllm.text.detokenizer import decode_in_parts
from jaxllm.text.grammar import GrammarCompiler
from jaxllm.text.thinking_budget import ThinkingBudget, ThoughtFormat

Params = SamplingParams | Sequence[SamplingParams] | None
PoolingSettings = PoolingParams | Sequence[PoolingParams] | None
Priorities = int | Sequence[int] | None


@dataclass(kw_only=True)
class InputProcessor(PromptReader):
    chat_templates: dict[str, str]
    defaults: GenerationDefaults
    grammars: GrammarCompiler | None
    eos_ids: frozenset[int] = frozenset()
    parsers: Parsers = field(default_factory=Parsers)
    pooling: Pooling = field(default_factory=Pooling)
    hidden_size: int = 0
    generation_obstacle: str | None = None  # why it can only embed
    max_logprobs: int = 20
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
        """Checks every prompt first, so that no part of a refused batch is queued.

        Without `compiles`, the requests must still pass through `compiled`.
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
        """Checks every prompt first. Each request gets one `SampleDelta`, with its `embedding`."""
        inputs = self._embedding_inputs
        prompts, given = _paired(prompts, "pooling_params", params)
        priorities = _priorities(priority, len(prompts))
        one_token = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        lookups, requests = Lookups(one_token), []
        for prompt, own, own_priority in zip(prompts, given, priorities, strict=True):
            pooling, cut = inputs.resolve(own)
            text, token_ids, salts, media = self.check_embedding_prompt(prompt, inputs, cut)
            request = Request(
                self.new_id(),
                text,
                token_ids,
                one_token,
                lookups,
                streams=False,
                salts=salts,
                priority=own_priority,
                pooling=pooling,
                media=media,
            )
            requests.append(request)
        return requests

    def require_generation(self) -> None:
        if self.generation_obstacle:
            raise InvalidArgumentError(self.generation_obstacle)

    def compiled(self, requests: list[Request]) -> list[Request]:
        """The requests with their grammars compiled, which can take seconds."""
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
        """A prompt for each conversation. `messages` may be one conversation, or a list of them."""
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
        render = partial(
            render_chat,
            template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables | dict(chat_template_kwargs or {}),
        )
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        return [
            self.render_prompt(render, conversation, mm_processor_kwargs, add_special_tokens)
            for conversation in conversations
        ]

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

    @cached_property
    def _embedding_inputs(self) -> EmbeddingInputs:
        if self.pooling.obstacle:
            raise InvalidArgumentError(self.pooling.obstacle)
        template, sizes = self.chat_templates.get("default"), (self.max_model_len, self.hidden_size)
        return EmbeddingInputs(self.pooling, self.require_tokenizer, template, *sizes)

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


def _paired(prompts: Any, name: str, params: Any) -> tuple[list[Any], Sequence[Any]]:
    """The prompts as a list, and the settings of each."""
    prompts = [prompts] if isinstance(prompts, str | Mapping) else _as_list("prompts", prompts)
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


def _as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__"):
        check.refuse(name, "a list", value)
    return list(value)
