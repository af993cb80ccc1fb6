"""The reader for /v1/responses, which translates a request into the equivalent chat request."""

import json
import re
from typing import Any

from pydantic import ConfigDict, Field, create_model

from endstop.contract.errors import BadRequest
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.messages import MAX_MESSAGES
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody, ReplyBody
from endstop.gateway.responses.bodies import MEDIA_FIELDS, NEEDED_FIELDS, Item, Part, ResponsesBody
from endstop.gateway.responses.toolbox import CUSTOM_KEY, Toolbox, shown_name

_STATEFUL = ("background", "conversation", "prompt")
_CHAT_FIELDS = {
    "max_completion_tokens": "max_output_tokens",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


def stateless(subject: str, param: str | None, other_way: str = "") -> BadRequest:
    return BadRequest(
        f"{subject} needs stored state, and this server stores nothing for it. "
        f"Send the whole conversation in input{', ' * bool(other_way)}{other_way}.",
        param,
        "stored_state_unsupported",
    )


def responses_param(chat_param: str) -> str:
    """The path of a field in a request to /v1/responses, given its path in the translated chat."""
    root, *steps = chat_param.split(".")
    if root.partition("[")[0] == "messages":
        return "input"  # Items don't map to messages one to one, so the index is dropped.
    if root.startswith("tools[") and steps[:1] == ["function"]:
        del steps[0]
    return ".".join([_CHAT_FIELDS.get(root, root), *steps])


def first_to_replay(query: dict[str, str]) -> int | None:
    """The number of the first event to replay, or None if the response itself is wanted."""
    stream, after = query.get("stream", "false").lower(), query.get("starting_after")
    if stream not in ("true", "false"):
        raise BadRequest("stream must be true or false.", "stream")
    if after is None:
        return 0 if stream == "true" else None
    if stream == "false" or not re.fullmatch("-1|[0-9]{1,18}", after):
        raise BadRequest(
            "starting_after needs stream=true, and is an event's sequence_number.", "starting_after"
        )
    return int(after) + 1


class _OpenBody(ResponsesBody):
    """A request body that keeps unknown fields, for a sidecar's upstream."""

    model_config = ConfigDict(extra="allow")

    @property
    def without_effect(self) -> list[str]:
        only_in_chat = (name for name in self.model_extra or () if name in ChatBody.model_fields)
        return [*super().without_effect, *only_in_chat]


def body_for(chat: type[ChatBody]) -> type[ResponsesBody]:
    """The type of request body that accepts the same extra fields as `chat` does."""
    if chat is ChatBody:
        return ResponsesBody
    own: dict[str, Any] = {
        name: (Any, None) for name in chat.model_fields if name not in ChatBody.model_fields
    }
    return create_model("SidecarResponsesBody", __base__=_OpenBody, **own)


def count_body_for(body: type[ResponsesBody]) -> type[ResponsesBody]:
    """The body of a request to count tokens, in which `input` is optional."""
    given = body.model_fields["input"]
    optional: Any = given.rebuild_annotation(), Field([], description=given.description)
    return create_model("InputTokensBody", __base__=body, input=optional)


def as_chat(
    body: ResponsesBody, items: list[Item], toolbox: Toolbox, kind: type[ChatBody]
) -> ChatBody:
    _refuse_what_chat_cannot_do(body)
    shared = ReplyBody.model_fields.keys() & body.model_fields_set
    fields = body.model_dump(include=shared, by_alias=True, exclude_unset=True)
    beyond = type(body).model_fields.keys() - ResponsesBody.model_fields.keys()
    fields |= {name: getattr(body, name) for name in beyond & body.model_fields_set}
    fields |= {k: v for k, v in (body.model_extra or {}).items() if k not in ChatBody.model_fields}
    # This API has no way to mark a document as closed early, so a filler would pass unnoticed.
    options = fields.setdefault("structured_outputs", {})
    options.setdefault("on_length", "truncate")
    wanted = body.text.format
    if wanted.type != "text":
        if body.response_format:
            raise BadRequest("Give the format in text.format alone.", "text.format")
        schema = None if wanted.schema_ is None else {"schema": wanted.schema_}
        fields["response_format"] = {"type": wanted.type, "json_schema": schema}
    if body.max_output_tokens:
        fields["max_completion_tokens"] = body.max_output_tokens
    if body.reasoning.effort:
        fields["reasoning_effort"] = body.reasoning.effort
    fields |= {
        "messages": chat_messages(
            "\n\n".join(filter(None, (body.instructions, toolbox.note))), items
        ),
        "tools": toolbox.functions(),
        "tool_choice": toolbox.choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "logprobs": "message.output_text.logprobs" in body.include or bool(body.top_logprobs),
        "top_logprobs": body.top_logprobs,
        "stream_options": None,
    }
    chat = parse_body(kind, fields)
    chat.grammars.update(toolbox.grammars())
    return chat


def _refuse_what_chat_cannot_do(body: ResponsesBody) -> None:
    for name in _STATEFUL:
        if getattr(body, name):
            raise stateless(name, name)
    for index, item in enumerate(body.input):
        for name in () if item.is_reference else NEEDED_FIELDS.get(item.type, ()):
            if getattr(item, name) is None:
                path = f"input[{index}]"
                raise BadRequest(f"{path} is a {item.type}, so it needs {name}.", f"{path}.{name}")
    if body.n > 1:
        raise BadRequest("A response has one choice, so n must be 1.", "n")


def chat_messages(instructions: str, items: list[Item]) -> list[dict[str, Any]]:
    """One turn's reasoning, text and calls are separate items, but become one message."""
    messages: list[dict[str, Any]] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    # The output of `local_shell` may name its call by the item's own id.
    calls = [item for item in items if item.type.endswith("_call")]
    call_ids = {item.id: item.call_id for item in calls if item.id is not None}
    call_ids |= {item.call_id: item.call_id for item in calls if item.call_id is not None}

    def turn_without(*fields: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & fields:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in (item for item in items if not item.is_hosted and item.type != "additional_tools"):
        if item.type == "reasoning":
            if reasoning := _reasoning(item.content or item.summary):
                turn_without("content", "tool_calls")["reasoning"] = reasoning
        elif item.type.endswith("_call"):
            custom = json.dumps({CUSTOM_KEY: item.input}, ensure_ascii=False)
            function = {
                "name": shown_name(item.namespace, item.name or ""),
                "arguments": item.arguments if item.type == "function_call" else custom,
            }
            call = {"id": item.call_id, "function": function}
            turn_without().setdefault("tool_calls", []).append(call)
        elif item.type.endswith("_output"):
            given, result = item.call_id or "", {"role": "tool", "content": _content(item.output)}
            if not given and item.name:
                result["name"] = shown_name(item.namespace, item.name)
            messages.append(result | {"tool_call_id": call_ids.get(given, given)})
        elif item.role == "assistant":
            turn_without("content")["content"] = _content(item.content)
        else:
            messages.append({"role": item.role, "content": _content(item.content)})
    if len(messages) > MAX_MESSAGES:
        raise BadRequest(
            f"The conversation has over {MAX_MESSAGES} messages. "
            'With truncation: "auto", the oldest are dropped.',
            "input",
            TOO_LONG,
        )
    return messages


def _content(parts: list[Part] | None) -> list[dict[str, Any]]:
    """Media parts are kept. Only a sidecar's chat accepts those that aren't images."""
    return [_chat_part(part) for part in parts or ()]


def _chat_part(part: Part) -> dict[str, Any]:
    if part.type in ("thinking", "reasoning_text", "summary_text"):
        return {"type": "thinking", "thinking": part.text or part.thinking}
    if part.type not in MEDIA_FIELDS:
        return {"type": "text", "text": part.text or part.refusal}
    if part.type == "input_audio":
        return {"type": "input_audio", "input_audio": part.input_audio}
    if part.type == "input_video":
        return {"type": "video_url", "video_url": {"url": part.video_url}}
    if part.type == "input_image" and "image_url" in part.model_fields_set:
        return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
    # In the chat API, an image that is given by its id is a file too.
    file = part.model_dump(include={"filename", *MEDIA_FIELDS["input_file"]}, exclude_unset=True)
    return {"type": "file", "file": file}


def _reasoning(parts: list[Part] | None) -> str:
    if any(part.type in MEDIA_FIELDS for part in parts or ()):
        raise BadRequest("Reasoning can hold only text.", "input")
    return "\n".join(part.text or part.thinking for part in parts or ())
