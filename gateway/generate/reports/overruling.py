"""Finds the values that the mask forced, by removing most of the model's own probability.

A masked token counts against a value only if it would have changed the value. A token doesn't count
if it differs only in case, in whitespace or outside the value, or if it opens another JSON type.
"""

import math

from endstop.contract.events import ConstrainedLogprob
from endstop.gateway.generate.reports.answer_tokens import SPACE, AnswerTokens, ValueSpan

_LEAST_KEPT = 0.5
_NULLS = (b"null", b"none")


def is_overruled(tokens: AnswerTokens, span: ValueSpan) -> bool:
    """For a choice or a regex, masked quotes or a masked full stop around it don't count."""
    start, end = span or (0, len(tokens.text))
    is_open = not span or tokens.text[end - 1 : end].isdigit()
    steps = tokens.steps(tokens.lead(start), end - (not is_open))
    return math.prod(_kept(tokens, step, start, end, bool(span)) for step in steps) < _LEAST_KEPT


def _kept(tokens: AnswerTokens, step: int, start: int, end: int, is_json: bool) -> float:
    entry, first = tokens.logprobs[step], tokens.offsets[step]
    if not isinstance(entry, ConstrainedLogprob) or entry.allowed > 0.99:
        return 1.0
    before = tokens.text[first:start].translate(None, SPACE)
    rest = _plain(tokens.text[max(first, start) : min(end, max(first, start) + 256)])
    agreeing = rivals = unrelated = 0.0
    for token, probability in entry.masked:
        piece = tokens.piece(token, step).translate(None, SPACE)
        if not piece.startswith(before):
            unrelated += probability
            continue
        piece = _plain(piece[len(before) :])
        if first <= start and not is_json:
            piece = piece.lstrip(b"\"'`*")
        if first <= start and not (piece and (not is_json or _competes(piece, rest))):
            unrelated += probability
        elif _agrees(tokens, piece, rest, token, start, end):
            agreeing += probability
        else:
            rivals += probability
    # Before a JSON value, the many unlikely tokens are mostly other layouts and types.
    if not (is_json and first <= start):
        rivals = max(1 - entry.allowed - agreeing - unrelated, 0)
    return 1 - rivals / max(entry.allowed + agreeing + rivals, 1e-300)


def _agrees(
    tokens: AnswerTokens, piece: bytes, rest: bytes, token: int, start: int, end: int
) -> bool:
    if rest and token in tokens.vocabulary.eos:
        return False
    if not rest.startswith(piece[: len(rest)]):
        return False
    after, value = piece[len(rest) :], tokens.text[start:end]
    if value[-1:].isdigit():
        after = after.lstrip(b"0") if b"." in value else after
        return not (after[:1].isdigit() or after == b".")
    return value[-1:] == b'"' or not after[:1].isalnum()


def _plain(text: bytes) -> bytes:
    return text.replace(b"\\n", b"").translate(None, SPACE).lower()


def _competes(piece: bytes, value: bytes) -> bool:
    """Whether a token starts a value of this one's type, or only one of the two is null."""
    if value == b"null":
        return piece not in _NULLS and (piece[:1].isalnum() or piece[:1] in b'"-[{')
    return piece in _NULLS or _type(piece) == _type(value)


def _type(text: bytes) -> bytes:
    if text[:1].isdigit() or text[:1] == b"-":
        return b"number"
    return b"boolean" if b"true".startswith(text[:4]) or b"false".startswith(text[:5]) else text[:1]
