"""From a request body to a `Generation` that is ready to run. Nothing here knows of HTTP."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Generic, TypeVar

from endstop.contract.constraint import JsonSchema, Plan
from endstop.contract.errors import BadRequest
from endstop.contract.events import TokenSource
from endstop.contract.request import MatchPrefix, PromptT, Request
from endstop.gateway.generate.grammars import Grammars
from endstop.gateway.generate.output_parser import OutputParser
from endstop.gateway.generate.redraws import RedrawingSource
from endstop.gateway.generate.replies import Generation, Reply
from endstop.gateway.generate.reports.enum_options import EnumOptions
from endstop.gateway.generate.reports.member_tokens import MemberTokeniser
from endstop.gateway.generate.task_replies import TaskReplies
from endstop.gateway.metrics.tracing import span
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.budgets import check_repeated_bytes, fit_logprobs
from endstop.gateway.prepare.constraints import (
    RequestedConstraint,
    read_constraint,
    with_error_param,
)
from endstop.gateway.prepare.continuing import CONTINUE, possible_starts
from endstop.gateway.prepare.encoder import Encoded, Encoder, PromptSize
from endstop.gateway.prepare.label_tokens import LabelTokeniser
from endstop.gateway.prepare.long_texts import TOO_LONG
from endstop.gateway.prepare.models import Models
from endstop.gateway.prepare.notes.show_schema import with_schema_shown
from endstop.gateway.prepare.params import RequestParams, check_limits, read_logprobs, read_params
from endstop.gateway.prepare.quote_sources import SOURCE, QuoteSource, chat_source, prompt_source
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import LARGE_BYTES, offload, request_bytes
from endstop.gateway.protocol.reply_bodies import Detokenized, Json, Tokenized
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GrammarBody,
    ModelBody,
    TokenizeBody,
)
from endstop.gateway.tasks.chats import shows_fields, task_chat, task_messages, with_nulls_omitted
from endstop.gateway.tasks.task import Task
from endstop.gateway.tools.toolset import read_tools
from endstop.gateway.writers.chat import ChatWriter
from endstop.gateway.writers.completion import CompletionWriter
from endstop.grammar_cache.cache import Prepared

G = TypeVar("G", ChatBody, CompletionBody)
B = TypeVar("B", bound=ModelBody)


@dataclass(eq=False)
class Pipeline(Generic[PromptT]):
    """`PromptT` is the type of an encoded prompt: token ids, or a sidecar's forwarded prompt."""

    options: GatewayOptions
    models: Models
    encoder: Encoder[PromptT]
    source: TokenSource[PromptT]
    grammars: Grammars
    tasks: Mapping[str, Task] = field(default_factory=dict)
    """The fitted tasks by name. A task's adapter is in `options.adapters` under the same name."""

    def __post_init__(self) -> None:
        # The seed is given as text, since Random drops an integer's sign.
        self._seeds = None if self.options.seed is None else Random(str(self.options.seed))
        self._labels = LabelTokeniser(self.encoder)
        self._members = MemberTokeniser(self.encoder)

    async def chat(self, body: ChatBody) -> Reply:
        generation = await self.prepare_chat(body)
        return Reply(generation, ChatWriter(generation))

    async def prepare_chat(self, body: ChatBody) -> Generation:
        """Any API that has conversations reads them into a `ChatBody`, and adds its own writer."""
        if task := self.tasks.get(body.model or ""):
            return await self._prepare_task(task, body)
        return await self._prepare_chat(*await self._read_chat(body), body.messages)

    async def measure_chat(self, body: ChatBody) -> PromptSize:
        """Takes the steps of `prepare_chat` that shape the prompt, and compiles nothing."""
        # With a seed of its own, a count takes none from the sequence that --seed starts.
        chat = body.model_copy(update={"seed": 0})
        if task := self.tasks.get(chat.model or ""):
            chat, params, _ = await self._read_task(task, chat)
        else:
            chat, params = await self._read_chat(chat)
        shown = await _with_notes(chat, params)
        size = await self.encoder.measure_chat(shown, params)
        if size.refused and shown is not chat and params.structured_outputs.show_schema == "auto":
            return await self.encoder.measure_chat(chat, params)
        return size

    async def _read_chat(self, body: ChatBody) -> tuple[ChatBody, RequestParams]:
        body, params = await self._read(body, prompts=1)
        await self.encoder.open_images(body.messages)
        return body, params

    async def _read_task(
        self, task: Task, asked: ChatBody
    ) -> tuple[ChatBody, RequestParams, list[str]]:
        """The task's chat, what it asks for, and the keys of its schema that may be null."""
        chat = await offload(lambda: task_chat(task, asked, self.options))
        chat, params = await self._read(chat, prompts=1)
        requested = params.constraint
        assert requested
        sparse, nullable = await offload(partial(with_nulls_omitted, requested.constraint))
        if nullable and task.method != "unfitted":
            params = replace(params, constraint=replace(requested, constraint=sparse))
        return chat, params, nullable

    async def _prepare_task(self, task: Task, asked: ChatBody) -> Generation:
        chat, params, nullable = await self._read_task(task, asked)
        requested = params.constraint
        assert requested
        omissible = [] if task.method == "unfitted" else nullable
        droppable = nullable if task.drops_guesses else []
        if (omissible or droppable) and asked.logprobs:
            raise BadRequest(
                "This task has no logprobs, since its nulls are filled in and have no tokens. "
                "Each value's confidence is in the choice's `fields`.",
                "logprobs",
            )
        generation = await self._prepare_chat(chat, params, asked.messages)
        is_json = isinstance(requested.constraint.shape, JsonSchema)
        replies = TaskReplies(
            generation.generate,
            task,
            omissible,
            droppable,
            is_json,
            shows_fields(asked),
            generation.vocabulary,
        )
        return replace(generation, generate=replies.generate)

    async def _prepare_chat(
        self, body: ChatBody, params: RequestParams, quotable: Sequence[Message]
    ) -> Generation:
        """`quotable` has the caller's own messages, without a task's prompt and examples."""
        encoded = await self._encode_chat(body, params)
        grammar = await self._compile(params.constraint)
        source, prefix, last = QuoteSource(), None, body.messages[-1]
        if grammar and grammar.plan.quotes:
            given = params.structured_outputs.source
            source = await offload(lambda: chat_source(given, quotable))
        if params.continues_prompt and params.constraint and grammar and not encoded.thinking:
            prefix = await self._prefix_in(last.text, params.constraint, grammar.plan, source.text)
        if params.echo and (last.role == "assistant" or params.continues_prompt):
            encoded = replace(encoded, text=last.text)
        return await self._generation("chatcmpl", params, grammar, [encoded], [source], prefix)

    async def complete(self, body: CompletionBody) -> Reply:
        if body.model in self.tasks:
            raise BadRequest(
                f"{body.model} is a task, which takes a chat. Use /v1/chat/completions.", "model"
            )
        body, params = await self._read(body, len(body.prompts))
        prompts = await self.encoder.encode_completion(body, params)
        grammar = await self._compile(params.constraint)
        given, quotes = params.structured_outputs.source, grammar and grammar.plan.quotes
        texts = [each.text for each in prompts]
        sources = [prompt_source(given, text) if quotes else QuoteSource() for text in texts]
        generation = await self._generation("cmpl", params, grammar, prompts, sources)
        return Reply(generation, CompletionWriter(generation, texts))

    async def tokenize(self, body: TokenizeBody) -> Tokenized:
        if (task := self.tasks.get(body.model or "")) and body.messages:
            body = body.model_copy(update={"messages": task_messages(task, body.messages)})
        return await self.encoder.tokenize(await self._with_model(body))

    async def detokenize(self, body: DetokenizeBody) -> Detokenized:
        return await self.encoder.detokenize(await self._with_model(body))

    async def explain(self, body: GrammarBody) -> tuple[Prepared, Json]:
        body = await self._with_model(body)
        requested = await offload(lambda: self._constraint(body))
        if requested is None:
            raise BadRequest(
                "There is no constraint to check. Give one as in a completion request, "
                'such as {"structured_outputs": {"json": SCHEMA}}.',
                "structured_outputs",
            )
        constraint, source = requested.constraint, body.structured_outputs.source
        with with_error_param(requested.param):
            prepared = await self.grammars.prepare(constraint)
            return prepared, await self.grammars.explain(constraint, body.examples, source)

    async def _with_model(self, body: B) -> B:
        name = await self.models.check(body.model)
        return body if name == body.model else body.model_copy(update={"model": name})

    async def _read(self, body: G, prompts: int) -> tuple[G, RequestParams]:
        """The body with its model's name settled, and what it asks for.

        This runs before any tokenising or compiling, because its checks are cheap, and so that
        seeds follow the order in which requests arrive.
        """
        logprobs = read_logprobs(body, self.options)
        body = await self._with_model(body)
        check_limits(body, prompts, self.options)
        sampling = await offload(lambda: self.encoder.read_sampling(body))
        samplings = [sampling] * prompts
        if self._seeds and sampling.seed is None and not sampling.greedy:
            samplings = [replace(each, seed=self._seeds.getrandbits(63)) for each in samplings]
        constraint = await offload(lambda: self._constraint(body))
        return body, read_params(body, self.options, samplings, logprobs, constraint)

    def _constraint(
        self, body: ChatBody | CompletionBody | GrammarBody
    ) -> RequestedConstraint | None:
        if isinstance(body, CompletionBody):
            return read_constraint(body, self.options)
        tools = read_tools(body, self.encoder.syntax(body.model))
        if tools and not (tools.required or self.options.enable_auto_tool_choice):
            raise BadRequest(
                'tool_choice "auto" is off on this server. Use "required" or name a tool, '
                "or start the server with --enable-auto-tool-choice.",
                "tool_choice",
            )
        return read_constraint(body, self.options, tools)

    async def _encode_chat(self, body: ChatBody, params: RequestParams) -> Encoded[PromptT]:
        shown = await _with_notes(body, params)
        try:
            return await self.encoder.encode_chat(shown, params)
        except BadRequest as error:
            # Notes that the caller didn't ask for must not be what overflows the context.
            is_optional = shown is not body and params.structured_outputs.show_schema == "auto"
            if not (is_optional and error.code == TOO_LONG):
                raise
        return await self.encoder.encode_chat(body, params)

    async def _compile(self, requested: RequestedConstraint | None) -> Prepared | None:
        if not requested:
            return None
        with with_error_param(requested.param), span("grammar.prepare") as notes:
            grammar = await self.grammars.prepare(requested.constraint)
            notes.attributes["endstop.backend"] = grammar.plan.backend
            notes.attributes["endstop.grammar_cache"] = grammar.source
        return grammar

    async def _prefix_in(
        self, message: str, requested: RequestedConstraint, plan: Plan, source: str
    ) -> MatchPrefix | None:
        """The start of the constrained answer, if the message to continue ends with one."""
        offsets, required = await offload(lambda: possible_starts(message, requested), len(message))
        if not offsets:
            return None
        with with_error_param(CONTINUE):
            prefix = await self.grammars.find_begun(plan, source, message, offsets, required)
        if prefix and plan.backend == "upstream":
            raise BadRequest(
                f"The final message already begins the answer, with {prefix.text[:20]!r}. A "
                "sidecar can't continue that, since its upstream applies a grammar from the start.",
                CONTINUE,
                "unsupported_parameter",
            )
        return prefix

    async def _generation(
        self,
        id_prefix: str,
        params: RequestParams,
        grammar: Prepared | None,
        prompts: Sequence[Encoded[PromptT]],
        sources: Sequence[QuoteSource],
        prefix: MatchPrefix | None = None,
    ) -> Generation:
        """Builds the worker's requests. `sources` has the text that each prompt may quote."""
        plan, vocabulary = grammar.plan if grammar else None, self.encoder.vocabulary
        requested = params.constraint.with_plan(plan) if params.constraint and plan else None
        labels = requested.scored_options if requested and not prefix else []
        options = await self.encoder.encode_options(labels) if labels else ()
        label_tokens = await self._labels.tokenise(plan.constraint, prefix) if plan else ()
        check_repeated_bytes(params, len(prompts), plan, options + label_tokens)
        # Text is held back for a beam search, and for a final check that it may yet fail.
        held = params.beam_search or (plan and plan.loosened)
        stream = bool(params.stream_options) and not held
        budgets = fit_logprobs(params, prompts, stream)
        reply_id = f"{id_prefix}-{secrets.token_hex(16)}"
        stops, adapters = params.stops, self.options.adapters
        requests = [
            Request(
                id=f"{reply_id}-{index}",
                prompt=encoded.prompt,
                max_tokens=budgets[index],
                images=encoded.images,
                choices=tuple(range(params.n)),
                sampling=params.samplings[index],
                beam_search=params.beam_search,
                stops=replace(stops, strings=stops.strings + encoded.stops + params.default_stops),
                thinking=encoded.thinking,
                plan=plan,
                match_prefix=prefix,
                label_tokens=label_tokens,
                close=requested is not None and requested.on_length != "truncate",
                source=sources[index].text,
                stop_repetition=params.structured_outputs.stop_repetition,
                field_report=params.structured_outputs.field_report,
                options=options,
                logprobs=params.logprobs,
                score_prompt=params.score_prompt,
                skip_special_tokens=params.skip_special_tokens,
                continues_prompt=params.continues_prompt,
                stream=stream,
                cache_salt=params.cache_salt,
                adapter=params.model if params.model and params.model in adapters else "",
                group=reply_id,
            )
            for index, encoded in enumerate(prompts)
        ]
        # The upstream counts a forwarded prompt, and reports it in `Finished`.
        usage = UsageCounter(sum(len(e.prompt) for e in prompts if isinstance(e.prompt, tuple)))
        generate, redraws = self.source.generate, self.options.max_redraws
        if requested:
            generate = RedrawingSource(
                self.source, self.grammars, vocabulary, redraws, requested, usage, sources[0]
            ).generate
        if requested and requested.max_enum_options:
            context = self.options.max_model_len
            generate = EnumOptions(
                generate, self.source, self.grammars, self._members, vocabulary, requested, context
            ).generate
        echoes = [each.text if params.echo else "" for each in prompts]
        unquoted = params.structured_outputs.source is not None and not (plan and plan.quotes)
        return Generation(
            id=reply_id,
            model=self.models.resolve(params.model),
            created=int(time.time()),
            requests=requests,
            vocabulary=vocabulary,
            usage=usage,
            stream_options=params.stream_options,
            generate=generate,
            parsers=[
                [OutputParser(at * params.n + i, echo, requested, prefix) for i in range(params.n)]
                for at, echo in enumerate(echoes)
            ],
            grammar=grammar,
            ignored=[*prompts[0].ignored, *[SOURCE] * unquoted],
        )


async def _with_notes(body: ChatBody, params: RequestParams) -> ChatBody:
    # Finding dates costs several times as much for each byte as the other steps do.
    size = max(request_bytes.get(), min(8 * request_bytes.get(), LARGE_BYTES))
    return await offload(lambda: with_schema_shown(body, params.constraint), size)
