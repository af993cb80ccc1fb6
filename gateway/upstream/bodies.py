"""A sidecar's request bodies, which also carry what only the upstream understands."""

from collections.abc import Collection
from itertools import chain, islice
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.callers import caller, scoped
from endstop.gateway.protocol.field_types import Body
from endstop.gateway.protocol.messages import MAX_MESSAGES, Message, as_parts
from endstop.gateway.protocol.request_bodies import ChatBody, CompletionBody, GenerationBody
from endstop.gateway.protocol.unknown_fields import MOST_NAMES
from endstop.gateway.protocol.unsupported import REQUEST_FIELDS
from endstop.gateway.upstream.client.extensions import KNOWN_FIELDS, Extensions
from endstop.gateway.upstream.media import MediaGuard

# These fields are forwarded to the upstream unchanged, unless they have their default value.
_FORWARDED = {
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "skip_special_tokens", "cache_salt"),
    *("truncate_prompt_tokens", "truncation_side", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
    *("thinking_token_budget", "logprobs", "top_logprobs", "use_beam_search", "length_penalty"),
    "reasoning_effort",
}
# These fields would give an upstream an address to call, resume another caller's session, or
# change the reply in ways that the sidecar can't see.
_NEVER_FORWARDED = {
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "session_params"),
    *("n_cmpl", "response_fields", "stream_reasoning"),
}
# An upstream shares these ids among all its callers, so the sidecar scopes them by tenant.
_IDS = ("session_id", "request_id", "rid")


class _Extensions(Body):
    """Fields that our engine refuses but an upstream may accept. They are forwarded."""

    allowed_token_ids: Any = None
    bad_words: Any = None
    logits_processors: Any = None
    repetition_detection: Any = None
    watermarking: Any = None
    vllm_xargs: Any = None
    include_reasoning: Any = None
    chat_template: Any = None
    documents: Any = None
    suffix: Any = None


_Parts = Annotated[list[dict[str, Any]], Field(fail_fast=True), BeforeValidator(as_parts)]


class RichMessage(Message):
    content: _Parts = Field(default=[])  # type: ignore[assignment]

    @model_validator(mode="after")
    def _may_have_its_parts(self) -> "RichMessage":
        for part in self.content:
            if not isinstance(part.get("type"), str):
                raise ValueError("A part needs a type")
            if part.get("type") == "text" and not isinstance(part.get("text"), str):
                raise ValueError("A text part needs text")
            if part.get("type") != "text" and self.role != "user":
                raise ValueError("Only a user message can have parts that aren't text")
        return self


class SidecarChatBody(ChatBody, _Extensions):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[  # type: ignore[assignment]
        list[RichMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    ]


class SidecarCompletionBody(CompletionBody, _Extensions):
    model_config = ConfigDict(extra="allow")


def forwarded(body: GenerationBody, media: MediaGuard) -> dict[str, Any]:
    """Return the fields to forward, which exclude stop strings, constraints and the prompt."""
    unknown = body.model_extra or {}
    # The other route's own fields mean nothing on this one.
    ours = ChatBody.model_fields.keys() | CompletionBody.model_fields.keys()
    if refused := sorted(unknown.keys() & _NEVER_FORWARDED):
        raise BadRequest(
            f"{refused[0]} can't be sent through a sidecar.", refused[0], "unsupported_parameter"
        )
    named = body.model_dump(include={*_FORWARDED, *_Extensions.model_fields}, exclude_defaults=True)
    fields = {k: v for k, v in unknown.items() if k not in ours}
    fields |= {k: v for k, v in named.items() if k not in unknown}
    for name in named.keys() & REQUEST_FIELDS.keys():
        if named[name] in REQUEST_FIELDS[name]:  # A neutral value needs no upstream's support.
            del fields[name]
    fields = media.fields(fields, known=named.keys() | KNOWN_FIELDS)
    if caller.get().tenant:
        fields |= {name: scoped(str(fields[name])) for name in _IDS if fields.get(name)}
    if body.top_k == 0:
        fields["top_k"] = -1
    if body.stop_token_ids and body.include_stop_str_in_output:
        fields["include_stop_str_in_output"] = True
    return fields


def ignored(
    body: GenerationBody, upstreams: Collection[Extensions], in_chat: bool
) -> tuple[str, ...]:
    """Name the extension fields that at least one of the upstreams ignores on this route."""
    given = {name: getattr(body, name) for name in _Extensions.model_fields}
    names = (
        name
        for name, value in chain(given.items(), (body.model_extra or {}).items())
        if value is not None
        and value not in REQUEST_FIELDS.get(name, ())
        and not all(each.has(name, in_chat) for each in upstreams)
    )
    return tuple(islice(names, MOST_NAMES))
