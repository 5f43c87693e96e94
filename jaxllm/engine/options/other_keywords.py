"""Keywords that are no option of the engine: vLLM's that it ignores or refuses, and mistakes."""

from collections.abc import Collection
from typing import Any

import jaxllm._checks as check
from jaxllm._reporting import logger
from jaxllm.errors import InvalidArgumentError

# vLLM keywords that mean nothing here: their defaults, and what happens instead.
IGNORED = {
    "trust_remote_code": (False, "a checkpoint's own code is never run"),
    "enforce_eager": (False, "steps are always compiled"),
    "model_impl": ("auto", "each model has one implementation"),
    "async_scheduling": (False, "a step is always scheduled ahead"),
    "skip_mm_profiling": (False, "a tower's memory is planned without running it"),
    "disable_chunked_mm_input": (False, "an item is cut only where that changes no result"),
    "interleave_mm_strings": (False, "a message's parts always keep their order"),
    "fully_sharded_loras": (False, "an adapter is split as its base's matrices are"),
    "specialize_active_lora": (False, "one program serves any number of adapters"),
    "enable_mixed_moe_lora_format": (False, "the layout of experts is read from each adapter"),
}
# vLLM keywords that would change a result, and are refused unless they are unset.
_UNSUPPORTED = {
    "default_mm_loras": "a request names its own adapter",
    "enable_tower_connector_lora": "adapters apply only to the language model",
    "enable_mm_embeds": "a prompt takes images and audio, and not their embeddings",
    "media_io_kwargs": "files are always decoded in the same way",
    "enable_moe_shared_loras": "each expert needs factors of its own",
    "lora_extra_vocab_size": "an adapter cannot add tokens",
    "long_lora_scaling_factors": "an adapter cannot change the rope",
}


def check_other_keyword(name: str, value: Any, options: Collection[str], warns: bool) -> None:
    """It returns only if the keyword can be ignored."""
    if name in IGNORED:
        default, reason = IGNORED[name]
        if warns and value != default:
            logger.warning("%s=%r has no effect: %s", name, value, reason)
    elif name not in _UNSUPPORTED:
        hint = check.did_you_mean(name, [x for x in options if not x.startswith("_")])
        raise InvalidArgumentError(f"unknown argument {name!r}{hint}")
    elif value:
        raise InvalidArgumentError(f"{name} is not supported: {_UNSUPPORTED[name]}")
