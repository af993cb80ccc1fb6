"""Makes the tokens of a decision, rendering and tokenising its input once for all the questions.

Each question is rendered about a blank input, which is also the prompt of its prior. Its tokens
from the question on are then put after those of the real input. A *stub* is a prompt that has only
the first word of a question, and so shows where the input's tokens end.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptImage, Query, TokenPrompt, shared_length
from endstop.gateway.decisions.bodies import Question, text_of
from endstop.gateway.decisions.reader import Conversation
from endstop.gateway.decisions.wording import QUESTION, Wording, about_text
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.budgets import COUNTED_EXCESS, too_long
from endstop.gateway.prepare.chat.image_turns import shown_images
from endstop.gateway.prepare.encoder import Encoded
from endstop.gateway.prepare.long_texts import Wanted, refuse_excess
from endstop.gateway.prepare.token_encoder import TokenEncoder
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.request_bodies import ChatBody

_BLANK = Conversation([], about_text(""))
_CHARACTERS_FOR_A_TOKEN = 32
"""No real text has this many on average, so a longer one needn't be tokenised to be refused."""


@dataclass(frozen=True)
class Scorable:
    """One request to a worker: a prompt, and a query for each wording of each question."""

    prompt: TokenPrompt
    queries: tuple[Query, ...]
    images: tuple[PromptImage, ...] = ()

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(map(_size, self.queries))


@dataclass(frozen=True)
class DecisionPrompts:
    _encoder: TokenEncoder
    _options: GatewayOptions

    def check_size(self, questions: Sequence[Question]) -> None:
        """Refuses what is surely too large, before any of it is worded or tokenised."""
        # An option takes a token, and another for its place in a list or its closing quote.
        self._limit(2 * sum(len(each.choices or each.levels) for each in questions))
        texts = (text_of(each.instructions) for each in questions)
        options = (option for each in questions for option in each.options)
        characters = sum(map(len, texts)) + sum(len(f"{value}{about}") for value, about in options)
        self._limit(characters // _CHARACTERS_FOR_A_TOKEN)

    async def encode(
        self, conversation: Conversation, by_question: Sequence[Sequence[Wording]]
    ) -> tuple[Scorable, Scorable]:
        """A query for each wording about the conversation, and the same about a blank input."""
        context, wordings = self._options.max_model_len, list(chain(*by_question))
        await self._encoder.open_images(conversation.with_images)
        real = await self._render(conversation, QUESTION)
        if len(real) >= context:
            raise too_long(f"the input has at least {len(real)}", context, "input")
        stub = await self._render(_BLANK, QUESTION)
        blank = await self._about_blank(wordings, stub)
        rest = stub[len(blank.prompt) :]
        if real[len(real) - len(rest) :] == rest:
            asked = Scorable(real[: len(real) - len(rest)], blank.queries)
        else:
            asked = await self._one_by_one(conversation, wordings, real)
        indices = (index for index, own in enumerate(by_question) for _ in own)
        for index, query in zip(indices, asked.queries, strict=True):
            if (size := len(asked.prompt) + query.longest) > context:
                param = f"questions[{index}]"
                raise too_long(f"the input and {param} have at least {size}", context, param)
        files = await offload(lambda: shown_images(conversation.with_images))
        return replace(asked, images=await self._encoder.images.place(asked.prompt, files)), blank

    async def _about_blank(self, wordings: Sequence[Wording], stub: TokenPrompt) -> Scorable:
        whole, tokens = list[Query](), 0
        for wording in wordings:
            whole.append(query := await self._whole(_BLANK, wording))
            self._limit(tokens := tokens + _size(query) - shared_length([stub, query.suffix]))
        return _with_one_prompt(whole, stub)

    async def _one_by_one(
        self, conversation: Conversation, wordings: Sequence[Wording], stub: TokenPrompt
    ) -> Scorable:
        """For a template whose ending depends on the conversation, as SmolLM3's does on /think."""
        refuse_excess(len(stub) * len(wordings), "input")
        return _with_one_prompt([await self._whole(conversation, each) for each in wordings], stub)

    async def _whole(self, conversation: Conversation, wording: Wording) -> Query:
        """A query whose suffix is the whole prompt."""
        await asyncio.sleep(0)  # Many short questions would add up to a stall.
        prompt = await self._render(conversation, wording.question)
        texts = [wording.lead + answer for answer in ("", *wording.answers)]
        encoded = await self._encoder.encode_options(texts)
        # A token may span the lead's end and an answer's start, and is then part of the option.
        lead = shared_length(encoded)
        return Query(prompt + encoded[0][:lead], tuple(each[lead:] for each in encoded[1:]))

    async def _render(self, conversation: Conversation, question: str) -> TokenPrompt:
        """The prompt up to where a reply's answer starts, with no thinking before it."""
        messages, renderer = conversation.asking(question), self._encoder.renderer
        chat = ChatBody(messages=messages[-1:], reasoning_effort="none")
        chat = chat.model_copy(update={"messages": messages})
        ids = await renderer.encode(chat, Wanted(self._options.max_model_len + COUNTED_EXCESS))
        thinking = renderer.with_reasoning(Encoded((), 0), ids, chat, False).thinking
        if not thinking:
            return tuple(ids)
        return (*ids, *(thinking.header if thinking.opening else thinking.closing + thinking.gap))

    def _limit(self, tokens: int) -> None:
        if tokens > (most := self._options.max_question_tokens):
            raise BadRequest(
                f"The questions and their options have over {most} tokens "
                "(--max-question-tokens). Ask fewer at once: the input stays in the cache.",
                "questions",
                "too_many_question_tokens",
            )


def _with_one_prompt(whole: Sequence[Query], stub: TokenPrompt) -> Scorable:
    """Moves the tokens before the questions, which they share with `stub`, to the prompt."""
    size = shared_length([stub, *(query.suffix for query in whole)])
    return Scorable(stub[:size], tuple(Query(each.suffix[size:], each.options) for each in whole))


def _size(query: Query) -> int:
    return len(query.suffix) + sum(map(len, query.options))
