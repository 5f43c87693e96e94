"""Splits the making of `AsyncLLM`'s requests: what is quick now, and the rest on a worker thread.

The rest works on copies, since the caller may change its arguments once the call has returned.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from jaxllm._frontend.inputs import InputProcessor
from jaxllm.engine.request import Request
from jaxllm.sampling_params import RequestOutputKind, SamplingParams

Preparation = Request | Callable[[], Request]

_MAX_QUICK_CHARACTERS = 2**15  # about 20 ms of tokenizing
_CHARACTERS_PER_VALUE = 16  # a template spends about as long on either
_TEMPLATE_WAIT_S = 0.1


def prepare_prompt(inputs: InputProcessor, prompt: Any, params: Any) -> Preparation:
    text, token_ids = inputs.split_prompt(prompt)
    if token_ids is None and text and len(text) > _MAX_QUICK_CHARACTERS:
        inputs.check_text(text)
        return partial(_request, inputs, text, inputs.check_params(params))
    request = _request(inputs, prompt, params, compiles=False)
    return (lambda: inputs.compiled([request])[0]) if request.params.structured_outputs else request


def prepare_chat(
    inputs: InputProcessor, messages: Any, params: Any, options: dict[str, Any]
) -> Preparation:
    copier = _Copier()
    messages, options = copier.copy(messages), copier.copy(options)
    inputs.chat_prompts([], **options)  # which checks the options

    def render() -> Any:
        return inputs.chat_prompts([messages], must_fit=True, **options)[0]

    if copier.size <= _MAX_QUICK_CHARACTERS:
        # Even so a template can take any time, and then the caller does not wait for it.
        rendered: Future[Any] = Future()
        threading.Thread(target=_fulfil, args=(rendered, render), daemon=True).start()
        if wait([rendered], _TEMPLATE_WAIT_S).done:
            return prepare_prompt(inputs, rendered.result(), params)
        get_prompt: Callable[[], Any] = rendered.result
    else:
        get_prompt = render
    checked = inputs.check_params(params)
    return lambda: _request(inputs, get_prompt(), checked)


def _request(
    inputs: InputProcessor, prompt: Any, params: SamplingParams | None, compiles: bool = True
) -> Request:
    streams = getattr(params, "output_kind", None) is not RequestOutputKind.FINAL_ONLY
    return inputs.requests([prompt], params, streams, compiles)[0]


def _fulfil(future: Future[Any], job: Callable[[], Any]) -> None:
    try:
        future.set_result(job())
    except BaseException as error:
        future.set_exception(error)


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
