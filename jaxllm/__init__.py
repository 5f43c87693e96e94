"""An LLM inference engine in JAX, with vLLM's interface.

The names in `__all__` are the public API, with `jaxllm.trl.Rollout` and `jaxllm.tunix.Rollout`.
All else in the submodules is private and may change.
"""

# First, so that it imports tqdm before a library that would let its warning through.
from jaxllm import _reporting  # noqa: F401
from jaxllm._version import __version__ as __version__
from jaxllm.async_llm import AsyncLLM
from jaxllm.errors import (
    CheckpointError,
    EngineClosedError,
    EngineError,
    EngineSleepingError,
    EngineStalledError,
    InvalidArgumentError,
    JaxLLMError,
    WeightsMissingError,
)
from jaxllm.llm import LLM
from jaxllm.lora_request import LoRARequest
from jaxllm.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    SleepReport,
    WeightVersionSpan,
)
from jaxllm.pooling_params import PoolingParams
from jaxllm.runtime.memory.allocator import select_allocator as _select_allocator
from jaxllm.runtime.memory.moves import offload, restore
from jaxllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from jaxllm.weights.trainable import load_model

__all__ = [
    "LLM",
    "AsyncLLM",
    "CheckpointError",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineClosedError",
    "EngineError",
    "EngineSleepingError",
    "EngineStalledError",
    "InvalidArgumentError",
    "JaxLLMError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "SleepReport",
    "StructuredOutputsParams",
    "WeightVersionSpan",
    "WeightsMissingError",
    "load_model",
    "offload",
    "restore",
]

_select_allocator()
