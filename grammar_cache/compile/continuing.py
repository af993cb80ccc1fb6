"""Finds the end of a continued message that is already the start of a match."""

from collections.abc import Sequence

from endstop.contract.constraint import Plan
from endstop.contract.errors import BadRequest
from endstop.contract.request import MatchPrefix
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.quotes.binding import QuotingGrammar


def find_begun(
    compiler: Compiler, plan: Plan, source: str, message: str, starts: Sequence[int], required: bool
) -> MatchPrefix | None:
    """Try the offsets in `starts`, and return the first suffix of `message` that the masks allow.

    The worker uses the same masks, so it can replay the result without computing them.
    """
    loaded = compiler.load(plan, compiler.compile(plan))
    grammar = loaded.bind(source) if isinstance(loaded, QuotingGrammar) else loaded
    vocabulary, refused = compiler.tokens.vocabulary, b""
    for start in starts:
        text, guide, tokens = message[start:], grammar.guide(None), []
        # Decoding drops one leading space, so a text that starts with one needs another.
        refused = b" " * (vocabulary.drops_leading_space and text[:1] == " ") + text.encode()
        for token in compiler.tokens.speller.greedily(refused):
            if not int(guide.mask()[token // 32]) >> token % 32 & 1:
                break
            guide.advance(token)
            tokens.append(token)
            refused = refused[len(vocabulary.tokens[token]) :]
        if not refused:
            return MatchPrefix(text, tuple(tokens))
    if required:
        rest = refused.decode(errors="ignore")
        raise BadRequest(
            "The message to continue begins JSON or a call that the constraint doesn't allow: "
            f"at character {len(message) - len(rest)}, {rest[:20]!r} can't come next. Keys go in "
            "the schema's order, and whitespace follows `whitespace_pattern`.",
            code="cannot_continue",
        )
    return None
