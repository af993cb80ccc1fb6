"""The `Encoder` of a sidecar: prompts are forwarded, since the upstream has the tokenizer."""

from typing import Any

from endstop.contract.errors import BadRequest
from endstop.contract.request import ForwardedChat, ForwardedText, Sampling
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.conversation import Turn, described_turns
from endstop.gateway.prepare.encoder import TEXT_MAX_TOKENS, Encoded
from endstop.gateway.protocol.request_bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from endstop.gateway.tools.syntax import syntax_of
from endstop.gateway.upstream import wire
from endstop.gateway.upstream.bodies import SidecarChatBody, SidecarCompletionBody, forwarded
from endstop.gateway.upstream.fleet import Fleet
from endstop.grammar_cache.compile.for_upstreams import BYTES


class ForwardingEncoder:
    chat_body = SidecarChatBody
    completion_body = SidecarCompletionBody
    vocabulary = BYTES

    def __init__(self, options: GatewayOptions, fleet: Fleet) -> None:
        family = options.tool_call_parser
        self.syntax = syntax_of("hermes" if family == "auto" else family, "")
        self._default_max_tokens = options.default_max_tokens
        self._fleet = fleet

    def read_sampling(self, body: GenerationBody) -> Sampling:
        """Only what redraws need. The upstream gets the caller's own sampling fields."""
        temperature = 1.0 if body.temperature is None else body.temperature
        return Sampling(temperature, top_k=body.top_k or 0, seed=body.seed)

    async def encode_chat(self, body: ChatBody, constrained: bool) -> Encoded[ForwardedChat]:
        turns = self._turns(body)
        fields = _fields(body, constrained)
        return Encoded(ForwardedChat(turns, fields), self._budget(fields))

    async def encode_completion(
        self, body: CompletionBody, constrained: bool
    ) -> list[Encoded[ForwardedText]]:
        if body.echo and (body.logprobs is not None or not isinstance(body.prompts[0], str)):
            raise _cannot("echo with logprobs or with token ids", "echo")
        fields = _fields(body, constrained)
        if not (constrained or body.unlimited):
            fields.setdefault("max_tokens", TEXT_MAX_TOKENS)
        budget = self._budget(fields)
        return [
            Encoded(ForwardedText(each, fields), budget, text=each if isinstance(each, str) else "")
            for each in body.prompts
        ]

    async def tokenize(self, body: TokenizeBody) -> Any:
        fields = body.model_dump(
            exclude_defaults=True, exclude={"messages", "tools", "tool_choice"}
        )
        if body.messages:
            fields["messages"] = self._turns(body)
        return await self._call("tokenize", fields)

    async def detokenize(self, body: DetokenizeBody) -> Any:
        return await self._call("detokenize", body.model_dump(exclude_defaults=True))

    def _turns(self, body: ChatBody | TokenizeBody) -> list[Turn]:
        """Tools go as text. Given a `tools` field, an upstream would apply its own grammar."""
        return described_turns(body.messages or (), body.shown_tools, self.syntax, True)

    def _budget(self, fields: dict[str, Any]) -> int:
        return int(fields.get("max_tokens", self._default_max_tokens))

    async def _call(self, path: str, fields: dict[str, Any]) -> Any:
        upstream = self._fleet.choose(fields.get("model"))
        assert upstream
        assert upstream.dialect
        if not upstream.dialect.tokenizes:
            raise upstream.dialect.cannot(f"has no /{path} of this shape", None)
        return await wire.call(upstream.client, path, fields, self._fleet.timeout)


def _fields(body: GenerationBody, constrained: bool) -> dict[str, Any]:
    """The fields that go upstream beside the prompt."""
    fields = forwarded(body)
    if body.use_beam_search:
        if constrained or body.stop or body.stop_token_ids or body.min_tokens:
            raise _cannot("beam search with stops, min_tokens or a constraint", "use_beam_search")
        fields["n"] = body.n
    if constrained and body.stop_token_ids:
        raise _cannot("stop_token_ids under a constraint, which they could cut", "stop_token_ids")
    budget = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if budget == 0:
        raise BadRequest("max_tokens must be at least 1.", "max_tokens")
    if budget:
        fields["max_tokens"] = budget
    return fields


def _cannot(what: str, param: str) -> BadRequest:
    return BadRequest(f"A sidecar can't give {what}.", param, "unsupported_parameter")
