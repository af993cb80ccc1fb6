"""Serves /v1/messages: reads a request, and prepares its reply or counts its prompt."""

from dataclasses import replace
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.contract.request import ForwardedChat
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.generate.replies import Generation, Reply
from endstop.gateway.messages.bodies import CountTokensBody
from endstop.gateway.messages.reader import MessagesRequest
from endstop.gateway.messages.writer import MessageWriter
from endstop.gateway.prepare.encoder import PromptSize
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.request_bodies import ChatBody


class MessagesService:
    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self._pipeline = pipeline

    async def read(self, body: CountTokensBody) -> MessagesRequest:
        is_task, kind = body.model in self._pipeline.tasks, self._pipeline.encoder.chat_body
        return await offload(lambda: MessagesRequest(body, is_task, kind))

    async def create(self, request: MessagesRequest) -> Reply:
        generation, fills_context = await self._prepared(await offload(request.as_chat))
        ignored = [*map(request.own_param, generation.ignored), *_unused(request, generation)]
        generation = replace(generation, ignored=list(dict.fromkeys(ignored)))
        return Reply(generation, MessageWriter(request, generation, fills_context))

    async def measure(self, request: MessagesRequest) -> PromptSize:
        return await self._pipeline.measure_chat(await offload(request.as_chat))

    async def _prepared(self, chat: ChatBody) -> tuple[Generation, bool]:
        """Returns the generation, and whether its budget was lowered to the rest of the context."""
        asked = (
            chat.max_tokens if chat.max_completion_tokens is None else chat.max_completion_tokens
        )
        generation = await self._pipeline.prepare_chat(chat)
        [request] = generation.requests
        is_lowered = request.max_tokens < (asked or 0)
        if isinstance(request.prompt, tuple):
            return generation, is_lowered
        # A sidecar may not know the prompt's length or the context's. If the upstream refuses the
        # budget as too large, a request with no budget gets whatever room there is.
        try:
            return await generation.started(), is_lowered
        except BadRequest as error:
            if error.code != TOO_LONG:
                raise
        unbounded = chat.model_copy(update={"max_tokens": None, "max_completion_tokens": None})
        generation = await self._pipeline.prepare_chat(unbounded)
        requests = [replace(generation.requests[0], max_tokens=request.max_tokens)]
        return replace(generation, requests=requests), True


def _unused(request: MessagesRequest, generation: Generation) -> list[str]:
    """The fields that ask for thinking, if the model is known not to think in this reply."""
    body, [sent] = request.body, generation.requests
    if sent.thinking or isinstance(sent.prompt, ForwardedChat):
        return []
    if body.thinking and not body.thinking.is_on:
        return []
    asked = {
        "thinking": body.thinking,
        "output_config.effort": body.output_config.effort,
        "thinking_token_budget": body.thinking_token_budget >= 0,
    }
    return [name for name, given in asked.items() if given]
