"""How sure a model was of the keys that it wrote, and of those that it left out for null.

The model decides on a key between two values. At each token there, every token that it didn't take
leads either to the object's end or to some of the keys that are left.
"""

import json
import math
from collections.abc import Iterator, Sequence

from endstop.gateway.generate.reports.answer_tokens import SPACE, AnswerTokens

Member = tuple[str, int, int]
"""A key of the root object, and the start and end of its value in the answer."""
_END = b"}"


def key_confidences(
    tokens: AnswerTokens, members: Sequence[Member], omissible: Sequence[str]
) -> dict[str, float]:
    """For each omissible key, the probability that it is rightly written or rightly left out."""
    written = [key for key, _, _ in members]
    quoted = {key: json.dumps(key, ensure_ascii=False).encode() for key in (*written, *omissible)}
    omitted = [key for key in omissible if key not in written]
    sure = dict.fromkeys(quoted, 1.0)
    starts = [0, *(end for _, _, end in members)]
    ends = [*(start for _, start, _ in members), len(tokens.text)]
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        # A rival that leads to a later key only changes the keys' order.
        agreeing = [quoted[key] for key in written[at:]]
        for step in tokens.steps(start, end - 1):
            doubts = dict.fromkeys((*written[at : at + 1], *omitted), 0.0)
            for begun, probability in _rivals(tokens, step, start):
                if any(_leads_to(begun, each) for each in agreeing or [_END]):
                    continue
                for key in doubts:
                    if key not in omitted or _leads_to(begun, quoted[key]):
                        doubts[key] += probability
            for key, doubt in doubts.items():
                sure[key] *= max(1 - doubt, 0)
    return {key: sure[key] for key in omissible}


def _rivals(tokens: AnswerTokens, step: int, start: int) -> Iterator[tuple[bytes, float]]:
    """What each other token would have begun after `start`: a quoted key, or the object's end."""
    entry, first = tokens.logprobs[step], tokens.offsets[step]
    before, lead = tokens.text[first:start], tokens.text[start:first]
    for token, logprob in entry.top:
        piece = tokens.piece(token, step)
        if token != entry.token and piece.startswith(before):
            after = (lead + piece[len(before) :]).lstrip(b"{" + SPACE)
            if after:
                yield after.lstrip(b"," + SPACE) or b'"', math.exp(logprob)


def _leads_to(begun: bytes, text: bytes) -> bool:
    return begun.startswith(text) or text.startswith(begun)
