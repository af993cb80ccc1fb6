"""What a choice says of its values: `closed_fields`, and `fields` with confidences and spans."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from endstop.contract.constraint import Literals
from endstop.contract.events import Finished
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.documents import ReplyDocument, in_reply, reply_offsets
from endstop.gateway.generate.json_values import located_values
from endstop.gateway.generate.reports.answer_tokens import AnswerTokens
from endstop.gateway.generate.reports.confidence import confidence
from endstop.gateway.generate.reports.overruling import is_overruled
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.prepare.quote_sources import QuoteSource
from endstop.gateway.protocol.reply_bodies import FieldReport, ValueReports


@dataclass(frozen=True)
class ReplyValue:
    document: ReplyDocument
    pointer: str
    text: bytes
    """The value's first two bytes and its last, which are enough to tell its type."""
    start: int
    end: int
    """`start` and `end` are byte offsets in the reply."""

    @property
    def is_scalar(self) -> bool:
        return not (self.document.schema and self.text[:1] in b"[{")


@dataclass(frozen=True)
class Reported(Finished):
    """A `Finished` that has passed the final check, and has something to report."""

    reports: ValueReports = field(default_factory=lambda: ValueReports())
    scalars: Sequence[ReplyValue] = ()
    """The value that each of the reports' `fields` is about."""


def report_values(
    text: str,
    end: Finished,
    documents: Sequence[ReplyDocument],
    requested: RequestedConstraint,
    vocabulary: Vocabulary,
    source: QuoteSource,
) -> Reported:
    values, reports = list(_values(text, documents, requested)), ValueReports()
    closed_at = len(text.encode()) if end.closed_early and end.closed_at is None else end.closed_at
    if closed := [each for each in values if _was_closed(each, closed_at, end.loop_ends)]:
        reports["closed_fields"] = list(dict.fromkeys(each.pointer for each in closed))
    scalars = [each for each in values if each.is_scalar and requested.field_report]
    if requested.field_report:
        tokens = AnswerTokens(end.constrained_logprobs, vocabulary)
        reports["fields"] = [_field(each, tokens, end.options, source) for each in scalars]
    return Reported(**vars(end), reports=reports, scalars=scalars)


def _values(
    text: str, documents: Sequence[ReplyDocument], requested: RequestedConstraint
) -> Iterator[ReplyValue]:
    offsets = reply_offsets(text, requested.tools) if requested.tools else []
    for document in documents:
        data = document.text.encode()
        # An answer may come after a header.
        lead = len(text.encode()) - len(data)
        if not document.schema:
            yield ReplyValue(document, "", data, lead, lead + len(data))
            continue
        for pointer, start, end in located_values(data):
            ends = data[start : min(start + 2, end - 1)] + data[end - 1 : end]
            if document.call is None:
                yield ReplyValue(document, pointer, ends, lead + start, lead + end)
            else:
                yield ReplyValue(
                    document, pointer, ends, *in_reply(offsets[document.call], start, end)
                )


def _was_closed(value: ReplyValue, closed_at: int | None, loop_ends: Sequence[int]) -> bool:
    if value.end in loop_ends:
        return True
    if closed_at is None:
        return False
    if not value.is_scalar and value.text[:1] == b"{":
        return value.text == b"{}" and value.end > closed_at
    # A number, or a regex's match, might have gone on.
    is_open = not value.document.schema or value.text[-1:].isdigit()
    return value.end + is_open > closed_at


def _field(
    value: ReplyValue, tokens: AnswerTokens, scores: Sequence[float], source: QuoteSource
) -> FieldReport:
    document, report = value.document, FieldReport(pointer=value.pointer, confidence=None)
    if document.call is not None:
        report["call"] = document.call
    if quoted := document.quotes.get(value.pointer):
        message, report["span"] = source.locate(quoted)
        if message is not None:
            report["message"] = message
    if tokens.logprobs:
        span = (value.start, value.end) if document.schema else None
        report["confidence"] = confidence(tokens, span)
        if is_overruled(tokens, span):
            report["overruled"] = True
    if scores and isinstance(document.shape, Literals):
        shares = [math.exp(score - max(scores)) for score in scores]
        labels, total = dict.fromkeys(document.shape.options), sum(shares)
        report["options"] = {label: s / total for label, s in zip(labels, shares, strict=True)}
        report["confidence"] = report["options"].get(document.text, 0.0)
    return report
