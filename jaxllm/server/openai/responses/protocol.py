"""Request bodies. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from jaxllm.server.request_fields import JsonObject, JsonObjects, Sampling
from jaxllm.server.transport.bodies import Body, ForModel


class ReasoningOptions(Body):
    effort: str | None = None


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    definition: JsonObject | None = Field(None, alias="schema")


class TextOptions(Body):
    format: TextFormat | None = None


class InputTokensRequest(ForModel):
    input: SkipValidation[str | list[JsonObject] | None] = None
    instructions: str | None = None
    previous_response_id: Annotated[str, Field(max_length=256)] | None = None
    tools: JsonObjects | None = None
    tool_choice: SkipValidation[Literal["none", "auto", "required"] | JsonObject | None] = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None


class ResponsesRequest(Sampling, InputTokensRequest):
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: Annotated[list[str], Field(fail_fast=True, max_length=64)] | None = None
    include_reasoning: bool | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
