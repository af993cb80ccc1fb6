"""Makes new rows from old ones, by giving a quote the value that its field has in another row.

A model that sees the same few rows several times learns their values by heart. With the values
swapped, it has to learn where in a text each field is.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from endstop.contract.request import SOURCE_BREAK
from endstop.evaluation.comparing import compare, is_value
from endstop.fitting.labels.rows import Row
from endstop.fitting.labels.targets import Target, strings_in
from endstop.gateway.tasks.calibration import field_name

_CHANCE = 0.5


class Swapper:
    def __init__(self, targets: Sequence[Target], random: Random) -> None:
        self._random = random
        self._values = defaultdict[str, list[str]](list)
        for target in targets:
            for pointer, value in _swappable(target).items():
                self._values[field_name(pointer)].append(value)

    def swapped(self, target: Target) -> Row:
        document, text = copy.deepcopy([target.document]), SOURCE_BREAK.join(target.row.texts)
        places = {pointer[2:]: (holder, key) for pointer, holder, key in strings_in(document)}
        # Going from right to left keeps the earlier spans where they are.
        for pointer in sorted(_swappable(target), key=target.spans.__getitem__, reverse=True):
            if self._random.random() < _CHANCE:
                (start, end), (holder, key) = target.spans[pointer], places[pointer]
                holder[key] = self._random.choice(self._values[field_name(pointer)])
                text = text[:start] + holder[key] + text[end:]
        return replace(target.row, texts=tuple(text.split(SOURCE_BREAK)), label=document[0])


def _swappable(target: Target) -> dict[str, str]:
    """The quotes that can change without making the rest of the label wrong, by pointer."""
    texts, spans = target.row.texts, target.spans
    scalars = compare(target.document, target.document, {})
    # A value that isn't a quote, such as a category, may follow from any of the words.
    if any(is_value(each.answered) and each.pointer not in spans for each in scalars):
        return {}
    if any(SOURCE_BREAK in each for each in texts):
        return {}
    text, found = SOURCE_BREAK.join(texts), {}
    for pointer, holder, key in strings_in([target.document]):
        start, end = spans.get(pointer := pointer[2:], (0, 0))
        is_alone = sum(first < end and start < last for first, last in spans.values()) == 1
        if is_alone and text[start:end] == holder[key] and text.count(holder[key]) == 1:
            found[pointer] = holder[key]
    return found
