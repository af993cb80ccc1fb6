"""Renders one model's chat prompts, and knows its tool-call syntax and reasoning markers."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptT
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.chat.chat_template import Template
from endstop.gateway.prepare.chat.reasoning import Reasoning, effort_variables
from endstop.gateway.prepare.encoder import Encoded
from endstop.gateway.prepare.long_texts import ALL_TOKENS, Wanted
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.request_bodies import ChatBody, ConversationBody, TemplateBody

log = logging.getLogger("endstop")


class ChatRenderer:
    def __init__(
        self,
        options: GatewayOptions,
        tokenizer: AsyncTokenizer,
        template: Template,
        vocabulary: Vocabulary,
    ) -> None:
        self.syntax = template.syntax
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self._template = template
        self._defaults = options.default_chat_template_kwargs or {}
        chosen, markers = options.reasoning_parser, None
        if chosen != "none":
            markers = template.markers(None if chosen == "auto" else chosen)
        encode = partial(tokenizer.blocking.encode, add_special_tokens=False)
        can = template.abilities
        self.reasoning = Reasoning(markers, can, encode, vocabulary) if markers else None

    def log_summary(self) -> None:
        reasoning = self.reasoning.markers.name if self.reasoning else "none"
        log.info("Tool calls: %s. Reasoning: %s.", self.syntax.name, reasoning)
        if self._template.is_fallback:
            log.warning(
                "The chat template has no syntax for tool calls that Endstop knows. As a fallback, "
                "tools are described in the system message, in Hermes's syntax. "
                "--tool-call-parser chooses another."
            )

    def variables(self, body: TemplateBody) -> dict[str, Any]:
        """Merge template variables. The request's beat its effort's, which beat the server's."""
        effort = body.reasoning_effort
        implied = effort_variables(effort, self._template.abilities) if effort else {}
        return {**self._defaults, **implied, **body.chat_template_kwargs}

    async def encode(self, body: ConversationBody, wanted: Wanted = ALL_TOKENS) -> list[int]:
        if body.add_generation_prompt and body.continue_final_message:
            raise BadRequest(
                "continue_final_message and add_generation_prompt can't both be true.",
                "continue_final_message",
            )
        body = body.model_copy(update={"chat_template_kwargs": self.variables(body)})
        return await self._template.encode(body, wanted)

    def with_reasoning(
        self, encoded: Encoded[PromptT], ids: Sequence[int], body: ChatBody, with_tools: bool
    ) -> Encoded[PromptT]:
        if not self.reasoning:
            if body.thinking_token_budget >= 0 and not body.has_ceilings:
                raise BadRequest(
                    "thinking_token_budget needs a reasoning model. If this is one, start the "
                    "server with --reasoning-parser.",
                    "thinking_token_budget",
                )
            return encoded
        markers = self.reasoning.markers
        if markers.switch and not self.variables(body).get(markers.switch):
            return encoded
        stops = (markers.answer_end,) if markers.answer_end else ()
        return replace(encoded, thinking=self.reasoning.after(ids, body, with_tools), stops=stops)
