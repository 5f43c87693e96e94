"""Fields of OpenAI's, vLLM's and SGLang's requests that would change the reply, and that we lack.

Each maps to the values, beside null, that ask for nothing.
"""

from jaxllm.server.request_fields import EMPTY, OFF, Defaults

_OPENAI: Defaults = {
    **dict.fromkeys(("audio", "functions", "moderation", "suffix", "web_search_options"), OFF),
    "function_call": (*OFF, "none"),
    "modalities": ([], ["text"]),
    "verbosity": ("medium",),
}
_VLLM: Defaults = {
    **dict.fromkeys(("prompt_embeds", "prompt_logprob_token_ids"), OFF),
    **dict.fromkeys(("repetition_detection", "return_prompt_text", "structural_tag"), OFF),
    **dict.fromkeys(("trace_decode_token_ids", "use_beam_search", "watermarking"), OFF),
    **dict.fromkeys(("ec_transfer_params", "kv_transfer_params", "lora_request"), EMPTY),
    **dict.fromkeys(("extra_args", "multi_modal_data", "vllm_xargs"), EMPTY),
    "prompt_logprob_start": (0,),
    "detokenize": (True,),
    "logits_processors": OFF,
}
_SGLANG: Defaults = {
    **dict.fromkeys(("custom_logit_processor", "ebnf", "input_ids", "json_schema"), OFF),
    **dict.fromkeys(("lora_path", "no_stop_trim", "regex", "stop_regex"), OFF),
    **dict.fromkeys(("return_hidden_states", "return_meta_info", "return_routed_experts"), OFF),
    **dict.fromkeys(("return_cached_tokens_details", "return_prompt_token_ids"), OFF),
    **dict.fromkeys(("audio_data", "image_data", "video_data"), OFF),
    **dict.fromkeys(("custom_params", "session_params"), EMPTY),
    "min_new_tokens": (0,),
}

FOR_TEMPLATES: Defaults = dict.fromkeys(("chat_template", "documents"), OFF)
FOR_GENERATION: Defaults = {**_OPENAI, **_VLLM, **_SGLANG, **FOR_TEMPLATES}
FOR_RESPONSES: Defaults = {
    **_VLLM,
    **FOR_TEMPLATES,
    **dict.fromkeys(("background", "context_management", "conversation", "moderation"), OFF),
    **dict.fromkeys(("enable_response_messages", "previous_input_messages", "prompt"), OFF),
    "structured_outputs": EMPTY,
    "logprob_token_ids": OFF,
    **dict.fromkeys(("routed_experts_prompt_start", "top_logprobs"), (0,)),
    "n": (1,),
}
FOR_TOKENS: Defaults = {
    **dict.fromkeys(("content_parts", "ec_transfer_params", "features"), EMPTY),
    **dict.fromkeys(("kv_transfer_params", "lora_request"), EMPTY),
    "output_mode": ("tokens",),
}
FOR_EMBEDDINGS: Defaults = {
    **dict.fromkeys(("additional_data", "messages"), OFF),
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
}
# This changes nothing where no parser splits the reasoning off.
WITH_REASONING: Defaults = {"separate_reasoning": (True,)}
