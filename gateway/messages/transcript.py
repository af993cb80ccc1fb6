"""Turns a request's system prompt and messages into a chat's, and maps places in those back."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from endstop.contract.errors import BadRequest
from endstop.gateway.messages.blocks import BlockSource, ContentBlock
from endstop.gateway.messages.bodies import CountTokensBody
from endstop.gateway.messages.signatures import thinking_in
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.protocol.messages import MAX_MESSAGES
from endstop.gateway.protocol.parsing import compact_json
from endstop.gateway.protocol.reply_bodies import FieldReport, Json

BILLING_HEADER = "x-anthropic-billing-header"
# Claude Code starts its system prompt with this line, whose hash differs in every request.
_BILLING_LINE = re.compile(rf"\A{BILLING_HEADER}:.*\n*")
_MATERIAL = ("text", "image", "document", "search_result")
# The types of block that each kind of place may hold.
_ALLOWED = {
    "system prompt": ("text",),
    "system message": ("text", "tool_addition", "tool_removal"),
    "user message": (*_MATERIAL, "tool_result"),
    "assistant message": ("text", "thinking", "tool_use"),
    "tool_result": (*_MATERIAL, "tool_reference"),
    "document": ("text", "image"),
    "search_result": ("text",),
}
_CHAT_PATH = re.compile(r"messages\[(\d+)\](?:\.content\[(\d+)\])?(.*)")
_MESSAGE_PATH = re.compile(r"messages\[(\d+)\]\.(.*)")


@dataclass(frozen=True)
class _Piece:
    """One part of a chat's message."""

    path: str
    """Where the text or the media is in the request. Our own markup has no path."""
    text: str = ""
    label: str = ""
    """Our own words before the text."""
    media: Json | None = None


@dataclass
class _Turn:
    """One message of the chat."""

    role: str
    path: str
    pieces: list[_Piece] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers: str = ""
    """The id of the call that a tool's result answers."""

    def as_message(self) -> Json:
        parts = [p.media or {"type": "text", "text": p.label + p.text} for p in self.pieces]
        # A model writes one unbroken text, so nothing goes between an assistant's blocks.
        unbroken = self.role == "assistant" and not self.calls
        return {
            "role": self.role,
            "content": "".join(p.text for p in self.pieces) if unbroken else parts,
            "reasoning_content": "\n".join(filter(None, self.thoughts)) or None,
            "tool_calls": self.calls,
            "tool_call_id": self.answers,
        }


class Transcript:
    def __init__(self, body: CountTokensBody, joins_users: bool, moves_media: bool) -> None:
        """Neighbouring messages of one role are one turn. `joins_users` can keep a user's apart.

        `moves_media` is for a sidecar, in whose chats only a user's message can hold media.
        """
        self._moves_media = moves_media
        self.had_billing_line = False
        self._turns: list[_Turn] = []
        self._system(body.system, "system", "system prompt")
        last_user = max((i for i, m in enumerate(body.messages) if m.role == "user"), default=-1)
        for index, message in enumerate(body.messages):
            path = f"messages[{index}].content"
            if message.role == "assistant":
                self._assistant(message.content, path)
            elif message.role == "user":
                if not joins_users:
                    self._turns.append(_Turn("user", path))
                self._user(message.content, path)
            elif message.clear_at == "never" or index > last_user:
                self._system(message.content, path, "system message")
        if not self._turns:
            raise BadRequest("messages has no content to reply to.", "messages")
        if len(self._turns) > MAX_MESSAGES:
            excess = f"The conversation has over {MAX_MESSAGES} messages and tool results."
            raise BadRequest(excess, "messages", TOO_LONG)

    def chat_messages(self) -> list[Json]:
        return [turn.as_message() for turn in self._turns]

    def prefill_path(self) -> str | None:
        """Where the assistant's last message is, if the reply is to continue it."""
        last = self._turns[-1]
        if last.calls:
            raise BadRequest(
                "The last message has a tool_use, so a user message with its tool_result "
                "must follow.",
                last.path,
            )
        if last.thoughts and not last.pieces:
            message = "The last message has only thinking, and a reply can continue only text."
            raise BadRequest(message, last.path)
        return last.path if last.role == "assistant" else None

    def own_path(self, chat_path: str) -> str:
        """The place in the request that a path into the chat's `messages` stands for."""
        if not (found := _CHAT_PATH.match(chat_path)) or int(found[1]) >= len(self._turns):
            return chat_path
        turn = self._turns[int(found[1])]
        if found[2] and int(found[2]) < len(turn.pieces):
            return turn.pieces[int(found[2])].path or turn.path
        return f"{turn.path}.tool_use_id" if found[3] == ".tool_call_id" else turn.path

    def with_own_place(self, report: FieldReport) -> Json:
        """Moves a quote's `message` and `span` to the caller's message, and adds its `path`."""
        if "message" not in report:
            return dict(report)
        start, end = report["span"]
        rest = {name: value for name, value in report.items() if name not in ("message", "span")}
        offset = 0
        for piece in (each for each in self._turns[report["message"]].pieces if not each.media):
            offset += len(piece.label)
            place = _MESSAGE_PATH.fullmatch(piece.path)
            if place and offset <= start <= offset + len(piece.text):
                span = [start - offset, end - offset]
                return rest | {"span": span, "message": int(place[1]), "path": place[2]}
            offset += len(piece.text) + 1  # A chat joins a message's parts with newlines.
        return rest

    def _turn(self, role: str, path: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role, path))
        return self._turns[-1]

    def _system(self, blocks: Sequence[ContentBlock], path: str, place: str) -> None:
        for at, block in _checked(blocks, path, place):
            text, lines = _BILLING_LINE.subn("", block.text if block.type == "text" else "")
            self.had_billing_line |= bool(lines)
            if text:
                self._turn("system", path).pieces.append(_Piece(f"{at}.text", text))

    def _assistant(self, blocks: Sequence[ContentBlock], path: str) -> None:
        for at, block in _checked(blocks, path, "assistant message"):
            if block.type == "tool_use":
                call = {"name": block.name, "arguments": compact_json(block.input, f"{at}.input")}
                self._turn("assistant", path).calls.append({"id": block.id, "function": call})
            elif block.type == "thinking":
                if thought := block.thinking or _omitted_thinking(block, at):
                    self._turn("assistant", path).thoughts.append(thought)
            elif block.text:
                self._turn("assistant", path).pieces.append(_Piece(f"{at}.text", block.text))

    def _user(self, blocks: Sequence[ContentBlock], path: str) -> None:
        if not blocks:
            self._turn("user", path)
        for at, block in _checked(blocks, path, "user message"):
            if block.type != "tool_result":
                self._turn("user", path).pieces += _pieces(block, at)
                continue
            pieces = list(_inner_pieces(block.content, f"{at}.content", "tool_result"))
            moved = [each for each in pieces if each.media and self._moves_media]
            kept = [each for each in pieces if not (each.media and self._moves_media)]
            if block.is_error or block.status == "failed":
                first = kept.pop(0) if kept and not kept[0].media else _Piece("")
                kept.insert(0, replace(first, label=f"Error: {first.label}"))
            self._turns.append(_Turn("tool", at, kept, answers=block.tool_use_id))
            if moved:
                self._turn("user", path).pieces += moved


def _checked(
    blocks: Sequence[ContentBlock], path: str, place: str
) -> Iterator[tuple[str, ContentBlock]]:
    """Yields each block that reaches the prompt, with its path."""
    for index, block in enumerate(blocks):
        if block.is_left_out:
            continue
        at = f"{path}[{index}]"
        if block.type not in _ALLOWED[place]:
            allowed = ", ".join(_ALLOWED[place])
            message = f"{at} has the type {block.type}, but this {place} may hold only {allowed}."
            raise BadRequest(message, f"{at}.type")
        yield at, block


def _omitted_thinking(block: ContentBlock, path: str) -> str:
    try:
        return thinking_in(block.signature)
    except ValueError:
        param = f"{path}.signature"
        raise BadRequest(f"{param} is damaged. Send it back as it came.", param) from None


def _inner_pieces(blocks: Sequence[ContentBlock], path: str, place: str) -> Iterator[_Piece]:
    for at, block in _checked(blocks, path, place):
        yield from _pieces(block, at)


def _pieces(block: ContentBlock, path: str) -> Iterator[_Piece]:
    source = block.source
    if block.type == "text":
        yield _Piece(f"{path}.text", block.text)
    elif block.type == "tool_reference":
        yield _Piece(f"{path}.tool_name", block.tool_name, "You can call the tool ")
    elif block.type == "image":
        yield _Piece(path, media={"type": "image_url", "image_url": {"url": _url(source, path)}})
    else:
        yield _Piece("", label=f"<{block.type}>")
        for name in ("title", "source", "context"):
            if (text := getattr(block, name)) and isinstance(text, str):
                yield _Piece(f"{path}.{name}", text, f"{name.title()}: ")
        if isinstance(source, str):
            yield from _inner_pieces(block.content, f"{path}.content", "search_result")
        elif source.type == "text":
            yield _Piece(f"{path}.source.data", source.data)
        elif source.type == "content":
            yield from _inner_pieces(source.content, f"{path}.source.content", "document")
        else:
            file = {"file_url" if source.type == "url" else "file_data": _url(source, path)}
            yield _Piece(path, media={"type": "file", "file": file})
        yield _Piece("", label=f"</{block.type}>")


def _url(source: BlockSource | str, path: str) -> str:
    if isinstance(source, str) or source.type not in ("base64", "url"):
        raise BadRequest("The source of an image is base64 or a url.", f"{path}.source.type")
    return source.url if source.type == "url" else f"data:{source.media_type};base64,{source.data}"
