"""Splits the making of `AsyncLLM`'s requests: what is quick now, and the rest on a worker thread.

The rest works on copies, since the caller may change its arguments once the call has returned.
Only pixels and samples are not copied, which could take as long as preparing them.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.media.inputs import has_media_data
from jaxllm.engine.requests.request import Request
from jaxllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from jaxllm.text.grammar import lark_rule
from jaxllm.text.media_parts import has_media

Preparation = Request | Callable[[], Request]

_MAX_QUICK_CHARACTERS = 2**15  # about 20 ms of tokenizing
_CHARACTERS_PER_VALUE = 16  # a template spends about as long on either
_MAX_QUICK_FORM = 1024  # characters; far too few to overflow llguidance's stack
_MAX_QUICK_BAD_WORDS = 64
_MAX_WAIT_S = 0.1  # for work that is small, and yet can take any time


def prepare_prompt(inputs: InputProcessor, prompt: Any, params: Any) -> Preparation:
    text, token_ids, _ = inputs.split_prompt(prompt)
    if has_media_data(prompt):
        return partial(_request, inputs, _Copier().copy(dict(prompt)), inputs.check_params(params))
    if token_ids is None and text and len(text) > _MAX_QUICK_CHARACTERS:
        inputs.check_text(text)
        own = prompt if isinstance(prompt, str) else dict(prompt)
        return partial(_request, inputs, own, inputs.check_params(params))
    words = getattr(params, "bad_words", None)
    if isinstance(words, list | tuple) and len(words) > _MAX_QUICK_BAD_WORDS:
        fields = {"prompt": prompt} if isinstance(prompt, str) else dict(prompt)
        fields["prompt_token_ids"] = inputs.check_prompt(prompt, params.max_tokens != 0).token_ids
        return partial(_request, inputs, fields, inputs.check_params(params))
    request = _request(inputs, prompt, params, compiles=False)
    if not (form := request.params.structured_outputs):
        return request
    if _is_plainly_invalid(form):
        return inputs.compiled([request])[0]  # which words the error
    return lambda: inputs.compiled([request])[0]


def prepare_chat(
    inputs: InputProcessor, messages: Any, params: Any, options: dict[str, Any]
) -> Preparation:
    copier = _Copier()
    messages, options = copier.copy(messages), copier.copy(options)
    inputs.chat_prompts([], **options)  # which checks the options

    def render() -> Any:
        return inputs.chat_prompts([messages], **options)[0]

    get_prompt = render
    if copier.size <= _MAX_QUICK_CHARACTERS and not has_media(messages):
        if (rendered := _run_briefly(render)).done():
            return prepare_prompt(inputs, rendered.result(), params)
        get_prompt = rendered.result
    checked = inputs.check_params(params)
    return lambda: _request(inputs, get_prompt(), checked)


def _request(
    inputs: InputProcessor, prompt: Any, params: SamplingParams | None, compiles: bool = True
) -> Request:
    streams = getattr(params, "output_kind", None) is not RequestOutputKind.FINAL_ONLY
    return inputs.requests([prompt], params, streams, compiles)[0]


def _is_plainly_invalid(form: StructuredOutputsParams) -> bool:
    """It takes about a millisecond, since it needs neither a process nor the vocabulary."""
    if form._length() > _MAX_QUICK_FORM:
        return False

    def validate() -> str:
        import llguidance

        return llguidance.LLMatcher.validate_grammar(form.grammar or f"start: {lark_rule(form)}")

    verdict = _run_briefly(validate)
    return verdict.done() and bool(verdict.exception() or verdict.result())


def _run_briefly(job: Callable[[], Any]) -> Future[Any]:
    """Waits a moment for the job, which then goes on in the background."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="jaxllm-input", daemon=True).start()
    wait([future], _MAX_WAIT_S)
    return future


class _Copier:
    """Copies plain lists and dicts, and adds up their size in characters."""

    def __init__(self) -> None:
        self.size = 0
        self._copies: dict[int, Any] = {}  # or a value that holds itself would never end

    def copy(self, root: Any) -> Any:
        unfinished = [holder := [root]]
        while unfinished:
            container: Any = unfinished.pop()
            self.size += _CHARACTERS_PER_VALUE * len(container)
            for key, value in (
                container.items() if type(container) is dict else enumerate(container)
            ):
                if isinstance(value, str):
                    self.size += len(value)
                elif type(value) in (list, dict):
                    if id(value) not in self._copies:
                        unfinished.append(self._copies.setdefault(id(value), value.copy()))
                    container[key] = self._copies[id(value)]
                elif isinstance(value, tuple | Mapping):
                    self.size += _CHARACTERS_PER_VALUE * len(value)
        return holder[0]
