"""Fields of OpenAI's, vLLM's and SGLang's requests that would change the reply, and that we lack.

Each maps to the values, beside null, that ask for nothing.
"""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from jaxllm.server.transport.replies import ApiError

Defaults = Mapping[str, tuple[Any, ...]]

_OFF: tuple[Any, ...] = (False, "", [])  # {} and 0 ask for something
_EMPTY: tuple[Any, ...] = (*_OFF, {})

_OPENAI: Defaults = {
    **dict.fromkeys(("audio", "functions", "moderation", "suffix", "web_search_options"), _OFF),
    "function_call": (*_OFF, "none"),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
}
_VLLM: Defaults = {
    **dict.fromkeys(("allowed_token_ids", "bad_words", "logits_processors"), _OFF),
    **dict.fromkeys(("logprob_token_ids", "prompt_embeds", "prompt_logprob_token_ids"), _OFF),
    **dict.fromkeys(("repetition_detection", "return_prompt_text", "structural_tag"), _OFF),
    **dict.fromkeys(("trace_decode_token_ids", "use_beam_search", "watermarking"), _OFF),
    **dict.fromkeys(("ec_transfer_params", "kv_transfer_params", "lora_request"), _EMPTY),
    **dict.fromkeys(("extra_args", "vllm_xargs"), _EMPTY),
    **dict.fromkeys(("prompt_logprob_start", "routed_experts_prompt_start"), (0,)),
    "detokenize": (True,),
    "thinking_token_budget": (*_OFF, -1),
}
_SGLANG: Defaults = {
    **dict.fromkeys(("custom_logit_processor", "ebnf", "input_ids", "json_schema"), _OFF),
    **dict.fromkeys(("lora_path", "no_stop_trim", "regex", "stop_regex"), _OFF),
    **dict.fromkeys(("return_hidden_states", "return_meta_info", "return_routed_experts"), _OFF),
    **dict.fromkeys(("return_cached_tokens_details", "return_prompt_token_ids"), _OFF),
    **dict.fromkeys(("custom_params", "session_params"), _EMPTY),
    "min_new_tokens": (0,),
}

FOR_TEMPLATES: Defaults = dict.fromkeys(("chat_template", "documents"), _OFF)
FOR_GENERATION: Defaults = {**_OPENAI, **_VLLM, **_SGLANG, **FOR_TEMPLATES}
# These change nothing where no parser splits the reasoning off.
WITH_REASONING: Defaults = dict.fromkeys(("include_reasoning", "separate_reasoning"), (True,))


def refuse(body: BaseModel, fields: Defaults) -> None:
    extra = body.model_extra or {}
    for name, defaults in fields.items():
        value = extra.get(name)
        if not (value is None or any(type(value) is type(x) and value == x for x in defaults)):
            raise ApiError(400, f"{name} is not supported", name)
