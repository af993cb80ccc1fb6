"""The `Encoder` of a sidecar: a chat is forwarded, or is made into token ids for /v1/completions.

The upstream runs none of its own parsers on /v1/completions. So if the sidecar has a tokenizer, it
uses that route for tools and for constrained reasoning.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from endstop.contract.errors import BadRequest, Overloaded, TimedOut, Unavailable
from endstop.contract.request import ForwardedChat, ForwardedPrompt, ForwardedText, Sampling
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.budgets import kept_tokens, too_long
from endstop.gateway.prepare.chat.abilities import Abilities, Turn
from endstop.gateway.prepare.chat.conversation import adapted, read_turns, tool_definitions
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.prepare.encoder import Encoded, PromptSize
from endstop.gateway.prepare.long_texts import TOO_LONG, refuse_excess
from endstop.gateway.prepare.params import RequestParams
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.request_bodies import (
    MAX_STOPS,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
    uses_tools,
)
from endstop.gateway.tools.syntax import Syntax
from endstop.gateway.upstream.bodies import (
    SidecarChatBody,
    SidecarCompletionBody,
    forwarded,
    ignored,
)
from endstop.gateway.upstream.client.dialects import NO_THINKING, marks_in
from endstop.gateway.upstream.media import MediaGuard
from endstop.gateway.upstream.pool.counting import count_chat, room_for_reply
from endstop.gateway.upstream.pool.upstream_pool import NONE_READY, UpstreamPool
from endstop.grammar_cache.compile.for_upstreams import BYTES

Forwarded = TypeVar("Forwarded", ForwardedChat, ForwardedText)

_ONLY_FOR_CHAT = {
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("chat_template_kwargs", "thinking_token_budget", "reasoning_effort"),
    *("logprobs", "top_logprobs"),
}
_BUDGET = "thinking_token_budget"
_FOR_ITS_OWN_TEMPLATE = {"chat_template", "documents", "include_reasoning", "use_beam_search"}


class ForwardingEncoder:
    chat_body: type[ChatBody] = SidecarChatBody
    completion_body: type[CompletionBody] = SidecarCompletionBody
    vocabulary = BYTES

    def __init__(self, options: GatewayOptions, pool: UpstreamPool, media: MediaGuard) -> None:
        self._default_max_tokens = options.reply_limit
        self._variables = options.default_chat_template_kwargs or {}
        self._pool = pool
        self._media = media

    def syntax(self, model: str | None) -> Syntax:
        known = (each.syntax for each in self._pool.serving(model) if each.syntax)
        return next(known, self._pool.tokenizers.fallback_syntax)

    def read_sampling(self, body: GenerationBody) -> Sampling:
        """Reads only what redraws need. The upstream gets the caller's own sampling fields."""
        temperature = 1.0 if body.temperature is None else body.temperature
        return Sampling(
            0 if body.top_p == 0 else temperature, top_k=body.top_k or 0, seed=body.seed
        )

    async def open_images(self, messages: Sequence[Message]) -> None:
        """The upstream reads them."""

    async def encode_chat(self, body: ChatBody, params: RequestParams) -> Encoded[ForwardedPrompt]:
        fields, with_tools = await offload(lambda: self._fields(body, params)), params.with_tools
        if uses_tools(body):
            self._check_syntax(body.model)
        renderer = self._renderer(body.model)
        marks = marks_in(self.syntax(body.model).sample) * with_tools
        needs_its_template = fields.keys() & _FOR_ITS_OWN_TEMPLATE
        if renderer and not needs_its_template and _needs_token_ids(body, params, renderer):
            text = await self._with_stops(ForwardedText((), fields, marks), params)
            return await self._as_ids(body, renderer, text, with_tools)
        serving = self._pool.serving(body.model)
        if with_tools and any(each.intercepts_chat_calls for each in serving):
            way = "this request's other fields or parts" if renderer else "no --tokenizer"
            cause = "the upstream's own parser would remove the calls from its reply"
            raise _cannot(f"tools with {way}, since {cause}", "tools")
        implied = NO_THINKING if body.reasoning_effort == "none" else {}
        if variables := {**self._variables, **implied, **body.chat_template_kwargs}:
            fields["chat_template_kwargs"] = variables
        unused = self._ignored(body, in_chat=True)
        if renderer and not renderer.reasoning:
            fields.pop("reasoning_effort", None)
        no_budget = any(each.dialect and _BUDGET in each.dialect.lacks for each in serving)
        no_budget |= bool(renderer and not renderer.reasoning)
        if body.has_ceilings and no_budget and fields.pop(_BUDGET, None) is not None:
            unused += (_BUDGET,)
        chat = ForwardedChat(await offload(lambda: self._turns(body)), fields, marks)
        chat = await self._with_stops(chat, params)
        return Encoded(chat, self._budget(fields), ignored=unused)

    async def measure_chat(self, body: ChatBody, params: RequestParams) -> PromptSize:
        upstream, model = self._pool.choose(body.model), self._pool.named(body.model)
        assert upstream
        try:
            encoded = await self.encode_chat(body, params)
        except BadRequest as error:
            if error.code != TOO_LONG or not (renderer := self._renderer(body.model)):
                raise
            refuse_excess(tokens := len(await renderer.encode(body)), "messages")
            room = room_for_reply(upstream, model, tokens)
            return PromptSize(tokens, room, True, self._ignored(body, in_chat=False))
        if isinstance(prompt := encoded.prompt, ForwardedChat):
            tokens = await count_chat(upstream, prompt, model, params.constraint is not None)
        else:
            tokens = len(prompt.text)
        keep = kept_tokens(params, upstream.context(model) or 0) or tokens
        if keep < tokens and params.truncate_prompt_tokens == -1:
            what = "counting a prompt that the upstream would cut to fit"
            raise _cannot(what, "truncate_prompt_tokens")
        tokens = min(tokens, keep)
        return PromptSize(tokens, room_for_reply(upstream, model, tokens), ignored=encoded.ignored)

    async def _as_ids(
        self, body: ChatBody, renderer: ChatRenderer, text: ForwardedText, with_tools: bool
    ) -> Encoded[ForwardedPrompt]:
        serving = self._pool.serving(body.model)
        ids = await renderer.encode(body)
        refuse_excess(len(ids), "messages")
        fields = {name: value for name, value in text.fields.items() if name not in _ONLY_FOR_CHAT}
        for upstream in serving:
            fields = upstream.chat_sampling | fields
        if body.logprobs:
            fields["logprobs"] = body.top_logprobs
        sizes = (each.models[0].get("max_model_len") for each in serving)
        contexts = [size for size in sizes if isinstance(size, int)]
        if contexts and body.truncate_prompt_tokens is None:
            context, budget = min(contexts), fields.get("max_tokens")
            room = min(context, *(each.most_tokens or context for each in serving)) - len(ids)
            if budget and body.has_ceilings:
                budget = fields["max_tokens"] = min(budget, max(room, 1))
            if len(ids) + (budget or 1) > context:
                asked = f" and max_tokens is {budget}" if budget else ""
                raise too_long(f"the prompt has {len(ids)}{asked}", context, "messages")
            fields.setdefault("max_tokens", min(max(room, 1), self._default_max_tokens))
        markers = renderer.reasoning.markers if renderer.reasoning else None
        marks = text.marks + (marks_in(markers.opening + markers.end) if markers else ())
        text = replace(text, text=ids, fields=fields, marks=marks)
        encoded = Encoded(text, self._budget(fields), ignored=self._ignored(body, in_chat=False))
        return renderer.with_reasoning(encoded, ids, body, with_tools)

    async def encode_completion(
        self, body: CompletionBody, params: RequestParams
    ) -> list[Encoded[ForwardedText]]:
        if params.score_prompt or (params.echo and not isinstance(body.prompts[0], str)):
            raise _cannot("echo with logprobs or with token ids", "echo")
        fields = await offload(lambda: self._fields(body, params))
        if params.default_max_tokens:
            fields.setdefault("max_tokens", params.default_max_tokens)
        shared = await self._with_stops(ForwardedText("", fields), params)
        budget, unused = self._budget(fields), self._ignored(body, in_chat=False)
        texts = (each if isinstance(each, str) else "" for each in body.prompts)
        return [
            Encoded(replace(shared, text=prompt), budget, text=text, ignored=unused)
            for prompt, text in zip(body.prompts, texts, strict=True)
        ]

    async def encode_options(self, options: Sequence[str]) -> tuple[()]:
        return ()

    async def room_after(self, prompt: ForwardedPrompt) -> int | None:
        # If counting fails, the request itself will report the fault or find another upstream.
        with suppress(Unavailable, TimedOut, Overloaded):
            if serving := self._pool.serving(prompt.fields.get("model")):
                return await serving[0].room_after(prompt)
        return None

    async def tokenize(self, body: TokenizeBody) -> Any:
        if not all(isinstance(message.shown, str) for message in body.messages or ()):
            raise _cannot("images in /tokenize", "messages")
        fields = body.model_dump(
            exclude_defaults=True, exclude={"messages", "tools", "tool_choice"}
        )
        if uses_tools(body):
            self._check_syntax(body.model)
        if (renderer := self._renderer(body.model)) and body.messages and body.shown_tools:
            ids = await renderer.encode(body)
            refuse_excess(len(ids), "messages")
            context: Any = self._pool.serving(body.model)[0].models[0].get("max_model_len")
            return await renderer.tokenizer.tokenized(ids, context, body.return_token_strs)
        if body.messages:
            fields["messages"] = await offload(lambda: self._turns(body))
        return await self._call("tokenize", fields)

    async def detokenize(self, body: DetokenizeBody) -> Any:
        return await self._call("detokenize", body.model_dump(exclude_defaults=True))

    def _fields(self, body: GenerationBody, params: RequestParams) -> dict[str, Any]:
        """The fields that go upstream beside the prompt."""
        fields, stops = forwarded(body, self._media), params.stops
        if params.beam_search:
            if params.constraint or stops.strings or stops.token_ids or stops.min_tokens:
                raise _cannot(
                    "beam search with stops, min_tokens or a constraint", "use_beam_search"
                )
            fields["n"] = params.n
        if params.structured_outputs.stop_repetition:
            raise _cannot("stop_repetition", "structured_outputs.stop_repetition")
        if params.constraint and stops.token_ids:
            what = "stop_token_ids with a constraint, since they could end the reply before a match"
            raise _cannot(what, "stop_token_ids")
        if params.max_tokens == 0:
            raise BadRequest("max_tokens must be at least 1.", "max_tokens")
        if params.max_tokens:
            fields["max_tokens"] = params.max_tokens
        return fields

    def _check_syntax(self, model: str | None) -> None:
        """Raise if the tool-call syntax is unknown only because a tokenizer failed to load."""
        if not (serving := self._pool.serving(model)):
            raise Unavailable(NONE_READY)
        if not self._pool.tokenizers.syntax and any(each.lost_tokenizer for each in serving):
            raise Unavailable(
                "The sidecar couldn't load the model's tokenizer, so it doesn't know how the model "
                "writes tool calls. Its log has the cause.",
                "tools",
                "tokenizer_unavailable",
            )

    def _renderer(self, model: str | None) -> ChatRenderer | None:
        """Return the renderer that all of the model's upstreams share, if they share one."""
        found = {each.renderer for each in self._pool.serving(model)}
        return found.pop() if len(found) == 1 else None

    def _ignored(self, body: GenerationBody, in_chat: bool) -> tuple[str, ...]:
        serving = self._pool.serving(body.model)
        return ignored(body, [each.dialect.extensions for each in serving if each.dialect], in_chat)

    def _turns(self, body: ChatBody | TokenizeBody) -> list[Turn]:
        """Tools are sent as text, since a `tools` field makes an upstream apply its own grammar."""
        syntax = self.syntax(body.model)
        messages = [self._media.message(each, at) for at, each in enumerate(body.messages or ())]
        turns, tools = read_turns(messages, syntax), tool_definitions(body.shown_tools)
        return adapted(turns, tools, syntax, Abilities())[0]

    async def _with_stops(self, prompt: Forwarded, params: RequestParams) -> Forwarded:
        """Handles special tokens in stops, which an upstream may hide even if told not to."""
        stops, constrained = params.stops.strings, params.constraint is not None
        marks = marks_in(" ".join(stops))[:MAX_STOPS]
        if not (marks and (upstream := self._pool.choose(params.model)) and upstream.dialect):
            return prompt
        if (tokens := await upstream.token_ids(marks, upstream.dialect)) is None:
            return replace(prompt, marks=prompt.marks + marks)
        whole = {token: mark for token, mark in tokens.items() if mark in stops and not constrained}
        shown = tuple(mark for token, mark in tokens.items() if token not in whole)
        return replace(prompt, marks=prompt.marks + shown, stop_tokens=whole)

    def _budget(self, fields: dict[str, Any]) -> int:
        return int(fields.get("max_tokens", self._default_max_tokens))

    async def _call(self, path: str, fields: dict[str, Any]) -> Any:
        upstream = self._pool.choose(fields.get("model"))
        assert upstream and upstream.dialect
        if not upstream.dialect.tokenizes:
            raise upstream.dialect.cannot(f"has no /{path} of this shape", None)
        return await upstream.client.call(path, fields, upstream.client.timeout)


def _needs_token_ids(body: ChatBody, params: RequestParams, renderer: ChatRenderer) -> bool:
    """Whether the sidecar must render the prompt itself. Any other chat is forwarded as it is."""
    if not all(isinstance(message.shown, str) for message in body.messages):
        return False
    steered = params.constraint or body.reasoning_effort or body.thinking_token_budget >= 0
    stops, vocabulary = " ".join(params.stops.strings).encode(), renderer.vocabulary
    has_special_stop = stops and any(vocabulary.tokens[t] in stops for t in vocabulary.special)
    return bool(uses_tools(body) or has_special_stop or (renderer.reasoning and steered))


def _cannot(what: str, param: str) -> BadRequest:
    return BadRequest(f"A sidecar doesn't support {what}.", param, "unsupported_parameter")
