"""Counts a forwarded chat's tokens as its upstream will, or says why that can't be done."""

from dataclasses import replace

from endstop.contract.errors import BadGateway, NotFound, Unavailable
from endstop.contract.request import ForwardedChat
from endstop.gateway.upstream.client.dialects import NO_THINKING
from endstop.gateway.upstream.pool.upstream import Upstream


async def count_chat(upstream: Upstream, chat: ForwardedChat, model: str, constrained: bool) -> int:
    """The count is of the whole prompt, before any `truncate_prompt_tokens`."""
    if not (dialect := upstream.dialect):
        raise Unavailable("The upstream was marked down while the request was being prepared.")
    dialect.request(chat, None)  # This refuses the fields that the server lacks.
    for name in dialect.uncounted:
        if name in chat.fields:
            raise dialect.cannot(f"can't count the tokens of a chat that has {name}", name)
    if any(isinstance(turn.get("content"), list) for turn in chat.messages):
        raise dialect.cannot("can't count the tokens of parts that aren't text", "messages")
    if "task_fingerprint" in (upstream.card(model) or {}):
        raise dialect.cannot("must be asked directly to count a task's tokens", "model")
    fields = {**chat.fields, "model": upstream.name_for(model)}
    if constrained and not dialect.reasons_under_grammar:
        fields["chat_template_kwargs"] = {**fields.get("chat_template_kwargs", {}), **NO_THINKING}
    try:
        ids = await upstream.prompt_ids(replace(chat, fields=fields))
    except (BadGateway, NotFound) as error:
        if error.code == "model_not_found":
            raise
        # A proxy in front of the server may not forward the route.
        cause = error.message.removesuffix(".")
        raise dialect.cannot(f"didn't count the tokens at its /tokenize. {cause}", None) from None
    if ids is None:
        raise dialect.cannot("has no route that counts a chat's tokens", None)
    return len(ids)


def room_for_reply(upstream: Upstream, model: str, prompt_tokens: int) -> int | None:
    if upstream.most_tokens and prompt_tokens >= upstream.most_tokens:
        return 0
    context = upstream.context(model)
    return context - prompt_tokens if context else None
