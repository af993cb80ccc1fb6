"""Translates a constraint to a language in our own notation."""

from dataclasses import dataclass, replace
from functools import lru_cache

from endstop.contract.arguments import ArgumentStyle, JsonStyle, TaggedStyle, ValueTypes
from endstop.contract.constraint import (
    Constraint,
    GrammarText,
    JsonSchema,
    Literals,
    Regex,
    StructuralTag,
)
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.compile.structural_tags import TagReader
from endstop.grammar_cache.compile.whitespace import whitespace_language
from endstop.grammar_cache.decode.distinct.searching import DistinctTracker
from endstop.grammar_cache.decode.tracking import Tracker
from endstop.grammar_cache.gbnf.lark_reader import LarkReader
from endstop.grammar_cache.gbnf.normal_form import normalised
from endstop.grammar_cache.gbnf.reader import GbnfReader, is_gbnf
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton, searched_texts, trimmed
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.marks import opening_marks
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import descendants, reachable
from endstop.grammar_cache.lowering.calls import lowering_for, one_text
from endstop.grammar_cache.lowering.values import Lowering, Style
from endstop.grammar_cache.patterns.languages import read_pattern
from endstop.grammar_cache.patterns.syntax import PatternError
from endstop.grammar_cache.schema.document import Document, Origin
from endstop.grammar_cache.schema.walk import Walk


@dataclass(frozen=True)
class Translation:
    language: Language
    keywords: dict[Origin, str]
    """How each keyword is enforced: "grammar", "check" or "annotation"."""
    value_types: tuple[tuple[str, ValueTypes], ...]
    left_to_masks: tuple[str, ...]
    """The keywords that only `decode/distinct/` enforces, since no backend's grammar can."""

    @property
    def quotes(self) -> bool:
        return self.language.quoting is not None

    @property
    def loosened(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin.keyword for origin in _left_to_check(self.keywords)))


def _left_to_check(keywords: dict[Origin, str]) -> dict[Origin, str]:
    return {origin: how for origin, how in keywords.items() if how == "check"}


def is_lark(constraint: Constraint) -> bool:
    """Lark is the one shape that isn't translated, but goes to a backend as it is."""
    return isinstance(constraint.shape, GrammarText) and not is_gbnf(constraint.shape.source)


# Cached because compiling or explaining a constraint comes right after planning it.
@lru_cache(maxsize=2)
def translate(constraint: Constraint, flat: bool) -> Translation:
    """Set `flat` if the result must fit in one regex."""
    gap = None if constraint.whitespace is None else whitespace_language(constraint.whitespace)
    narrow, ordered = constraint.disable_additional_properties, constraint.strict_property_order
    schemas = _Schemas(Style(gap, narrow, ordered, flat))
    language, keywords = _language(constraint, schemas), schemas.keywords
    if schemas.has_quotes:
        quoting = _Schemas(replace(schemas.style, quoting=True))
        language = replace(language, quoting=_language(constraint, quoting))
        keywords = keywords | _left_to_check(quoting.keywords)
    value_types = tuple(schemas.value_types.items())
    return Translation(language, keywords, value_types, tuple(sorted(schemas.left_to_masks)))


def _language(constraint: Constraint, schemas: "_Schemas") -> Language:
    rules = None
    match constraint.shape:
        case JsonSchema(text):
            root, _ = schemas.whole(text, JsonStyle())
        case Regex(pattern):
            root = _regex(pattern)
        case Literals(options):
            root = ex.lexeme(ex.words(options))
        case StructuralTag(text, checked):
            schemas.checked = checked
            root = TagReader(schemas, _regex, ours=checked).read(text)
        case GrammarText(source):
            root, rules = normalised(*GbnfReader(source).grammar())
    automaton = Automaton(schemas.rules.finish() if rules is None else rules)
    root, rules = trimmed(root, automaton)
    if root is NOTHING:
        raise BadRequest("The constraint is unsatisfiable: no text matches it.")
    root = ex.lexeme(root) if root.regular else root
    for expr in descendants(root, *rules.values()):
        if isinstance(expr, ex.Text):
            expr.value.encode()  # Raises UnicodeError for a lone surrogate.
    greedy = root.regular or isinstance(constraint.shape, JsonSchema)
    return Language(root, rules, searched_texts(root, rules, automaton), greedy)


def _regex(source: str) -> Expr:
    try:
        pattern = read_pattern(source, anchored=True)
    except PatternError as error:
        raise BadRequest(f"The regex is invalid: {error}.") from None
    if pattern.loose:
        raise BadRequest(f"The regex has {pattern.loose}, which no backend can enforce.")
    return ex.lexeme(pattern.language)


class _Schemas:
    """Translates the schemas of one constraint into one shared set of rules."""

    def __init__(self, style: Style) -> None:
        self.style = style
        self.rules = RuleBuilder()
        self.keywords: dict[Origin, str] = {}
        self.value_types: dict[str, ValueTypes] = {}
        self.checked = True
        self.has_quotes = False
        self.left_to_masks: set[str] = set()

    def whole(self, text: str, style: ArgumentStyle) -> tuple[Expr, Lowering]:
        document = Document(text)
        walk = Walk(document)
        # If `disable_additional_properties` leaves no valid document, try again without it.
        for narrow in dict.fromkeys((self.style.narrow, False)):
            lowering = lowering_for(style, walk, replace(self.style, narrow=narrow), self.rules)
            root = lowering.root(walk.root())
            self._rule_out_short_sets(root)
            automaton = Automaton(reachable(root, self.rules.finish().__getitem__)[1])
            if automaton.shortest(root) is not None:
                break
        else:
            where = lowering.locate_unsatisfiable(walk.root(), Automaton(self.rules.finish()))
            raise BadRequest(f"The schema is unsatisfiable: no finite value is valid at {where}.")
        self.has_quotes |= lowering.has_quotes
        self.left_to_masks |= lowering.lists.left_to_masks
        self.keywords = {}
        for each in document.subschemas:
            self.keywords |= dict.fromkeys(map(each.origin, each.keywords), "grammar")
            self.keywords |= dict.fromkeys(map(each.origin, each.annotations), "annotation")
        self.keywords |= dict.fromkeys(sorted(lowering.loosened), "check")
        return root, lowering

    def _rule_out_short_sets(self, root: Expr) -> None:
        """Rule out each set or object that needs more distinct values than its schema allows."""
        rules = reachable(root, self.rules.finish().__getitem__)[1]
        bodies = ((rule, opening_marks(body)) for rule, body in rules.items())
        demanding = [rule for rule, marks in bodies if any(mark.demanding for mark in marks)]
        if demanding and not self.style.quoting:
            automaton = Automaton(rules)
            for rule in demanding:
                tracker = Tracker(Language(ex.ref(rule), rules, {}, True), automaton)
                if DistinctTracker(tracker).has_no_text():
                    self.rules.rule_out(rule)

    def part(self, schema: str, style: ArgumentStyle, title: str) -> Expr:
        """Translate one of a structural tag's schemas.

        Only its loosened keywords are recorded, since the pointers of several schemas would clash.
        """
        before = self.keywords
        root, lowering = self.whole(schema, style)
        loosened = _left_to_check(self.keywords)
        if loosened and not self.checked:
            raise BadRequest(
                f"No grammar enforces {min(loosened)}, and a structural tag has no final check."
            )
        self.keywords = before | loosened
        if types := lowering.value_types:
            self.value_types[title] = tuple((key, tuple(sorted(types[key]))) for key in types)
        for_backends = lowering.lexes_greedily and not self.style.quoting
        return ex.delimited(root) if for_backends and not root.regular else root

    def one_text(self, lark: str, key: str, style: ArgumentStyle, title: str) -> Expr:
        root, rules = normalised(*LarkReader(lark).grammar())
        if Automaton(rules).shortest(root) is None:
            raise BadRequest("The grammar is unsatisfiable: no text matches it.")
        if isinstance(style, TaggedStyle):
            self.value_types[title] = ((key, ("string",)),)
        return one_text(style, key, (root, rules), self.style, self.rules)
