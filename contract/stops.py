"""Find stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from copy import copy
from typing import Self


class StopMatcher:
    """Releases text as soon as it can't be part of a stop string.

    The matcher holds only the longest tail that could still become a stop, so a character's cost
    doesn't grow with the text. Where the pieces are cut makes no difference.
    """

    def __init__(
        self,
        stops: Iterable[str],
        include_match: bool = False,
        may_stop_after: Callable[[str], bool] | None = None,
    ) -> None:
        """`may_stop_after` reads the text piece by piece, and says if a stop may begin there."""
        self._stops = tuple(sorted(set(stops)))
        self._initials = {stop[0] for stop in self._stops}
        self._include_match = include_match
        self._may_stop_after = may_stop_after
        self._unread: list[str] = []  # not yet given to may_stop_after
        self._held = ""
        # For each held character: whether a stop may begin at it, and whether it is shown.
        self._flags: list[tuple[bool, bool]] = []
        self.match: str | None = None

    def feed(self, text: str, *, armed: bool = True, shown: bool = True) -> str:
        """Return the text that is now safe to send. After a match, feed nothing more.

        A match that completes while not `armed` is passed over. Text that isn't `shown`, such
        as a special token's, takes part in matches but is never returned.
        """
        if not self._stops:
            return text if shown else ""
        released = []
        for char in text:
            self._flags.append((char in self._initials and self._may_begin(), shown))
            self._held += char
            if self._may_stop_after:
                self._unread.append(char)
            if armed and (match := self._longest_match()):
                self.match = match
                dropped = 0 if self._include_match else len(match)
                released.append(self._release(len(self._held) - dropped))
                self._held, self._flags = "", []
                break
            released.append(self._release(self._first_open_start()))
        return "".join(released)

    def flush(self) -> str:
        """Return the held text, at the end of a reply."""
        return self._release(len(self._held))

    def fork(self) -> Self:
        twin = copy(self)
        twin._unread, twin._flags = self._unread.copy(), self._flags.copy()
        twin._may_stop_after = copy(self._may_stop_after)
        return twin

    def _may_begin(self) -> bool:
        if self._may_stop_after is None:
            return True
        piece = "".join(self._unread)
        self._unread.clear()
        return self._may_stop_after(piece)

    def _longest_match(self) -> str | None:
        held = self._held
        if not held.endswith(self._stops):
            return None
        ends = (stop for stop in self._stops if held.endswith(stop) and self._flags[-len(stop)][0])
        return max(ends, key=len, default=None)

    def _first_open_start(self) -> int:
        # Text before the returned index is released, so no position is ruled out twice.
        for start, (may_begin, _) in enumerate(self._flags):
            if may_begin:
                tail = self._held[start:]
                # In sorted order, the stops that extend the tail come straight after it.
                after = bisect_left(self._stops, tail + "\0")
                if after < len(self._stops) and self._stops[after].startswith(tail):
                    return start
        return len(self._held)

    def _release(self, count: int) -> str:
        pairs = zip(self._held[:count], self._flags, strict=False)
        text = "".join(char for char, (_, shown) in pairs if shown)
        self._held = self._held[count:]
        del self._flags[:count]
        return text
