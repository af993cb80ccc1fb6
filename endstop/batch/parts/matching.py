"""Decides which items of the parts' lists are the same item, seen from two sides of a cut."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from endstop.batch.parts.layout import overlaps
from endstop.batch.parts.values import ScalarNode, ValueNode, facts, identity, scalars
from endstop.grammar_cache.source.index import CharSpan
from endstop.grammar_cache.source.occurrences import Field

_BUCKET = 32
"""Places are filed by offset, so that an item is compared only with the items near it."""
_MOST_IN_BUCKET = 4 * _BUCKET
"""Every part sees the short cells, so their buckets would grow with the document."""


@dataclass(eq=False)
class SameItem:
    views: list[ValueNode] = field(default_factory=list)
    """The item as each part wrote it, in the parts' order."""
    is_guess: bool = False
    """True if the views are only equal, and nothing in the text shows that they are one item."""


class _View:
    def __init__(self, node: ValueNode) -> None:
        self.node, self.item = node, SameItem()
        self.places = telling_places(node)
        depth = node.field.count(None)
        self.singles = {each.field: each for each in self.places if each.field.count(None) == depth}
        """The values that aren't in a list inside the item."""
        own = [(each, at) for each, at in self.places.items() if overlaps(at, node.part.span)]
        if own and len(self.singles) == len(self.places):
            certain = [at for each, at in own if len(each.occurrences) <= 1]
            margin = min(map(node.part.margin, certain or [at for _, at in own]))
            for each in scalars(node):
                each.margin = margin


def telling_places(node: ValueNode) -> dict[ScalarNode, CharSpan]:
    """The places that say where an item is.

    A score or a label may be in the text by chance, so its place counts only if every value of
    the item has one.
    """
    values = facts(node)
    is_copied = all(each.place for each in values)
    return {
        each: each.place
        for each in values
        if each.place
        and (is_copied or each.is_quote or (type(each.value) is str and not each.outline.is_enum))
    }


def match_items(lists: Sequence[Sequence[ValueNode]]) -> list[SameItem]:
    """Each part's list, in the parts' order. Two items of one list are never the same item."""
    filed = defaultdict[tuple[Field, int], list[tuple[_View, ScalarNode]]](list)
    items, unplaced = list[SameItem](), list[_View]()
    for nodes in lists:
        views = [_View(node) for node in nodes]
        shared = defaultdict[tuple[_View, _View], dict[ScalarNode, ScalarNode]](dict)
        for view in views:
            for value, place in view.places.items():
                for bucket in _buckets(value, place):
                    for earlier, other in filed[bucket][-_MOST_IN_BUCKET:]:
                        if overlaps(place, earlier.places[other]):
                            shared[view, earlier][value] = other
        _pair(shared)
        before, unplaced = unplaced, [view for view in views if not view.places]
        _align(before, unplaced)
        for view in views:
            if not view.item.views:
                items.append(view.item)
            view.item.views.append(view.node)
            for value, place in view.places.items():
                for bucket in _buckets(value, place):
                    filed[bucket].append((view, value))
    return items


def _buckets(value: ScalarNode, place: CharSpan) -> Iterator[tuple[Field, int]]:
    return ((value.field, at) for at in range(place[0] // _BUCKET, place[1] // _BUCKET + 1))


def _pair(shared: dict[tuple[_View, _View], dict[ScalarNode, ScalarNode]]) -> None:
    """Pairs views that have a field in the same place, the best-supported pair first.

    The span of a value that a text repeats may be another occurrence than the model meant. Such a
    place therefore makes no pair of views that differ elsewhere.
    """
    support = {}
    for (view, earlier), values in shared.items():
        is_certain = any(
            value.is_quote
            and max(len(value.occurrences), len(other.occurrences)) <= 1
            and overlaps(view.places[value], view.node.part.span)
            for value, other in values.items()
        )
        differences = sum(_differ(view, earlier, each) for each in view.singles)
        if is_certain or not differences:
            exact = sum(value.place == other.place for value, other in values.items())
            support[view, earlier] = (is_certain, len(values) - differences, exact)
    paired, taken = set[_View](), set[SameItem]()
    for view, earlier in sorted(support, key=support.__getitem__, reverse=True):
        if view not in paired and earlier.item not in taken:
            view.item = earlier.item
            paired.add(view)
            taken.add(earlier.item)


def _differ(view: _View, earlier: _View, name: Field) -> bool:
    one, other = view.singles[name], earlier.singles.get(name)
    if other is None or one.is_forced or other.is_forced:
        return False
    here, there = view.places[one], earlier.places[other]
    are_apart = not (one.part.sees(there) or other.part.sees(here))
    return not overlaps(here, there) and (one.value != other.value or are_apart)


def _align(before: Sequence[_View], after: Sequence[_View]) -> None:
    """Pairs items that have no place. Only those that end one list and begin the next can be from
    the text that the two parts share."""
    if any(view.node.part.scans for view in (*before[:1], *after[:1])):
        return  # Parts share no scan.
    tail, head = ([identity(view.node) for view in each] for each in (before, after))
    counts = range(min(len(tail), len(head)), 0, -1)
    count = next((n for n in counts if tail[-n] == head[0] and tail[-n:] == head[:n]), 0)
    for view, earlier in zip(after, before[len(before) - count :], strict=False):
        view.item = earlier.item
        view.item.is_guess = True
