"""What passes between the front end and a replica in another process, and how it is packed."""

import copyreg
import io
import pickle
from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from enum import IntEnum
from typing import Any, NamedTuple

from jaxllm.engine.handle import EngineSnapshot
from jaxllm.engine.requests.inputs import InputProcessor
from jaxllm.engine.requests.request import ReasoningParams, Request, SampleDelta
from jaxllm.errors import EngineError, JaxLLMError
from jaxllm.files.adapters.adapter import Adapter
from jaxllm.outputs import CompletionOutput, WeightVersionSpan
from jaxllm.replicas.engine import Launch
from jaxllm.sampling_params import SamplingParams
from jaxllm.text.grammar import Grammar
from jaxllm.text.tokenizer import Tokenizer

START_ID = 0  # the start is answered like a call


class Setup(NamedTuple):
    """The first thing that a replica is sent."""

    launch: Launch
    jax_settings: dict[str, Any]
    hub_settings: tuple[str | None, str | None, bool]
    log_level: int


class Call(NamedTuple):
    id: int
    command: Callable[..., Any] | None  # None submits the packed requests in `arguments`
    arguments: Any


class AdapterChange(NamedTuple):
    """It gets no answer."""

    key: int
    content: Adapter | None  # None once no request can name the key again


class CropChange(NamedTuple):
    """It gets no answer either."""

    key: bytes
    # None drops it. As arrays, it would keep its whole batch of messages in Ray's object store.
    pickled: bytes | None


Message = Call | AdapterChange | CropChange


class Kind(IntEnum):
    """Of an event, which is a kind, a call's id and a value. A replica sends them in batches."""

    RESULT, ERROR, DELTAS, SINK_ERROR, LOG = range(5)


Event = tuple[int, int, Any]
State = tuple[EngineSnapshot, dict[Hashable, int]]  # and the progress


def pack(value: Any) -> bytes:
    """Each side has its own tokenizer and grammars, so only references to them are packed."""
    pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {
        Tokenizer: lambda _: (_own_tokenizer, ()),
        Grammar: lambda grammar: (_own_grammar, (grammar.lark,)),
    }
    pickler.dump(value)
    return file.getvalue()


def unpack(data: bytes, inputs: InputProcessor | None) -> Any:
    return _Unpickler(data, inputs).load()


def portable(request: Request) -> Request:
    """A caller's own subclass of `SamplingParams` may be in a module that no replica has."""
    if type(request.params) in (SamplingParams, ReasoningParams):
        return request
    plain = object.__new__(SamplingParams)
    vars(plain).update({x.name: getattr(request.params, x.name) for x in fields(SamplingParams)})
    return replace(request, params=plain)


def portable_error(error: BaseException) -> JaxLLMError:
    """Ours keep their type. Other libraries' may not survive pickling."""
    if isinstance(error, JaxLLMError):
        return error
    return EngineError(f"{type(error).__name__}: {error}")


def flatten(delta: SampleDelta) -> tuple[Any, ...]:
    """Tuples are pickled several times as fast as objects."""
    output = delta.output
    return (
        *(delta.request_id, delta.logprobs, delta.num_cached_tokens, delta.prompt_logprobs),
        *(delta.error, delta.embedding, output.index, output.text, output.token_ids),
        *(output.cumulative_logprob, output.finish_reason, output.stop_reason),
        output.routed_experts,
        [(span.version, span.start, span.end, span.kept_from) for span in output.weight_versions],
    )


def unflatten(row: tuple[Any, ...]) -> SampleDelta:
    id_, logprobs, cached, of_prompt, error, vector = row[:6]
    index, text, tokens, total, why, at, routes, spans = row[6:]
    versions = [WeightVersionSpan(*span) for span in spans]
    output = CompletionOutput(index, text, tokens, total, None, why, at, versions, routes)
    return SampleDelta(id_, output, logprobs, cached, of_prompt, error, vector)


def _own_tokenizer() -> None:
    """Only a name, which `_Unpickler` gives its meaning."""


def _own_grammar(lark: str) -> None:
    """Only a name, which `_Unpickler` gives its meaning."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, inputs: InputProcessor | None) -> None:
        super().__init__(io.BytesIO(data))
        self._inputs = inputs

    def find_class(self, module: str, name: str) -> Any:
        found, inputs = super().find_class(module, name), self._inputs
        if found is _own_tokenizer and inputs:
            return lambda: inputs.tokenizer
        if found is _own_grammar and inputs and (grammars := inputs.grammars):
            return lambda lark: grammars.compile_lark(lark, is_checked=True)
        return found
