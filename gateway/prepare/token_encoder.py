"""The `Encoder` for our own workers: prompts become token ids that fit the context."""

import asyncio
from collections.abc import Sequence

from endstop.contract.errors import BadRequest
from endstop.contract.request import Sampling, TokenPrompt
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.budgets import COUNTED_EXCESS, fit_context, kept_tokens, too_long
from endstop.gateway.prepare.chat.chat_template import Template
from endstop.gateway.prepare.chat.image_turns import shown_images
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.prepare.encoder import Encoded, PromptSize
from endstop.gateway.prepare.images.reader import NO_TOWER, ImageReader, ignored_fields
from endstop.gateway.prepare.long_texts import (
    ALL_TOKENS,
    MAX_TOKENS,
    TOO_LONG,
    Wanted,
    refuse_excess,
)
from endstop.gateway.prepare.params import RequestParams, check_token_ids, read_sampling
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import Detokenized, Tokenized
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from endstop.gateway.tools.syntax import Syntax
from endstop.images.processor import ImageProcessor, NoImages


class TokenEncoder:
    chat_body = ChatBody
    completion_body = CompletionBody

    def __init__(
        self,
        options: GatewayOptions,
        tokenizer: AsyncTokenizer,
        template: Template,
        vocabulary: Vocabulary,
        images: ImageProcessor | NoImages = NO_TOWER,
    ) -> None:
        self.images = ImageReader(options, images)
        self.vocabulary = vocabulary
        self._options = options
        self._tokenizer = tokenizer
        self.renderer = ChatRenderer(options, tokenizer, template, vocabulary)
        self._longest_prompt = options.max_model_len * max(map(len, vocabulary.tokens))

    def syntax(self, model: str | None) -> Syntax:
        return self.renderer.syntax

    def read_sampling(self, body: GenerationBody) -> Sampling:
        return read_sampling(body, self._options.sampling, self.vocabulary)

    async def open_images(self, messages: Sequence[Message]) -> None:
        await self.images.open(messages)

    async def encode_chat(self, body: ChatBody, params: RequestParams) -> Encoded[TokenPrompt]:
        characters = await offload(lambda: sum(len(each.text) for each in body.messages))
        ids = await self.renderer.encode(body, self._wanted(params, characters, "messages"))
        prompt, budget = fit_context(params, ids, "messages", self._options)
        files = await offload(lambda: shown_images(body.messages))
        cut_at = None if len(prompt) == len(ids) else 0 if params.truncate_left else len(prompt)
        images = await self.images.place(prompt, files, cut_at)
        encoded = Encoded(prompt, budget, ignored=ignored_fields(files), images=images)
        return self.renderer.with_reasoning(encoded, prompt, body, params.with_tools)

    async def measure_chat(self, body: ChatBody, params: RequestParams) -> PromptSize:
        context = self._options.max_model_len
        keep = kept_tokens(params, context)
        wanted = Wanted(min(keep, MAX_TOKENS), params.truncate_left) if keep else ALL_TOKENS
        ids = await self.renderer.encode(body, wanted)
        tokens = min(len(ids), keep or len(ids))
        refuse_excess(tokens, "messages")
        ignored = ignored_fields(await offload(lambda: shown_images(body.messages)))
        try:
            fit_context(params, ids, "messages", self._options)
        except BadRequest as error:
            if error.code != TOO_LONG:
                raise
            return PromptSize(tokens, context - tokens, refused=True, ignored=ignored)
        return PromptSize(tokens, context - tokens, ignored=ignored)

    async def encode_completion(
        self, body: CompletionBody, params: RequestParams
    ) -> list[Encoded[TokenPrompt]]:
        encoded, tokens = list[Encoded[TokenPrompt]](), 0
        for given in body.prompts:
            if encoded:
                await asyncio.sleep(0)  # Many short prompts would add up to a stall.
            if isinstance(given, str):
                wanted = self._wanted(params, len(given), "prompt")
                ids = await self._tokenizer.encode(given, body.add_special_tokens, wanted)
            else:
                check_token_ids(ids := given, self.vocabulary, "prompt")
            prompt, budget = fit_context(params, ids, "prompt", self._options)
            refuse_excess(tokens := tokens + len(prompt), "prompt")
            if isinstance(given, str) and len(prompt) == len(ids):
                text = given
            else:
                needed = params.constraint or params.echo or params.logprobs is not None
                text = await self._tokenizer.decode(prompt, self.vocabulary) if needed else ""
            encoded.append(Encoded(prompt, budget, text=text))
        return encoded

    async def encode_options(self, options: Sequence[str]) -> tuple[TokenPrompt, ...]:
        encode, special = self._tokenizer.blocking.encode, self.vocabulary.special

        def ids_of(text: str) -> TokenPrompt:
            ids = encode(text, add_special_tokens=False, verbose=False)
            if special.isdisjoint(ids) or len(text) < 2:
                return tuple(ids)
            # A reply writes a special token's text with ordinary tokens, so the text is split.
            return ids_of(text[: len(text) // 2]) + ids_of(text[len(text) // 2 :])

        return await self._tokenizer.run(sum(map(len, options)), lambda: (*map(ids_of, options),))

    async def room_after(self, prompt: TokenPrompt) -> None:
        """Nothing needs counting, since `fit_context` has refused a reply that wouldn't fit."""

    async def tokenize(self, body: TokenizeBody) -> Tokenized:
        tokenizer = self._tokenizer
        if body.messages and body.prompt is None:
            await self.images.open(body.messages)
            ids = await self.renderer.encode(body)
        elif body.prompt is not None and not body.messages:
            ids = await tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        else:
            raise BadRequest("Give either prompt or messages.", "prompt")
        refuse_excess(len(ids), "prompt" if body.prompt else "messages")
        return await tokenizer.tokenized(ids, self._options.max_model_len, body.return_token_strs)

    async def detokenize(self, body: DetokenizeBody) -> Detokenized:
        def check() -> None:
            check_token_ids(body.tokens, self.vocabulary, "tokens")
            size = sum(len(self.vocabulary.tokens[token]) for token in body.tokens)
            if size > (limit := 4 * self._options.max_body_bytes):
                raise BadRequest(f"The decoded text would be over {limit} bytes.", "tokens")

        await offload(check)
        return {"prompt": await self._tokenizer.decode(body.tokens, self.vocabulary)}

    def _wanted(self, params: RequestParams, characters: int, param: str) -> Wanted:
        """The part of a text that is worth tokenising."""
        context, keep = self._options.max_model_len, params.truncate_prompt_tokens
        if keep is not None:
            keep = keep if keep > 0 else context
            return Wanted(min(keep, context + COUNTED_EXCESS), params.truncate_left)
        # Such a text wouldn't fit even if every token were the longest one.
        if characters > self._longest_prompt:
            raise too_long(f"the prompt has {characters} characters", context, param)
        return Wanted(context + COUNTED_EXCESS)
