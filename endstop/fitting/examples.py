"""Chooses the labelled rows that a task shows in its prompt, and writes its instruction."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from endstop.evaluation.allowed import Allowed
from endstop.evaluation.comparing import compare, is_value
from endstop.fitting.labels.targets import Target
from endstop.gateway.tasks.task import Example

MOST_EXAMPLES = 16


def choose_examples(
    targets: Sequence[Target], room: int, tokens_in: Callable[[str], int]
) -> tuple[Example, ...]:
    """Prefers rows that show a field or a value that no other example does, up to `room` tokens."""
    waiting = {at: _shown_by(target) for at, target in enumerate(targets)}
    chosen, shown = dict[int, Example](), set[Hashable]()
    while waiting and len(chosen) < MOST_EXAMPLES:
        at = max(waiting, key=lambda each: len(waiting[each] - shown))
        features, example = (
            waiting.pop(at),
            Example(texts=targets[at].row.texts, reply=targets[at].reply),
        )
        if (tokens := sum(map(tokens_in, (*example.texts, example.reply)))) <= room:
            chosen[at], room, shown = example, room - tokens, shown | features
    return tuple(chosen[at] for at in sorted(chosen))


def instruction(schema: Any, omissible: Sequence[str]) -> str:
    """The system message that goes before the examples, if the user gave none."""
    if not (fields := Allowed.by(schema).field_names):
        return "Answer for the text."
    leave_out = " Leave out those that the text doesn't give." * bool(omissible)
    return f"Extract these fields as JSON: {', '.join(fields)}.{leave_out}"


def _shown_by(target: Target) -> set[Hashable]:
    """A quote shows only its field, since its value is particular to its text."""
    scalars = compare(target.document, target.document, {})
    return {
        (each.field, None if each.pointer in target.spans else each.answered)
        for each in scalars
        if is_value(each.answered)
    }
