"""How a question is put to the model. docs/decisions.md has the prompts, and why they are so."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from endstop.gateway.decisions.bodies import Question, text_of

QUESTION = "Question:"
MOST_LISTED = 12
"""Small models lose their way in a longer list, and do better with none."""

_LEAD = 'Label: "'
_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z])")
_IDENTIFIER = re.compile(r"[^\W_]+(_[^\W_]+)+\W?")
_WORD = re.compile(r"[a-z]{2,}|[^\W\d_a-z]+")

Labelled = tuple[str, str]
"""An option as the model sees it, and its description."""


@dataclass(frozen=True)
class Wording:
    """One way of asking a question. The question's logits are a sum over its wordings."""

    question: str
    lead: str
    """The start of the model's reply, which each answer continues."""
    answers: tuple[str, ...]
    """One for each option, in the caller's order."""
    prior_weight: float
    weight: float = 1.0


def about_text(text: str) -> str:
    return f"Text: {text}\n\n"


def wordings_of(question: Question) -> list[Wording]:
    asked = f"{QUESTION} {text_of(question.instructions).strip()}"
    values = [value for value, _ in question.options] or [True, False]
    descriptions = [" ".join(description.split()) for _, description in question.options]
    # A plain choice between true and false is a predicate too.
    if set(values) == {True, False} and not any(descriptions):
        yes_or_no = tuple(" Yes" if value else " No" for value in values)
        return [Wording(f"{asked}\nYes or No?", "Answer:", yes_or_no, prior_weight=0)]
    labels = _labels(values)
    if are_codes := _are_codes(labels, descriptions):
        labels, descriptions = descriptions, [""] * len(labels)
    options = list(zip(labels, descriptions, strict=True))
    if question.type == "choice":
        # One fixed order means that the caller's own can't change an answer.
        options.sort(key=lambda option: (option[0].casefold(), option[0]))
    listing = f"Options:{_listing(options, are_codes or any(descriptions))}"
    # Among few labels, a label's end is rarely in doubt, so its closing quote isn't worth a token.
    answers = tuple(_escaped(label) or '"' for label in labels)
    if question.type == "score":
        return [Wording(f"{listing}\n\n{asked}", 'Answer: "', answers, prior_weight=0)]
    listed = Wording(f"{asked}\n{listing}", _LEAD, answers, prior_weight=0.6)
    if are_codes:
        return [listed]
    # A list tells the model what the rivals are, but also biases it towards some places.
    if len(options) <= MOST_LISTED:
        # A word is more often one token after a space than after a quote, so this costs little.
        spaced = tuple(f" {_shown(label)}" for label in labels)
        unlisted = Wording(asked, "Label:", spaced, prior_weight=0.75, weight=0.3)
        return [unlisted, replace(listed, weight=0.7)]
    # With no list to go by, a model's own phrasing widens the gaps between labels about twofold.
    closed = tuple(f'{_escaped(label)}"' for label in labels)
    unlisted = Wording(asked, _LEAD, closed, prior_weight=0.75, weight=0.5)
    return [unlisted, replace(listed, weight=0.5)] if any(descriptions) else [unlisted]


def _labels(values: Sequence[str | bool]) -> list[str]:
    """Distinct texts, in which identifiers such as card_lost and CardLost have become words."""
    texts = [json.dumps(value) if isinstance(value, bool) else value for value in values]
    # One hump among the labels is more likely a name, such as YouTube.
    camel_case = 2 * sum(each.isalnum() and bool(_HUMP.search(each)) for each in texts) > len(texts)
    worded = [_as_words(text, camel_case) for text in texts]
    counts = Counter(worded)
    labels = [new if counts[new] == 1 else old for old, new in zip(texts, worded, strict=True)]
    for index, value in enumerate(values):
        if isinstance(value, bool):
            while labels.count(labels[index]) > 1:
                labels[index] += " (boolean)"
    return labels


def _as_words(text: str, camel_case: bool) -> str:
    if _IDENTIFIER.fullmatch(text) or (camel_case and text.isalnum()):
        return _HUMP.sub(" ", text).replace("_", " ").lower()
    return text


def _are_codes(labels: Sequence[str], descriptions: Sequence[str]) -> bool:
    """Whether labels such as A, 2 or option_3 say nothing, and descriptions can stand for them."""
    if not all(descriptions) or len(set(descriptions)) < len(labels):
        return False
    return len({frozenset(_WORD.findall(label.lower())) for label in labels}) == 1


def _listing(options: Sequence[Labelled], one_a_line: bool) -> str:
    shown = [(_shown(label), description) for label, description in options]
    if one_a_line or any("," in label for label, _ in shown):
        return "".join(f"\n- {label}{': ' * bool(about)}{about}" for label, about in shown)
    return " " + ", ".join(label for label, _ in shown)


def _shown(label: str) -> str:
    return _escaped(label) or '""'


def _escaped(label: str) -> str:
    """A label's own quotes and line breaks are escaped as in JSON, so that they can't end it."""
    return json.dumps(label, ensure_ascii=False)[1:-1]
