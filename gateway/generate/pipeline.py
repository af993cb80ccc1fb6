"""From a typed body to a `Reply` that is ready to run. Nothing here knows of HTTP."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any, Generic, TypeVar

from endstop.contract.constraint import Plan
from endstop.contract.errors import BadRequest
from endstop.contract.events import TokenSource
from endstop.contract.request import BeamOptions, PromptT, Request, Sampling
from endstop.gateway.generate.redraws import RedrawingSource
from endstop.gateway.generate.replies import Reply
from endstop.gateway.metrics.tracing import span
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare import normalising, value_options
from endstop.gateway.prepare.constraints import (
    RequestedConstraint,
    read_constraint,
    with_error_param,
)
from endstop.gateway.prepare.continuing import CONTINUE, possible_starts
from endstop.gateway.prepare.encoder import Encoded, Encoder
from endstop.gateway.prepare.models import Models
from endstop.gateway.prepare.notes.show_schema import with_schema_shown
from endstop.gateway.prepare.quote_sources import QuoteSource, chat_source, prompt_source
from endstop.gateway.protocol.callers import scoped
from endstop.gateway.protocol.offloading import LARGE_BYTES, offload, request_bytes
from endstop.gateway.protocol.reply_bodies import Detokenized, Tokenized
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    GrammarBody,
    ModelBody,
    StreamOptions,
    TokenizeBody,
)
from endstop.gateway.tools.toolset import read_tools
from endstop.gateway.writers.chat import ChatWriter
from endstop.gateway.writers.completion import ChoiceWriter, CompletionWriter
from endstop.grammar_cache.cache import GrammarCache, Prepared

B = TypeVar("B", bound=ModelBody)


class Pipeline(Generic[PromptT]):
    """`PromptT` is what the encoder makes and the source takes: tokens, or forwarded messages."""

    def __init__(
        self,
        options: GatewayOptions,
        models: Models,
        encoder: Encoder[PromptT],
        source: TokenSource[PromptT],
        grammars: GrammarCache,
    ) -> None:
        self.options = options
        self.models = models
        self.encoder = encoder
        self.source = source
        self.grammars = grammars
        # As text, since Random drops an integer's sign.
        self._seeds = None if options.seed is None else Random(str(options.seed))

    async def chat(self, body: ChatBody) -> Reply:
        logprobs = normalising.read_top_logprobs(body, self.options)
        body = await self._with_model(body)
        samplings = await self._check_and_read_sampling(body, prompts=1)
        requested = await offload(lambda: self._constraint(body))
        value_options.check_value_options(body, requested)
        encoded = await self._encode_chat(body, requested)
        requested, prepared = await self._prepare(requested)
        [request] = _requests(
            body,
            ChatWriter,
            [encoded],
            samplings,
            logprobs,
            continues_prompt=body.continue_final_message,
        )

        last = body.messages[-1]
        continued = last.role == "assistant" or body.continue_final_message
        echo = last.text if body.echo and continued else ""
        tools, vocabulary = requested.tools if requested else None, self.encoder.vocabulary
        source = QuoteSource()
        if prepared and prepared.plan.quotes:
            source = await offload(lambda: chat_source(body))
        if body.continue_final_message and requested and prepared and not request.thinking:
            request = await self._continuing(request, body, requested, prepared.plan, source.text)
        writers = [ChatWriter(at, request, vocabulary, echo, tools) for at in request.choices]
        reply = await self._reply(body, requested, prepared, [request], [writers], [source])
        return replace(reply, ignored=encoded.ignored, room=encoded.room)

    async def complete(self, body: CompletionBody) -> Reply:
        normalising.check_logprobs(body.logprobs, "logprobs", self.options)
        body = await self._with_model(body)
        samplings = await self._check_and_read_sampling(body, len(body.prompts))
        requested = await offload(lambda: read_constraint(body, self.options))
        value_options.check_value_options(body, requested)
        prompts = await self.encoder.encode_completion(body, constrained=requested is not None)
        requested, prepared = await self._prepare(requested)
        requests = _requests(
            body,
            CompletionWriter,
            prompts,
            samplings,
            body.logprobs,
            continues_prompt=True,
            score_prompt=body.echo and body.logprobs is not None,
        )

        vocabulary = self.encoder.vocabulary
        writers = [
            [
                CompletionWriter(
                    index * body.n + at, request, vocabulary, prompts[index].text, body.echo
                )
                for at in request.choices
            ]
            for index, request in enumerate(requests)
        ]
        quotes = prepared and prepared.plan.quotes
        sources = [
            prompt_source(body, each.text or None) if quotes else QuoteSource() for each in prompts
        ]
        reply = await self._reply(body, requested, prepared, requests, writers, sources)
        return replace(reply, ignored=prompts[0].ignored)

    async def tokenize(self, body: TokenizeBody) -> Tokenized:
        return await self.encoder.tokenize(await self._with_model(body))

    async def detokenize(self, body: DetokenizeBody) -> Detokenized:
        return await self.encoder.detokenize(await self._with_model(body))

    async def explain(self, body: GrammarBody) -> tuple[Prepared, dict[str, Any]]:
        body = await self._with_model(body)
        requested = await offload(lambda: self._constraint(body))
        if requested is None:
            raise BadRequest(
                "There is no constraint to check. Give one as in a completion request, "
                'such as {"structured_outputs": {"json": SCHEMA}}.',
                "structured_outputs",
            )
        with with_error_param(requested.param):
            prepared = await self.grammars.prepare(requested.constraint)
            source = body.structured_outputs.source
            return prepared, await self.grammars.explain(
                requested.constraint, body.examples, source
            )

    async def _with_model(self, body: B) -> B:
        name = await self.models.check(body.model)
        return body if name == body.model else body.model_copy(update={"model": name})

    async def _check_and_read_sampling(self, body: GenerationBody, prompts: int) -> list[Sampling]:
        """One for each prompt.

        It comes before any tokenising or compiling: the checks are cheap, and seeds then go by
        the order in which requests arrive.
        """
        normalising.check_limits(body, prompts, self.options)
        sampling = await offload(lambda: self.encoder.read_sampling(body))
        if self._seeds is None or sampling.seed is not None or sampling.greedy:
            return [sampling] * prompts
        return [replace(sampling, seed=self._seeds.getrandbits(63)) for _ in range(prompts)]

    def _constraint(self, body: ChatBody | GrammarBody) -> RequestedConstraint | None:
        tools = read_tools(body, self.encoder.syntax(body.model))
        if tools and not (tools.required or self.options.enable_auto_tool_choice):
            raise BadRequest(
                'tool_choice "auto" is off on this server (--enable-auto-tool-choice).',
                "tool_choice",
            )
        return read_constraint(body, self.options, tools)

    async def _encode_chat(
        self, body: ChatBody, requested: RequestedConstraint | None
    ) -> Encoded[PromptT]:
        kind = requested is not None, bool(requested and requested.tools)
        # Reading dates costs several times as much for each byte as the other steps do.
        size = max(request_bytes.get(), min(8 * request_bytes.get(), LARGE_BYTES))
        shown = await offload(lambda: with_schema_shown(body, requested), size)
        try:
            return await self.encoder.encode_chat(shown, *kind)
        except BadRequest as error:
            # Notes that the caller didn't ask for must not be what overflows the context.
            is_ours = shown is not body and body.structured_outputs.show_schema == "auto"
            if not (is_ours and error.code == "context_length_exceeded"):
                raise
        return await self.encoder.encode_chat(body, *kind)

    async def _prepare(
        self, requested: RequestedConstraint | None
    ) -> tuple[RequestedConstraint | None, Prepared | None]:
        if not requested:
            return None, None
        with with_error_param(requested.param), span("grammar.prepare") as notes:
            prepared = await self.grammars.prepare(requested.constraint)
            notes.attributes["endstop.backend"] = prepared.plan.backend
            notes.attributes["endstop.grammar_cache"] = prepared.source
        if requested.tools:
            tools = replace(requested.tools, value_types=dict(prepared.plan.value_types))
            requested = replace(requested, tools=tools)
        return requested, prepared

    async def _continuing(
        self,
        request: Request[PromptT],
        body: ChatBody,
        requested: RequestedConstraint,
        plan: Plan,
        source: str,
    ) -> Request[PromptT]:
        """The request, with any part of its constraint's match that the final message holds."""
        message = body.messages[-1].text
        starts = await offload(lambda: possible_starts(message, requested), len(message))
        if not starts.offsets:
            return request
        with with_error_param(CONTINUE):
            begun = await self.grammars.find_begun(
                plan, source, message, starts.offsets, starts.required
            )
        if begun and plan.backend == "upstream":
            raise BadRequest(
                f"The final message already begins the answer, with {begun.text[:20]!r}. A sidecar "
                "can't continue that, since its upstream applies a grammar from the start.",
                CONTINUE,
                "unsupported_parameter",
            )
        return replace(request, begun=begun)

    async def _reply(
        self,
        body: GenerationBody,
        requested: RequestedConstraint | None,
        prepared: Prepared | None,
        requests: Sequence[Request[PromptT]],
        writers: Sequence[Sequence[ChoiceWriter]],
        sources: Sequence[QuoteSource],
    ) -> Reply:
        """`sources` has the text that each prompt's quotes come from."""
        # The upstream counts a forwarded prompt, and reports it in `Finished`.
        usage = UsageCounter(
            sum(len(each.prompt) for each in requests if isinstance(each.prompt, tuple))
        )
        if body.model and body.model in self.options.adapters:
            requests = [replace(each, adapter=body.model) for each in requests]
        generate = self.source.generate
        if requested and prepared:
            plan, redraws = prepared.plan, self.options.max_redraws
            generate = RedrawingSource(
                self.source,
                self.grammars,
                self.encoder.vocabulary,
                redraws,
                requested,
                usage,
                sources[0],
            ).generate
            labels = [] if requests[0].begun else value_options.scored_options(requested)
            options = await self.encoder.encode_options(labels)
            requests = [
                replace(
                    each,
                    plan=plan,
                    close=requested.on_length != "truncate",
                    stream=each.stream and not plan.loosened,
                    source=source.text,
                    stop_repetition=body.structured_outputs.stop_repetition,
                    field_report=requested.field_report,
                    options=options,
                )
                for each, source in zip(requests, sources, strict=True)
            ]
        requests = normalising.within_limits(body, requests)
        return Reply(
            id=requests[0].group,
            model=self.models.resolve(body.model),
            requests=requests,
            writers=writers,
            generate=generate,
            grammar=prepared,
            usage=usage,
            close_as_stop=requested is not None and requested.on_length == "close_as_stop",
            stream_options=(body.stream_options or StreamOptions()) if body.stream else None,
        )


def _requests(
    body: GenerationBody,
    writer: type[ChoiceWriter],
    prompts: Sequence[Encoded[PromptT]],
    samplings: Sequence[Sampling],
    logprobs: int | None,
    *,
    continues_prompt: bool,
    score_prompt: bool = False,
) -> list[Request[PromptT]]:
    """One request for each prompt, with no constraint yet. Their `group` is the reply's id."""
    reply_id, stops = f"{writer.id_prefix}-{secrets.token_hex(16)}", normalising.read_stops(body)
    return [
        Request(
            id=f"{reply_id}-{index}",
            prompt=encoded.prompt,
            max_tokens=encoded.max_tokens,
            choices=tuple(range(body.n)),
            sampling=samplings[index],
            beam_search=BeamOptions(body.length_penalty) if body.use_beam_search else None,
            stops=replace(stops, strings=stops.strings + encoded.stops),
            thinking=encoded.thinking,
            logprobs=logprobs,
            score_prompt=score_prompt,
            skip_special_tokens=body.skip_special_tokens,
            continues_prompt=continues_prompt,
            stream=body.stream and not body.use_beam_search,
            cache_salt=scoped(body.cache_salt),
            group=reply_id,
        )
        for index, encoded in enumerate(prompts)
    ]
