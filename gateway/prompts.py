"""From text or messages to token ids, and back, without stalling the event loop."""

import asyncio
import inspect
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar, cast

from contract.errors import BadRequest
from gateway.bodies import Message, TemplateBody
from gateway.parsing import compact_json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")

# In characters. Below the first, a hop to a thread costs about as much as the work. Above the
# second, tokenising takes so much memory that such texts must take turns.
_INLINE_SIZE = 2_000
_HUGE_SIZE = 500_000


class Prompter:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", chat_template: str | None) -> None:
        self._tokenizer = tokenizer
        self._template = chat_template
        self._huge_texts = ThreadPoolExecutor(1, "tokenize")
        added = (re.escape(token) for token in tokenizer.get_added_vocab() if token.strip())
        self._added_token = re.compile("|".join(added) or "(?!)")
        self._bos = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations"),
        }

    async def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A raw prompt, in which a special token's text is that token."""
        encode = self._tokenizer.encode
        ids: list[int] = await self._run(
            len(text), lambda: encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )
        return ids

    async def encode_chat(self, messages: Sequence[Message], body: TemplateBody) -> list[int]:
        """A conversation, in which only the template can write a control token."""
        if not (self._template or self._tokenizer.chat_template):
            raise BadRequest(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        if body.add_generation_prompt and body.continue_final_message:
            raise BadRequest(
                "continue_final_message and add_generation_prompt can't both be true.",
                "continue_final_message",
            )
        if reserved := self._reserved.intersection(body.chat_template_kwargs):
            raise BadRequest(
                f"chat_template_kwargs can't set {min(reserved)}.", "chat_template_kwargs"
            )
        conversation = [_template_message(message) for message in messages]
        given = compact_json([conversation, body.chat_template_kwargs], "chat_template_kwargs")
        ids = await self._run(len(given), lambda: self._render(conversation, body, given))
        return self._bos + ids if body.add_special_tokens and ids[:1] != self._bos else ids

    async def decode(self, ids: Sequence[int]) -> str:
        decode = self._tokenizer.decode
        text = await self._run(
            len(ids), lambda: decode(list(ids), clean_up_tokenization_spaces=False)
        )
        return cast(str, text)

    async def token_names(self, ids: list[int]) -> list[str]:
        names = await self._run(len(ids), lambda: self._tokenizer.convert_ids_to_tokens(ids))
        return cast(list[str], names)

    def _render(
        self, conversation: list[dict[str, str]], body: TemplateBody, given: str
    ) -> list[int]:
        starts_turn = body.add_generation_prompt is not False and not body.continue_final_message
        try:
            ids = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=self._template,
                add_generation_prompt=starts_turn,
                continue_final_message=body.continue_final_message,
                # Only where needed: it is slower, and drops the characters that it uses as marks.
                sanitize_control_tokens=bool(self._added_token.search(given)),
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **body.chat_template_kwargs,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise BadRequest(f"The chat template failed: {error!s:.500}", "messages") from None
        return cast(list[int], ids)

    async def _run(self, size: int, work: Callable[[], T]) -> T:
        if size < _INLINE_SIZE:
            return work()
        executor = self._huge_texts if size > _HUGE_SIZE else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)


def _template_message(message: Message) -> dict[str, Any]:
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.text,
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
    }
    return {name: value for name, value in fields.items() if value is not None}
