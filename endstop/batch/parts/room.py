"""Tells from a reply whether its request lacked room, and how much text would fit."""

import re
from dataclasses import dataclass
from typing import Any

from endstop.batch.answers import Answer
from endstop.contract.errors import TooLarge, Unsatisfied
from endstop.gateway.prepare.long_texts import TOO_LONG

BUDGETS = ("max_completion_tokens", "max_tokens", "n_predict")
MIN_PART = 50
MAX_PART = 200_000
"""In characters. A larger part might pass the limit on a request's source or body."""
_MOST_REPLY_FOR_A_CHARACTER = 20
_CHARACTERS_PER_TOKEN = 3

# These patterns find the context's length and the prompt's length in an error's message, as
# Endstop or a sidecar's upstream server words it.
_CONTEXT = re.compile(r"(?:context(?: length| size)?|model length)(?: is| of)? \(?(\d+)")
_PROMPT = re.compile(
    r"(?:prompt has |prompt's |request has |(?:request|[Ii]nput(?: length)?) \()(\d+)\b(?! char)"
)
_IMAGE_LIMIT = re.compile(r"--limit-mm-per-prompt allows|--max-image-pixels|At most [1-9]\d* image")
"""The request has too many images or pixels. The last wording is vLLM's."""


def is_too_long(answer: Answer) -> bool:
    if answer.status == 200:
        return False
    error = answer.body["error"]
    if answer.status == TooLarge.status or error.get("code") == TOO_LONG:
        return True
    return bool(_IMAGE_LIMIT.search(str(error.get("message"))))


def reply_budget(fields: dict[str, Any]) -> int | None:
    return next((fields[name] for name in BUDGETS if (fields.get(name) or 0) > 0), None)


def needs_shorter_text(choice: dict[str, Any], characters: int, budget: int | None) -> bool:
    """Whether the reply ran out of tokens, and might not for half of a text of this length."""
    is_closed, reply = choice.get("closed_early"), choice["message"]["content"] or ""
    if (choice["finish_reason"] != "length" and not is_closed) or characters < 2 * MIN_PART:
        return False
    if len(reply) > _MOST_REPLY_FOR_A_CHARACTER * characters:
        return False  # The model loops.
    # Under a fixed budget only a list gets shorter with the text, and closing is the user's wish.
    return budget is None or ("[" in reply and not is_closed)


def closed_fields(choice: dict[str, Any]) -> list[str]:
    """Closing may cut no value, and only leave out the optional keys that were still to come."""
    return list(choice.get("closed_fields", [""] if choice.get("closed_early") else []))


def cut_off(budget: int | None) -> Answer:
    limit = "--max-tokens" if budget else "--max-tokens or --max-model-len"
    return Answer.of(Unsatisfied(f"The reply was cut off. Raise {limit}.", code="cut_off"))


@dataclass(frozen=True)
class Room:
    """The sizes that a refusal states, in tokens."""

    context: int | None = None
    prompt: int | None = None

    @classmethod
    def stated_in(cls, refusal: Answer) -> "Room":
        message = str(refusal.body["error"].get("message"))
        found = (pattern.search(message) for pattern in (_CONTEXT, _PROMPT))
        return cls(*(int(each[1]) if each else None for each in found))

    def part_size(self, characters: int, overhead: int, budget: int | None) -> int:
        """The characters for a part, given those of the text that was refused.

        `overhead` is the prompt's tokens without that text. With no budget, the reply gets as many
        tokens as the text.
        """
        if self.context is None:
            return min(characters // 2, MAX_PART)
        free = self.context - overhead
        # Some stretches of a text take more tokens than its average.
        tokens = free / 2 if budget is None else 0.85 * (free - budget)
        ratio = characters / max(self.prompt - overhead, 1) if self.prompt else None
        return min(int(tokens * (ratio or _CHARACTERS_PER_TOKEN)), characters * 4 // 5, MAX_PART)
