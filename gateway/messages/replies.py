"""What /v1/messages sends, and a model's card and an error in Anthropic's shapes."""

import re
from datetime import UTC, datetime
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from endstop.contract.errors import EndstopError
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.reply_bodies import Json, ModelCard, ModelList, ValueReports

StopReason = Literal[
    "end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"
]
NO_THREADS = "thread_unsupported_request"
"""The SDK's tool runner asks for a thread. After this code, it sends whole conversations."""
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOKEN_COUNTS = re.compile(
    r"context length is (\d+) tokens.* prompt has (?:at least )?(\d+)(?:\.| and)"
)


class ThinkingOutput(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class TextOutput(TypedDict):
    type: Literal["text"]
    text: str


class ToolUseOutput(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class OutputMessage(ValueReports):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ThinkingOutput | TextOutput | ToolUseOutput]
    stop_reason: StopReason
    stop_sequence: str | None
    closed_early: NotRequired[bool]
    usage: MessageUsage


class MessageTokensCount(TypedDict):
    input_tokens: int


class AnthropicError(TypedDict):
    type: str
    message: str
    param: str | None
    code: str | None
    details: NotRequired[dict[str, str]]


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicError
    request_id: NotRequired[str]


def error_event(error: EndstopError) -> Json:
    other = "invalid_request_error" if error.status < 500 else "api_error"
    fields: Json = error.as_json() | {"type": _ERROR_TYPES.get(error.status, other)}
    if error.code == TOO_LONG:
        # Agents look for these words and read these numbers, to compact a conversation.
        counts = _TOKEN_COUNTS.search(error.message)
        context, prompt = map(int, counts.groups()) if counts else (1, 0)
        excess = f"{prompt} tokens > {context - 1} maximum. " if prompt >= context else ""
        fields["message"] = f"prompt is too long: {excess}{error.message}"
    if error.code == NO_THREADS:
        fields["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": fields}


def error_reply(error: EndstopError, request_id: str) -> Json:
    return error_event(error) | {"request_id": request_id}


def model_info(card: ModelCard) -> Json:
    """The card, plus the fields that Anthropic's clients read."""
    created = datetime.fromtimestamp(card.get("created") or 0, UTC)
    return {
        **card,
        "type": "model",
        "display_name": card["id"],
        "created_at": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lifecycle": "active",
        "max_input_tokens": card.get("max_model_len"),
        "max_tokens": card.get("max_model_len"),
    }


def model_page(listing: ModelList) -> Json:
    """Every model is on the first page."""
    cards = list(map(model_info, listing["data"]))
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {**listing, "data": cards, "has_more": False, "first_id": first, "last_id": last}
