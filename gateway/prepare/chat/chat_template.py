"""Renders a conversation to token ids with the model's Jinja chat template."""

import inspect
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, Protocol, cast

from endstop.contract.errors import BadRequest
from endstop.gateway.options import ReasoningStyle, ToolCallFamily
from endstop.gateway.prepare.chat.abilities import PROBE, USER, Abilities, Turn, find_abilities
from endstop.gateway.prepare.chat.conversation import adapted, read_turns, tool_definitions
from endstop.gateway.prepare.chat.image_turns import (
    check_markers,
    shown_images,
    with_image_parts,
    with_text_as_part,
    with_texts_joined,
)
from endstop.gateway.prepare.chat.reasoning import Markers, markers_in
from endstop.gateway.prepare.long_texts import ALL_TOKENS, TOO_LONG, Wanted, encode_wanted
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.image_parts import ImageFile
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.parsing import compact_json
from endstop.gateway.protocol.request_bodies import ConversationBody, TemplateBody
from endstop.gateway.tools.syntax import HERMES, Syntax, syntax_in, syntax_of
from endstop.images.processor import ImageProcessor

log = logging.getLogger("endstop")

MAX_CONTROL_TOKENS = 50_000


class Template(Protocol):
    """Renders a conversation's prompt. `ChatTemplate` uses Jinja, and `MistralTemplate` doesn't."""

    syntax: Syntax
    is_fallback: bool
    """True if the model has no known syntax for tool calls, and so is given Hermes's."""
    abilities: Abilities

    def markers(self, chosen: ReasoningStyle | None) -> Markers | None:
        """Return the reasoning markers of the chosen style, or else the model's own, if any."""

    async def encode(self, body: ConversationBody, wanted: Wanted = ALL_TOKENS) -> list[int]:
        """Only the template can write a control token. In a message, its text stays text."""


class ChatTemplate:
    def __init__(
        self,
        async_tokenizer: AsyncTokenizer,
        override: str | None,
        tool_call_parser: ToolCallFamily | Literal["auto"] = "auto",
        images: ImageProcessor | None = None,
    ) -> None:
        """`override` is Jinja source to use in place of the tokenizer's own template."""
        tokenizer: Any = async_tokenizer.blocking
        self._tokenizer = tokenizer
        self._run = async_tokenizer.run
        self._override = override
        self.text: str = ""
        if override or tokenizer.chat_template:
            self.text = tokenizer.get_chat_template(override, tools=[])
        chosen = None if tool_call_parser == "auto" else syntax_of(tool_call_parser, self.text)
        syntax = chosen or syntax_in(self.text)
        self.syntax, self.is_fallback = syntax or HERMES, syntax is None
        self._marker = images.family.marker if images else ""
        # A vision model's template may look only for parts, and find no text in a string.
        self._needs_parts, probe = False, [USER | {"content": PROBE}]
        if PROBE not in self._try(probe, None):
            self._needs_parts = PROBE in self._try([with_text_as_part(probe[0])], None)
        self.abilities = find_abilities(self._try, self.text, syntax is not None, self._marker)
        own = self.markers(None)
        marks = f"{self.syntax.sample} <tool_response></tool_response> {own.end if own else ''}"
        # A large square has every row and column that an image can have.
        written = f"{self.text} {marks} {self._marker} {images.spell(4096, 4096) if images else ''}"
        controls = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.special or (token.content in written and token.content.strip())
        }
        self._control = _any_of(controls)
        # An assistant's own reasoning may be inline, where the template looks for its markers.
        inline = {own.opening.strip(), own.end} if own and not own.header else set()
        self._control_for_assistant = _any_of(controls - inline)
        self._bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations"),
        }

    def markers(self, chosen: ReasoningStyle | None) -> Markers | None:
        return markers_in(self.text, chosen, self._try)

    async def encode(self, body: ConversationBody, wanted: Wanted = ALL_TOKENS) -> list[int]:
        if not self.text:
            raise BadRequest(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        if reserved := self._reserved.intersection(body.chat_template_kwargs):
            raise BadRequest(
                f"chat_template_kwargs can't set {min(reserved)}.", "chat_template_kwargs"
            )

        def read() -> tuple[dict[str, Any], list[ImageFile], str]:
            turns = read_turns(body.messages or (), self.syntax)
            shown = with_image_parts(turns, self.abilities.images_in_results)
            parts = {
                "messages": [with_texts_joined(turn, "\n") for turn in shown],
                "tools": tool_definitions(body.shown_tools),
                "chat_template_kwargs": body.chat_template_kwargs,
            }
            return (
                parts,
                shown_images(body.messages or ()),
                "".join(
                    compact_json(item, param)
                    for param, part in parts.items()
                    for item in (part if isinstance(part, list) else [part])
                ),
            )

        parts, files, given = await offload(read)
        size = len(given) + sum(len(file.spelling) for file in files)
        ids = await self._run(size, lambda: self._encode(parts, files, body, given, wanted))
        return self._bos + ids if body.add_special_tokens and ids[:1] != self._bos else ids

    def _encode(
        self,
        parts: dict[str, Any],
        files: Sequence[ImageFile],
        body: TemplateBody,
        given: str,
        wanted: Wanted,
    ) -> list[int]:
        # Sanitise only when needed, since that is slower and drops its own sentinel characters.
        found = self._control.finditer(given.replace('\\"', '"'))
        if sanitizes := len(list(islice(found, MAX_CONTROL_TOKENS + 1))):
            if sanitizes > MAX_CONTROL_TOKENS:
                message = f"The request's text spells out over {MAX_CONTROL_TOKENS} special tokens."
                raise BadRequest(message, "messages", TOO_LONG)
            parts = self._marked(parts)
        starts_turn = body.add_generation_prompt is not False and not body.continue_final_message
        options = {
            "add_generation_prompt": starts_turn,
            "continue_final_message": body.continue_final_message,
            **parts["chat_template_kwargs"],
        }

        def encode(text: str) -> list[int]:
            flags = {"sanitize_control_tokens": bool(sanitizes), "verbose": False}
            ids: list[int] = self._tokenizer(text, add_special_tokens=False, **flags)["input_ids"]
            return ids

        try:
            text = self._render(parts["messages"], parts["tools"], options)
            return encode_wanted(encode, self._spelled(text, files) if files else text, wanted)
        except BadRequest:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRequest(f"The chat template failed: {error!s:.500}", "messages") from None

    def _spelled(self, text: str, files: Sequence[ImageFile]) -> str:
        """Expand markers as text, since an image's line breaks may merge with their neighbours."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        as_text = re.escape(mark_control_tokens(self._marker, self._control))
        found = list(re.finditer(f"{as_text}|({re.escape(self._marker)})", text))
        starts = [each.start() for each in found if each[1]]
        check_markers(len(starts), files)
        pieces, end = list[str](), 0
        for start, file in zip(starts, files, strict=True):
            pieces += text[end:start], file.spelling
            end = start + len(self._marker)
        return "".join([*pieces, text[end:]])

    def _marked(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Mark control tokens in the caller's text as plain text, before we add markers of ours."""
        from transformers.utils.chat_template_utils import mark_control_tokens

        for param, part in parts.items():
            if found := self._control.search("\0".join(_keys(part))):
                raise BadRequest(f"A key in {param} contains the special token {found[0]}.", param)
        marked = mark_control_tokens(parts, self._control)
        for turn, given in zip(marked["messages"], parts["messages"], strict=True):
            if turn["role"] == "assistant":
                turn["content"] = mark_control_tokens(given["content"], self._control_for_assistant)
        return cast(dict[str, Any], marked)

    def _render(self, turns: list[Turn], tools: list[Any], options: dict[str, Any]) -> str:
        can = self.abilities
        try:
            return self._apply(*adapted(turns, tools, self.syntax, can), **options)
        except Exception as error:
            if not tools or can.tools != "variable":
                raise
            # A template that spells schemas out in its own way fails on some valid ones.
            described = adapted(turns, tools, self.syntax, replace(can, tools="described"))
            text = self._apply(*described, **options)
            cause = type(error).__name__
            log.warning("The chat template raised %s, so tools went in the system message.", cause)
            return text

    def _apply(self, turns: list[Turn], tools: list[Any] | None, **options: Any) -> str:
        # By now, two texts are side by side only where turns were merged.
        turns = [with_texts_joined(turn, "\n\n") for turn in turns]
        turns = list(map(with_text_as_part, turns)) if self._needs_parts else turns
        rendered = self._tokenizer.apply_chat_template(
            turns, tools, chat_template=self._override, tokenize=False, **options
        )
        return cast(str, rendered)

    def _try(self, turns: list[Turn], tools: list[Any] | None, **options: Any) -> str:
        try:
            return self._apply(turns, tools, **{"add_generation_prompt": True} | options)
        except Exception:  # There is no template, or it refuses.
            return ""


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _keys(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
