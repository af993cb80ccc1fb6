"""Parses and checks the `whitespace_pattern` option."""

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.ranges import merged, overlap
from endstop.grammar_cache.language.traversal import descendants
from endstop.grammar_cache.patterns.languages import read_pattern
from endstop.grammar_cache.patterns.syntax import PatternError

_PARAM = "whitespace_pattern"
_BLANKS = merged((code, code) for code in b" \t\n\r")
_BLANK = ex.repeat(ex.chars(_BLANKS))
_LONGEST_PATTERN = 256


def check_whitespace(pattern: str) -> None:
    """Run the checks that are quick enough for the event loop. The compile runs the rest."""
    if len(pattern) > _LONGEST_PATTERN:
        raise BadRequest(f"{_PARAM} may have at most {_LONGEST_PATTERN} characters.", _PARAM)
    # Unicode tables are slow to load, and a lookahead may be slow to search.
    if not any(slow in pattern for slow in (r"\p", r"\P", "(?=", "(?!", "(?i")):
        language = _parse(pattern)
        if language is ex.NOTHING or (language.plain and not _is_made_of_blanks(language)):
            raise _not_whitespace()


def whitespace_language(pattern: str) -> ex.Expr:
    language, automaton = _parse(pattern), Automaton()
    if language.plain:
        blank = _is_made_of_blanks(language)
    else:
        blank = automaton.shortest(ex.both(language, ex.negate(_BLANK))) is None
    if not blank or automaton.shortest(language) is None:
        raise _not_whitespace()
    return language


def _parse(pattern: str) -> ex.Expr:
    try:
        parsed = read_pattern(pattern, anchored=True)
    except PatternError as error:
        raise BadRequest(f"{_PARAM} isn't a valid regex: {error}.", _PARAM) from None
    if parsed.loose:
        raise _not_whitespace()
    return parsed.language


def _is_made_of_blanks(language: ex.Expr) -> bool:
    classes = (part for part in descendants(language) if isinstance(part, ex.Chars))
    return all(overlap(part.ranges, _BLANKS) == part.ranges for part in classes)


def _not_whitespace() -> BadRequest:
    return BadRequest(
        f"{_PARAM} must match JSON whitespace and nothing else: space, tab, newline and carriage "
        "return.",
        _PARAM,
    )
