"""Adds `options` to the report of each value that is a member of an enum.

Once a choice has passed the final check, more requests score the members in each such value's
place. Their prompts are the choice's own tokens, so the prefix cache has nearly all of them.
"""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any, NamedTuple

from endstop.contract.constraint import JsonSchema
from endstop.contract.events import Delta, Event, Finished, TokenSource
from endstop.contract.request import Request, TokenPrompt, shared_length
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.grammars import Grammars
from endstop.gateway.generate.json_values import finished_part
from endstop.gateway.generate.merging import stop
from endstop.gateway.generate.reports.field_reports import ReplyValue, Reported
from endstop.gateway.generate.reports.member_tokens import MemberTokeniser, SpelledMembers
from endstop.gateway.generate.reports.written_tokens import WrittenTokens
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import FieldReport
from endstop.grammar_cache.schema.enums import MOST_ENUM_VALUES, Members

MOST_MEMBER_BYTES = 2**16
"""The members that are scored for one choice have at most this many bytes in all."""
_LONGEST_SUFFIX = 512
"""A request computes the tokens between its values again, so a later value starts another."""


class _Place(NamedTuple):
    report: FieldReport
    members: Members
    tokens_before: int
    spelled: SpelledMembers


@dataclass(frozen=True)
class EnumOptions:
    """Wraps the events of replies that have passed the final check."""

    checked: Callable[[Request[Any]], AsyncGenerator[Event, None]]
    source: TokenSource[Any]
    grammars: Grammars
    tokeniser: MemberTokeniser
    vocabulary: Vocabulary
    requested: RequestedConstraint
    context: int

    async def generate(self, request: Request[Any]) -> AsyncGenerator[Event, None]:
        """Choices are scored together, and their ends wait in order while other text goes on."""
        streamed, ends = defaultdict[int, list[int]](list), deque[asyncio.Task[Finished]]()
        try:
            async with aclosing(self.checked(request)) as events:
                async for event in events:
                    if isinstance(event, Finished):
                        scoring = self._scored(request, streamed.pop(event.choice, []), event)
                        ends.append(asyncio.create_task(scoring))
                        continue
                    if isinstance(event, Delta):
                        streamed[event.choice] += event.tokens
                    yield event
                    while ends and ends[0].done():
                        yield ends.popleft().result()
            while ends:
                yield await ends[0]
                ends.popleft()
        finally:
            await stop(ends)

    async def _scored(self, request: Request[Any], streamed: list[int], end: Finished) -> Finished:
        # An upstream reports no tokens, so nothing can be scored behind a sidecar.
        if not (isinstance(end, Reported) and end.constrained_logprobs):
            return end
        if not (enums := await self._enums(end)):
            return end
        written = await offload(
            lambda: WrittenTokens(request, streamed, end, self.vocabulary), 8 * len(streamed)
        )
        places, room = list[_Place](), MOST_MEMBER_BYTES
        for value, report, members in enums:
            size = sum(len(texts[0].encode()) for texts in members.values())
            if len(members) == 1:
                report["options"] = dict.fromkeys(members, 1.0)
            elif size <= room and (place := await self._place(written, value, report, members)):
                places.append(place)
                room -= size
        for run in _runs(places):
            scores = iter(await self._scores(_scoring(request, written.tokens, run)))
            for place in run:
                own = list(islice(scores, len(place.spelled.keys)))
                place.report["options"] = _probabilities(place, own)
        return end

    async def _enums(self, end: Reported) -> list[tuple[ReplyValue, FieldReport, Members]]:
        found, tools = list[tuple[ReplyValue, FieldReport, Members]](), self.requested.tools
        narrow = self.requested.constraint.disable_additional_properties
        most = self.requested.max_enum_options
        pairs = zip(end.scalars, end.reports["fields"], strict=True)
        for call, group in groupby(pairs, lambda pair: pair[0].document.call):
            values = list(group)
            document = values[0][0].document
            # The other styles write a value differently, and end it with a tag.
            is_json = call is None or not tools or tools.syntax.style == "json"
            if is_json and len(found) < MOST_ENUM_VALUES and _may_have_enums(document.schema):
                assert document.schema
                text = document.text
                if not document.whole:
                    text = await asyncio.to_thread(finished_part, text)
                enums = await self.grammars.find_enums(document.schema, text, narrow, most)
                found += [(v, each, enums[v.pointer]) for v, each in values if v.pointer in enums]
        return found[:MOST_ENUM_VALUES]

    async def _place(
        self, written: WrittenTokens, value: ReplyValue, report: FieldReport, members: Members
    ) -> _Place | None:
        if not (before := written.before(value)):
            return None
        count, lead = before
        spelled = await self.tokeniser.spell(lead, members, self.requested.constraint.tenant)
        if not spelled or count + max(each.longest for each in spelled.queries) > self.context:
            return None
        return _Place(report, members, count, spelled)

    async def _scores(self, request: Request) -> Sequence[float]:
        async with aclosing(self.source.generate(request)) as events:
            [end] = [event async for event in events if isinstance(event, Finished)]
        return end.options


def _may_have_enums(schema: JsonSchema | None) -> bool:
    keywords = ('"enum"', '"const"', '"discriminator"')
    return schema is not None and any(keyword in schema.text for keyword in keywords)


def _runs(places: Sequence[_Place]) -> Iterator[list[_Place]]:
    run: list[_Place] = []
    for place in places:
        if run and place.tokens_before - run[0].tokens_before > _LONGEST_SUFFIX:
            yield run
            run = []
        run.append(place)
    if run:
        yield run


def _scoring(reply: Request[Any], tokens: TokenPrompt, run: Sequence[_Place]) -> Request:
    start = min(place.tokens_before for place in run)
    suffixes = [tokens[start : p.tokens_before] + p.spelled.queries[0].suffix for p in run]
    shared = suffixes[0][: shared_length(suffixes)]
    rests = (suffix[len(shared) :] for suffix in suffixes)
    return Request(
        id=f"{reply.id}-options",
        prompt=tokens[:start] + shared,
        max_tokens=0,
        images=reply.images,
        # Like a redraw, this finishes a reply, so a gateway that is shutting down still sends it.
        attempt=1,
        queries=tuple(
            replace(query, suffix=rest)
            for place, rest in zip(run, rests, strict=True)
            for query in place.spelled.queries
        ),
        cache_salt=reply.cache_salt,
        adapter=reply.adapter,
        group=reply.group,
    )


def _probabilities(place: _Place, scores: Sequence[float]) -> dict[str, float]:
    shares, best = dict.fromkeys(place.members, 0.0), max(scores)
    for key, score in zip(place.spelled.keys, scores, strict=True):
        shares[key] += math.exp(score - best)
    total = sum(shares.values())
    return {key: share / total for key, share in shares.items()}
