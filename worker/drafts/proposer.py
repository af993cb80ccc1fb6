"""Proposes a reply's next tokens, from its grammar, from earlier replies, or by prompt lookup."""

from collections.abc import Iterator
from typing import NamedTuple

from endstop.contract.guide import JSON_LAYOUT, DraftHint
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.choice import Choice
from endstop.worker.drafts.prompt_lookup import LONGEST_MATCH, Match, PromptLookup
from endstop.worker.drafts.statistics import COPIED, FORCED, OTHER, DraftStatistics

# The probability that a proposal is right, in a context that has never been seen.
_FORCED_PRIOR = 0.7
_PRIOR_PER_MATCHED_TOKEN = 0.1


class Proposal(NamedTuple):
    token: int | None
    probability: float
    contexts: tuple[int, ...]
    hint: DraftHint | None
    sources: dict[int, int]
    """The tokens that the outcomes `FORCED` and `COPIED` stand for at this position."""


class Proposer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.statistics = DraftStatistics()
        self._pieces = vocabulary.tokens
        self._ids = {piece: token for token, piece in enumerate(vocabulary.tokens)}
        self._lookups: dict[Choice, PromptLookup] = {}

    def proposals(self, choice: Choice) -> Iterator[Proposal]:
        """Yield a proposal for each next position, assuming that the earlier ones were right."""
        last, hint = choice.tokens[-LONGEST_MATCH:], choice.hint
        while True:
            yield (proposal := self._propose(choice, last, hint))
            if proposal.token is None:
                return
            last.append(proposal.token)
            hint = hint and hint.after(self._pieces[proposal.token])

    def learn(self, proposal: Proposal, token: int) -> None:
        outcome = next((name for name, each in proposal.sources.items() if each == token), OTHER)
        if outcome == OTHER and proposal.hint and proposal.hint.is_layout(self._pieces[token]):
            outcome = token
        self.statistics.note(proposal.contexts, outcome)

    def forget(self, choice: Choice) -> None:
        self._lookups.pop(choice, None)

    def _propose(self, choice: Choice, last: list[int], hint: DraftHint | None) -> Proposal:
        sources, prior = {}, {}
        if hint and hint.forced_token is not None:
            sources[FORCED], prior[FORCED] = hint.forced_token, _FORCED_PRIOR
        piece = self._pieces[last[-1]]
        after_layout = (
            hint and not piece.strip(JSON_LAYOUT) and (not hint.in_string or piece[-1:] == b'"')
        )
        clue: object = piece if after_layout else None
        if not after_layout and (match := self._look_up(choice, last, hint)):
            sources[COPIED], prior[COPIED] = match.token, _PRIOR_PER_MATCHED_TOKEN * match.matched
            clue = (match.matched, _kind_of_start(self._pieces[match.token]))

        request = choice.request
        caller = (request.cache_salt, request.adapter, request.sampling.temperature == 0)
        shared = (caller, clue, FORCED in sources)
        contexts: tuple[int, ...] = (hash((shared, hint and hint.outline)),)
        if hint:
            contexts += (hash((shared, hint.name)),)
        estimates = self.statistics.probabilities(contexts, prior)
        for outcome in sorted(estimates, key=estimates.__getitem__, reverse=True):
            token = sources.get(outcome, outcome)
            if token >= 0 and (outcome < 0 or (hint and hint.after(self._pieces[token]))):
                return Proposal(token, estimates[outcome], contexts, hint, sources)
        return Proposal(None, 0, contexts, hint, sources)

    def _look_up(self, choice: Choice, last: list[int], hint: DraftHint | None) -> Match | None:
        if choice not in self._lookups:
            self._lookups[choice] = PromptLookup(choice.request.prompt, self._pieces, self._ids)
        lookup = self._lookups[choice]
        lookup.catch_up(choice.tokens)
        match = lookup.continuation(last)
        return match if match and (not hint or hint.after(self._pieces[match.token])) else None


def _kind_of_start(piece: bytes) -> int:
    """A copied value seldom ends inside a word or before a capital, and often at a full stop."""
    if piece[:1] == b" ":
        return 1 if piece[1:2].isupper() else 2
    return 0 if piece[:1].isalnum() or not piece.isascii() else 3
