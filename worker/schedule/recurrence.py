"""What a forward pass does with one sequence's recurrent slot."""

from typing import NamedTuple

NO_STATE = -1


class Recurrence(NamedTuple):
    """How a span moves the state of the recurrent layers, which can't be rolled back.

    A slot holds the state after some token, and a log of the inputs of the draft that followed.
    A pass replays the logged tokens that were accepted, runs the span, and stores the state from
    before the span's own draft. So a rejected draft leaves nothing to undo.
    """

    source: int = NO_STATE
    """The slot to start from. At position 0 there is none."""
    replay: int = 0
    """How many of the source's logged tokens were accepted."""
    target: int = 0
    """The slot to write. It may be the source."""
    draft: int = 0
    """How many of the span's last tokens are a draft, and so are only logged. All may be."""


NO_RECURRENCE = Recurrence()
