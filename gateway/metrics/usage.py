"""Counts the tokens of one API call, for its `usage`, its log line and the metrics."""

import time
from dataclasses import dataclass, field

from endstop.contract.events import Delta, Finished
from endstop.gateway.protocol.reply_bodies import Usage


@dataclass
class UsageCounter:
    prompt_tokens: int
    """Each prompt counts once, however many choices or redraws share it."""
    first_token_at: float | None = None
    """A reading of `time.monotonic`."""
    finished: list[Finished] = field(default_factory=list)
    redraws: int = 0
    _discarded: int = 0
    _reasoning: int = 0
    _generated: dict[tuple[int, int], int] = field(default_factory=dict)
    _cached: dict[int, int] = field(default_factory=dict)
    _counted_upstream: dict[int, int] = field(default_factory=dict)

    def stream(self, prompt: int, delta: Delta) -> None:
        if self.first_token_at is None:
            self.first_token_at = time.monotonic()
        key = prompt, delta.choice
        self._generated[key] = self._generated.get(key, 0) + len(delta.tokens)

    def finish(self, prompt: int, end: Finished) -> None:
        self.finished.append(end)
        self._counted_upstream[prompt] = end.prompt_tokens
        self._generated[prompt, end.choice] = end.completion_tokens
        self._cached[prompt] = min(end.cached_tokens, self._cached.get(prompt, end.cached_tokens))
        self._count_attempt(end)

    def discard(self, end: Finished) -> None:
        """Count the tokens of an attempt that the caller never sees."""
        self._discarded += end.completion_tokens
        self._count_attempt(end)

    def totals(self) -> Usage:
        generated = sum(self._generated.values()) + self._discarded
        read = self.prompt_tokens + sum(self._counted_upstream.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": generated,
            "total_tokens": read + generated,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning},
        }

    def _count_attempt(self, end: Finished) -> None:
        self._discarded += end.searched_tokens
        self._reasoning += end.reasoning_tokens
        # An unstreamed choice arrives whole, so work back from its end to its first token.
        if end.completion_tokens:
            began = time.monotonic() - end.decode_seconds
            self.first_token_at = min(began, self.first_token_at or began)
