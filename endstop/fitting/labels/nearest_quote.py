"""Finds the run of a text's words that a label most likely meant."""

import re
from difflib import SequenceMatcher

_LEAST_SIMILAR = 0.85
_SLACK = 6
"""How many characters a quote's ends may be from where its longest match would put them."""
_EDGE = re.compile(r"(?<!\w)|(?!\w)")


def nearest_quote(label: str, text: str) -> str | None:
    """Returns None if nothing differs from the label only by case, spacing or a slip of the pen."""
    text, wanted = " ".join(text.split()), _lower(" ".join(label.split()))
    matcher = SequenceMatcher(None, _lower(text), wanted, autojunk=False)
    anchor = matcher.find_longest_match()

    def edges(near: int) -> list[int]:
        around = range(max(near - _SLACK, 0), min(near + _SLACK, len(text)) + 1)
        return [at for at in around if _EDGE.match(text, at)]

    def similarity(run: str) -> float:
        matcher.set_seq1(_lower(run))
        return matcher.ratio()

    start = anchor.a - anchor.b
    runs = {text[a:b].strip(): None for a in edges(start) for b in edges(start + len(wanted))}
    best = max(runs, key=similarity, default="")
    return best if best and similarity(best) >= _LEAST_SIMILAR else None


def _lower(text: str) -> str:
    """Keeps each character's offset, which `str.lower` doesn't for İ."""
    return "".join(char.lower()[0] for char in text)
