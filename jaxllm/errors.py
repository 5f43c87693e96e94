"""The errors that jaxllm raises."""


class JaxLLMError(Exception):
    """The base of every error that jaxllm raises."""


class InvalidArgumentError(JaxLLMError, ValueError):
    """An argument was refused. Nothing was queued or changed."""


class CheckpointError(InvalidArgumentError):
    """A model's config, weights or tokenizer are missing, damaged or unsupported."""


class EngineError(JaxLLMError, RuntimeError):
    """The engine could not do what was asked, for example for lack of memory."""


class EngineSleepingError(EngineError):
    """A request came while the engine was asleep."""


class EngineClosedError(EngineError):
    """The engine was used after `close()`."""


class EngineStalledError(EngineError):
    """A step passed `step_timeout`, or another host was lost.

    The engine, and on a GPU the process, is of no further use.
    """


class WeightsMissingError(EngineError):
    """Some weights are neither in memory nor in an unchanged checkpoint, or would not be."""


# The rest are private. They let our own code tell causes apart without reading messages.


class PromptTooLongError(InvalidArgumentError):
    """A prompt leaves no room for output in the context."""


class GrammarError(InvalidArgumentError):
    """A request's structured output cannot go on."""


class DraftMismatchError(CheckpointError):
    """A draft for speculative decoding was made for another target."""


class DeviceMemoryError(EngineError):
    """The device lacks memory now. Nothing is lost, and the call may succeed later."""


class ReplicaLostError(EngineError):
    """A replica died or stalled. The engine goes on, and the call may succeed if it is repeated."""


def as_jaxllm_error(action: str, error: Exception) -> JaxLLMError:
    if isinstance(error, JaxLLMError):
        return error
    wrapped = EngineError(f"{action} failed: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
