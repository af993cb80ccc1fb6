"""Arranges options as a tree of tokens, so that whatever they share is computed once.

Two questions, one with the options "card lost" and "card lost abroad", give this tree. A branch
is one span of a forward pass. The last token of an option is only predicted, and never computed.

    (prompt) ── "Is it" ─┬─ "urgent?"                  reads Yes, No
                         └─ "about what?"              reads card
                                └─ "card lost"         reads lost, then abroad and all but abroad
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from endstop.contract.request import Query, TokenPrompt, shared_length

Option = tuple[int, TokenPrompt]
"""An option's index among the scores, and its tokens."""
_LEAST_PROBABILITY = 1e-12


class Term(NamedTuple):
    """The logprob that the next token is one of `tokens`, which some options' scores include."""

    tokens: Sequence[int]
    options: Sequence[int]
    negated: bool = False

    def value(self, logprobs: Sequence[float]) -> float:
        total = logprobs[0] if len(logprobs) == 1 else float(np.logaddexp.reduce(logprobs))
        return math.log(max(-math.expm1(total), _LEAST_PROBABILITY)) if self.negated else total


@dataclass(frozen=True)
class Branch:
    tokens: TokenPrompt
    rows: list[list[Term]]
    """The terms of each row of logits that is needed. These rows are the sequence's last."""
    children: list[Callable[[], "Branch"]]
    """A child is built only when it is run, so that a large tree never stalls a step."""


def query_tree(queries: Sequence[Query]) -> Branch:
    """The root has no tokens. Scores are numbered through all the queries, in order."""
    firsts = accumulate((len(query.options) for query in queries), initial=0)
    return _suffix_branch(list(zip(firsts, queries, strict=False)), 0, 0)


def option_tree(options: Sequence[Option], ends: Sequence[int]) -> Branch:
    """The root has no tokens. `ends` is as in `Query`."""
    children = [partial(_option_branch, each, 0, ends) for each in _onward(options, 0, ends)]
    return Branch((), [_terms(options, 0, ends)], [*children])


def _suffix_branch(queries: list[tuple[int, Query]], start: int, end: int | None = None) -> Branch:
    """`queries` have their first scores' indices. By default the branch has all that they share."""
    if end is None:
        end = shared_length([query.suffix for _, query in queries])
    terms, children = list[Term](), list[Callable[[], Branch]]()
    longer = defaultdict[int, list[tuple[int, Query]]](list)
    for first, query in queries:
        if len(query.suffix) > end:
            longer[query.suffix[end]].append((first, query))
        else:
            root = option_tree(list(enumerate(query.options, first)), query.ends)
            terms += root.rows[0]
            children += root.children
    children += [partial(_suffix_branch, each, end) for each in longer.values()]
    return Branch(queries[0][1].suffix[start:end], [terms] if terms else [], children)


def _option_branch(options: list[Option], start: int, ends: Sequence[int]) -> Branch:
    """`options` agree up to their token at `start`. The branch runs until they part."""
    rows, onward, depth = [], [options], start
    while len(onward) == 1:
        options, depth = onward[0], depth + 1
        rows.append(_terms(options, depth, ends))
        onward = _onward(options, depth, ends)
    children = [partial(_option_branch, each, depth, ends) for each in onward]
    return Branch(options[0][1][start:depth], rows, [*children])


def _terms(options: Sequence[Option], depth: int, ends: Sequence[int]) -> list[Term]:
    groups = _by_next_token(options, depth)
    terms = [Term((token,), [index for index, _ in group]) for token, group in groups.items()]
    ended = [index for index, tokens in options if len(tokens) == depth]
    if ended and (ends or groups):
        terms.append(Term(ends or list(groups), ended, negated=not ends))
    return terms


def _onward(options: Sequence[Option], depth: int, ends: Sequence[int]) -> list[list[Option]]:
    """The groups that need a row of logits after their next token."""
    groups = _by_next_token(options, depth).values()
    return [each for each in groups if ends or any(len(tokens) > depth + 1 for _, tokens in each)]


def _by_next_token(options: Iterable[Option], depth: int) -> dict[int, list[Option]]:
    groups = defaultdict[int, list[Option]](list)
    for index, tokens in options:
        if len(tokens) > depth:
            groups[tokens[depth]].append((index, tokens))
    return groups
