"""What the handlers of every API share: reading a body or a query, and sending a reply."""

from collections.abc import Awaitable, Container, Iterable
from itertools import islice
from urllib.parse import parse_qs

from endstop.gateway.generate.replies import Reply
from endstop.gateway.http.encoding import encoded_ahead
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.protocol.offloading import offload, request_bytes
from endstop.gateway.protocol.parsing import B, parse_body, parse_json
from endstop.gateway.protocol.unknown_fields import MOST_NAMES, header_of, ignored_header

_IGNORED = "x-endstop-ignored"


async def read_body(kind: type[B], exchange: Exchange) -> B:
    def read() -> B:
        body = parse_body(kind, fields := parse_json(exchange.body, holds="request"))
        if ignored := ignored_header(body, fields):
            exchange.headers[_IGNORED] = ignored
        return body

    request_bytes.set(len(exchange.body))
    return await offload(read)


def read_query(exchange: Exchange, known: Container[str]) -> dict[str, list[str]]:
    query = parse_qs(exchange.scope["query_string"].decode("latin-1"))
    add_ignored(islice((name for name in query if name not in known), MOST_NAMES), exchange)
    return query


async def send_reply(preparing: Awaitable[Reply], exchange: Exchange) -> None:
    """Sends the reply of any API that generates, whole or as a stream."""
    with exchange.dialect.with_own_params():
        reply = await preparing
        generation, request = reply.generation, reply.generation.requests[0]
        exchange.grammar, exchange.usage = generation.grammar, generation.usage
        add_ignored(generation.ignored, exchange)
        if generation.stream_options:
            async with reply.stream() as chunks:
                on_error = reply.writer.error_chunks
                await exchange.send_events(chunks, reply.held, request.score_prompt, on_error)
        elif request.logprobs is None:
            await exchange.send_json(await reply.whole())
        else:
            # Logprobs take ten times the memory as objects, so each choice is encoded as it ends.
            await exchange.send_json(await reply.whole(encoded_ahead), in_pieces=True)


def add_ignored(names: Iterable[str], exchange: Exchange) -> None:
    if more := header_of(names):
        exchange.headers[_IGNORED] = ", ".join(filter(None, (exchange.headers.get(_IGNORED), more)))
