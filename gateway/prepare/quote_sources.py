"""The text that a request's quotes come from, and the message that each offset in it belongs to."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from endstop.contract.errors import BadRequest
from endstop.contract.request import SOURCE_BREAK
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.request_bodies import MAX_SOURCE

SOURCE = "structured_outputs.source"


@dataclass(frozen=True)
class QuoteSource:
    text: str = ""
    starts: Sequence[int] = ()
    """The offset at which each part begins, if the source joins several texts."""
    numbers: Sequence[int] = ()
    """The caller's index of each part."""

    @classmethod
    def of(cls, parts: Sequence[tuple[int, str]]) -> "QuoteSource":
        starts = accumulate((len(text) + 1 for _, text in parts[:-1]), initial=0)
        text = SOURCE_BREAK.join(text for _, text in parts)
        return cls(text, list(starts), [number for number, _ in parts])

    def locate(self, span: Sequence[int]) -> tuple[int | None, list[int]]:
        """The part that holds a span of the whole text, and the span within it."""
        if not self.starts:
            return None, list(span)
        part = bisect_right(self.starts, span[0]) - 1
        return self.numbers[part], [offset - self.starts[part] for offset in span]


def prompt_source(given: str | None, prompt: str) -> QuoteSource:
    """`given` is the request's own source, which takes the place of the prompt."""
    if given is None and not prompt:
        raise BadRequest(
            f"`x-quote` needs a text to quote: a user's or a tool's message, or {SOURCE}.", SOURCE
        )
    return _bounded(QuoteSource(prompt if given is None else given))


def chat_source(given: str | None, messages: Sequence[Message]) -> QuoteSource:
    """`given`, or else the user and tool messages. If those are too long, the latest that fit."""
    if given is None and any(each.images for each in messages):
        # The text beside an image is most often a question, from which any quote would be wrong.
        raise BadRequest(
            f"`x-quote` can't quote from an image. Give the text to quote in {SOURCE}, or remove "
            "`x-quote` from the schema.",
            SOURCE,
            "source_required",
        )
    spoken = [(at, each) for at, each in enumerate(messages) if each.role in ("user", "tool")]
    if given is not None or not spoken:
        return prompt_source(given, "")
    texts = {at: each.text for at, each in spoken}
    last = next((at for at, each in reversed(spoken) if each.role == "user"), spoken[-1][0])
    kept, room = [last], MAX_SOURCE - len(texts[last])
    for at in reversed(texts):
        if at != last and len(texts[at]) < room:
            kept.append(at)
            room -= len(texts[at]) + 1
    return _bounded(QuoteSource.of([(at, texts[at]) for at in sorted(kept)]))


def _bounded(source: QuoteSource) -> QuoteSource:
    if len(source.text) > MAX_SOURCE:
        raise BadRequest(f"The text to quote from is over {MAX_SOURCE} characters.", SOURCE)
    return source
