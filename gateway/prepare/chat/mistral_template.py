"""Renders a conversation to token ids with mistral-common."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, cast

from mistral_common.protocol.instruct.request import ChatCompletionRequest

from endstop.contract.errors import BadRequest, StartupError
from endstop.gateway.options import ReasoningStyle, ToolCallFamily
from endstop.gateway.prepare.chat.abilities import IMAGE, Abilities, Turn, tool_call
from endstop.gateway.prepare.chat.conversation import BRIDGE, adapted, read_turns, tool_definitions
from endstop.gateway.prepare.chat.image_turns import check_markers, shown_images, with_image_parts
from endstop.gateway.prepare.chat.pairing import paired
from endstop.gateway.prepare.chat.reasoning import MARKERS, Markers
from endstop.gateway.prepare.long_texts import ALL_TOKENS, Wanted
from endstop.gateway.prepare.mistral_tokenizer import MistralTokenizer
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.image_parts import ImageFile
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.parsing import compact_json
from endstop.gateway.protocol.request_bodies import ConversationBody, TemplateBody, uses_tools
from endstop.gateway.protocol.surrogates import replace_surrogate_escapes
from endstop.gateway.tools.syntax import MISTRAL_ARGS, MISTRAL_LIST, Syntax, syntax_of
from endstop.images.processor import ImageProcessor

# Keys are the first tokenizer version with each syntax. A reply must be valid as its history.
_SYNTAXES = {
    2: replace(MISTRAL_LIST, follows_text=False, separator=None),
    3: replace(MISTRAL_LIST, follows_text=False),
    7: MISTRAL_LIST,
    11: MISTRAL_ARGS,
}
_IMAGE_CHUNK = {"type": "image_url", "image_url": {"url": "unused"}}


def call_syntax(tokenizer: MistralTokenizer, parser: ToolCallFamily | Literal["auto"]) -> Syntax:
    """`parser` is --tool-call-parser. Version 1 has no syntax of its own, so it can take any."""
    if not (versions := [first for first in _SYNTAXES if first <= tokenizer.version]):
        return syntax_of("hermes" if parser == "auto" else parser)
    if parser not in ("auto", "mistral"):
        raise StartupError(
            f"--tool-call-parser {parser} needs --tokenizer-mode hf: mistral-common writes calls "
            "in Mistral's syntax."
        )
    return _SYNTAXES[max(versions)]


class MistralTemplate:
    def __init__(
        self,
        tokenizer: MistralTokenizer,
        syntax: Syntax,
        async_tokenizer: AsyncTokenizer,
        images: ImageProcessor | None = None,
    ) -> None:
        self.syntax = syntax
        self.is_fallback = tokenizer.version < min(_SYNTAXES)
        self.abilities = Abilities(efforts=tokenizer.efforts)
        self._tokenizer = tokenizer
        self._run = async_tokenizer.run
        self._placeholder = images.token_id if images else None
        if images:
            tokenizer.mark_images_with(images.token_id)

    def markers(self, chosen: ReasoningStyle | None) -> Markers | None:
        reasons = chosen or self._tokenizer.has_control("[/THINK]")
        return MARKERS[chosen or "mistral"] if reasons else None

    async def encode(self, body: ConversationBody, wanted: Wanted = ALL_TOKENS) -> list[int]:
        if body.chat_template_kwargs.keys() - {"reasoning_effort"} or (
            body.chat_template_kwargs and not self.abilities.efforts
        ):
            raise BadRequest(
                "chat_template_kwargs needs a Jinja template, and this model's prompts are made "
                "by mistral-common.",
                "chat_template_kwargs",
            )
        turns, shown, size = await offload(lambda: self._read(body))
        files = await offload(lambda: shown_images(body.messages or ()))
        size += sum(file.placeholders for file in files)
        return await self._run(size, lambda: self._spelled(self._render(turns, shown, body), files))

    def _spelled(self, ids: list[int], files: Sequence[ImageFile]) -> list[int]:
        """Replace each image's marker with its rows. No text can become a control token."""
        if not files:
            return ids
        check_markers(ids.count(self._placeholder or 0), files)
        spelled, images = list[int](), iter(files)
        for token in ids:
            names = (
                re.findall(r"\[\w+\]", next(images).spelling) if token == self._placeholder else ()
            )
            spelled += map(self._tokenizer.control_id, names) if names else [token]
        return spelled

    def _read(self, body: ConversationBody) -> tuple[list[Turn], list[Any], int]:
        messages, tools = body.messages or (), body.shown_tools
        if uses_tools(body) and self.is_fallback:
            given = read_turns(messages, self.syntax), tool_definitions(tools)
            turns, shown = adapted(*given, self.syntax, self.abilities)[0], []
        else:
            turns, shown = [], [tool.model_dump() for tool in tools]
            for turn in with_image_parts([self._turn(each) for each in paired(messages)], False):
                after_result = turns and turns[-1]["role"] == "tool"
                if after_result and turn["role"] not in ("tool", "assistant"):
                    turns.append(BRIDGE)
                if not isinstance(parts := turn["content"], str):
                    turn["content"] = [_IMAGE_CHUNK if part is IMAGE else part for part in parts]
                turns.append(turn)
        size = len(compact_json(turns, "messages")) + len(compact_json(shown, "tools"))
        return turns, shown, size

    def _turn(self, message: Message) -> Turn:
        # Each version joins a message's parts in its own way, so several are passed on as parts.
        is_text = len(message.content) <= 1 and not message.images
        turn: Turn = {
            "role": "system" if message.role == "developer" else message.role,
            "content": message.text if is_text else message.content,
        }
        # mistral-common parses arguments as JSON, and in early versions results too.
        if message.role == "tool":
            parts = [
                part | {"text": replace_surrogate_escapes(part["text"])}
                if part["type"] == "text"
                else part
                for part in message.content
            ]
            turn |= {
                "content": replace_surrogate_escapes(message.text) if is_text else parts,
                "tool_call_id": self.syntax.shown_id(message.tool_call_id),
                "name": message.name,
            }
        for call in message.tool_calls:
            arguments = replace_surrogate_escapes(call.function.arguments)
            shown = tool_call(self.syntax.shown_id(call.id), call.function.name, arguments)
            turn.setdefault("tool_calls", []).append(shown)
        if reasoning := message.reasoning_content or message.reasoning:
            turn["reasoning"] = reasoning
        return turn

    def _render(self, turns: list[Turn], tools: list[Any], body: TemplateBody) -> list[int]:
        try:
            request = ChatCompletionRequest.from_openai(
                turns,
                tools or None,
                continue_final_message=body.continue_final_message,
                reasoning_effort=body.chat_template_kwargs.get("reasoning_effort"),
            )
            return cast(list[int], self._tokenizer.chat.encode_chat_completion(request).tokens)
        except Exception as error:  # mistral-common raises many types, even AssertionError.
            cause = " ".join(f"{error!s:.500}".split()) or type(error).__name__
            param = "tools" if cause.startswith("Invalid tool schema") else "messages"
            raise BadRequest(f"mistral-common can't render this request: {cause}", param) from None
