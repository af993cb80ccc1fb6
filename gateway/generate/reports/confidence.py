"""How likely the model found each value, among the values that its constraint allowed.

A value's confidence is the product of its tokens' probabilities. Tokens that differ only outside
the value count together, as `"`, `",` and `"}` do at a string's end.
"""

import math

from endstop.contract.events import TOP_CONSTRAINED_LOGPROBS
from endstop.gateway.generate.reports.answer_tokens import SPACE, AnswerTokens, ValueSpan

_IN_NUMBERS = b"0123456789.eE"


def confidence(tokens: AnswerTokens, span: ValueSpan) -> float:
    start, end = span or (0, len(tokens.text))
    lead = tokens.lead(start)
    extending = _IN_NUMBERS * tokens.text[end - 1 : end].isdigit() if span else None
    steps = tokens.steps(lead, end - (extending == b""))
    return min(math.prod(_factor(tokens, step, lead, start, end, extending) for step in steps), 1.0)


def _factor(
    tokens: AnswerTokens, step: int, lead: int, start: int, end: int, extending: bytes | None
) -> float:
    """`extending` has the bytes that would lengthen the value. None means that any would."""
    entry, (first, last) = tokens.logprobs[step], tokens.offsets[step : step + 2]
    before, begin = tokens.text[first:lead], max(first, start)
    sampled = tokens.text[begin : min(last, end)]
    agreeing, unrelated, has_rival = 0.0, 0.0, len(entry.top) >= TOP_CONSTRAINED_LOGPROBS
    blanks, allows_number = list[float](), False
    for token, logprob in (dict(entry.top) | {entry.token: entry.value}).items():
        piece = tokens.piece(token, step)
        if not piece.startswith(before):
            unrelated += math.exp(logprob)
            continue
        piece = piece[len(before) :]
        if first <= start and extending is not None:
            piece = piece.lstrip(SPACE)
            if sampled and not piece:
                blanks.append(math.exp(logprob))
                continue
            allows_number |= piece[:1].isdigit() or piece[:1] == b"-"
        inside, after = piece[: end - begin], piece[end - begin : end - begin + 1]
        if not tokens.text.startswith(inside, begin) or (
            after and (extending is None or after in extending)
        ):
            has_rival = True
        elif len(inside) >= len(sampled):
            agreeing += math.exp(logprob)
    # A number may start with a lone space token, so that token is a rival if a number is
    # allowed. With fixed whitespace no digit is listed to show this, so a null assumes it.
    if blanks and (allows_number or (len(blanks) == 1 and tokens.text[start:end] == b"null")):
        has_rival = True
    else:
        unrelated += sum(blanks)
    # A shorter token may still lead to this value, which is certain only if it has no rival.
    return agreeing / max(1 - unrelated, agreeing, 1e-300) if has_rival else 1.0
