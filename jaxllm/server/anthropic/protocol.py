"""Request bodies and errors. Unknown fields are ignored."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from jaxllm.server.request_fields import EMPTY, Defaults, JsonObject, JsonObjects, Sampling
from jaxllm.server.transport.bodies import Body, ForModel
from jaxllm.server.transport.exchange import request_id
from jaxllm.server.transport.replies import ApiError

UNSUPPORTED: Defaults = dict.fromkeys(
    ("compaction", "container", "kv_transfer_params", "mcp_servers", "resumption", "thread"), EMPTY
)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(ForModel):
    messages: Annotated[JsonObjects, Field(min_length=1)]
    system: SkipValidation[str | list[JsonObject] | None] = None
    tools: JsonObjects | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where older clients put `output_config.format`
    chat_template_kwargs: JsonObject | None = None


class MessagesRequest(Sampling, CountTokensRequest):
    max_tokens: Annotated[int, Field(ge=1)]
    stop_sequences: SkipValidation[list[str] | None] = None
    include_reasoning: bool | None = None


def error_body(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    problem = {"type": kind, "message": error.message}
    return {"type": "error", "error": problem, "request_id": request_id()}
