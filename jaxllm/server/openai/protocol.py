"""Request bodies. These check types; the engine checks ranges. Unknown fields are ignored."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SkipValidation

from jaxllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from jaxllm.server.request_fields import JsonObject, JsonObjects, Queued, Sampling
from jaxllm.server.settings import MAX_SAMPLES
from jaxllm.server.transport.bodies import Body, ForModel


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Body):
    definition: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Generation(Sampling):
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: Annotated[list[int], Field(max_length=MAX_LOGPROB_TOKEN_IDS)] | None = None
    max_tokens: int | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: JsonObject | None = None
    echo: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_weight_versions: bool | None = None
    routed_experts_prompt_start: int | None = None


class CompletionRequest(Generation):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    add_special_tokens: bool = True


class TokenSampling(Generation):
    logprobs: int | None = None
    detokenize: bool | None = None  # it has no effect, since the reply has no text


class TokensRequest(Queued):
    token_ids: SkipValidation[list[int]]
    sampling_params: TokenSampling
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    request_id: Annotated[str, Field(max_length=256)] | None = None
    return_token_ids: bool | None = None


class Function(Body):
    name: Annotated[str, Field(min_length=1)]
    parameters: JsonObject | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    # A call into Python for each lets other threads have the GIL.
    tools: Annotated[list[Annotated[Tool, AfterValidator(lambda x: x)]], Field(fail_fast=True)]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Templated(ForModel):
    tools: JsonObjects | None = None  # as sent, since templates print them in their own order
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None
    reasoning_effort: str | None = None


class ChatRequest(Generation, Templated):
    messages: Annotated[JsonObjects, Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    add_special_tokens: bool = False


class EmbeddingRequest(Queued):
    input: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older name for it
    truncate_prompt_tokens: int | None = None


class TokenizeRequest(Templated):
    prompt: str | None = None
    messages: JsonObjects | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ForModel):
    tokens: SkipValidation[list[int]]
