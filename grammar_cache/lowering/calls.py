"""The grammar of a call's arguments, in each family's style."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

from endstop.contract.arguments import (
    ARGUMENT_STYLES,
    ArgumentStyle,
    BareKeyStyle,
    JsonStyle,
    TaggedStyle,
)
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.escaping import spelled_out
from endstop.grammar_cache.language.expressions import ANY_TEXT, EMPTY, Expr, Rules
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.lowering.lists import Lists
from endstop.grammar_cache.lowering.spellings import (
    BareKeySpelling,
    raw,
    raw_string,
    with_python_literals,
)
from endstop.grammar_cache.lowering.values import Lowering, Style, with_null_filler
from endstop.grammar_cache.patterns.languages import language_of
from endstop.grammar_cache.schema.forms import Arrays, Form, Node, Numbers, Objects, Strings, Values
from endstop.grammar_cache.schema.walk import Walk

_TAGGED_KEY = language_of(r"[^<>\n]+")
_TYPE_NAMES = {Strings: "string", Arrays: "array", Objects: "object"}


def lowering_for(
    arguments: ArgumentStyle, walk: Walk, style: Style, rules: RuleBuilder
) -> Lowering:
    if isinstance(arguments, TaggedStyle):
        return TaggedLowering(walk, style, rules, arguments)
    lowering = Lowering(walk, _style_for(arguments, style), rules)
    lowering.lists.syntax = _name_of(arguments)
    return lowering


def _name_of(arguments: ArgumentStyle) -> str:
    return next(name for name, known in ARGUMENT_STYLES.items() if known == arguments)


def _style_for(arguments: ArgumentStyle, style: Style) -> Style:
    if not isinstance(arguments, BareKeyStyle):
        return style
    # Gemma's template sorts keys, so its models don't follow the schema's order.
    return replace(style, gap=EMPTY, gated=style.ordered, spelling=BareKeySpelling(arguments))


class TaggedLowering(Lowering):
    """Only the root is tagged. The lists and objects inside it are JSON."""

    def __init__(self, walk: Walk, style: Style, rules: RuleBuilder, tags: TaggedStyle) -> None:
        super().__init__(walk, style, rules)
        self.tags = tags
        # Tagged members have no separators. The copy shares the sets of keywords with `lists`.
        self._tagged = copy(self.lists)
        self._tagged.syntax, self._tagged.gap, self._tagged.comma = _name_of(tags), EMPTY, EMPTY

    def root(self, node: Node) -> Expr:
        objects = [form for form in self.forms(node) if isinstance(form, Objects)]

        def build() -> Expr:
            in_union = len(objects) > 1
            members = (self.members(form, in_union, self._tagged, self._member) for form in objects)
            return ex.cat(ex.alt(*members), ex.text(self.tags.end))

        return self.rules.rule((self, node), build)

    def _member(self, key: str | Expr, node: Node) -> tuple[Expr, Expr]:
        if isinstance(key, str):
            return _tagged_key(self.tags, ex.text(key)), self._tagged_value(key, node)
        return _tagged_key(self.tags, ex.both(key, _TAGGED_KEY)), self._tagged_value(None, node)

    def _tagged_value(self, key: str | None, node: Node) -> Expr:
        """The grammar of a value and its closing tag."""
        end, forms = language_of(self.tags.after_value.pattern), self.forms(node)
        self.value_types[key].update(*map(_types, forms))
        scalars = []
        for form in forms:
            if isinstance(form, Strings):
                scalars.append(raw_string(form, self.tags.after_value, "<"))
            elif isinstance(form, Values) and not form.quote:
                scalars.append(ex.cat(with_python_literals(form, lambda words: words), end))
            elif isinstance(form, Values | Numbers):
                scalars.append(ex.cat(self.scalar(form), end))
        # A greedy lexer would take the start of a list for a string, and apply the string's limits.
        bounded = any(isinstance(form, Strings) and form.whole is not ANY_TEXT for form in forms)
        containers = self.containers(forms)
        self.lexes_greedily &= not (bounded and containers)
        value = ex.alt(ex.lexeme(ex.alt(*scalars)), ex.cat(ex.alt(*containers), ex.lexeme(end)))
        return with_null_filler(value, forms, self.tags.after_value.text)


def _tagged_key(tags: TaggedStyle, name: Expr) -> Expr:
    return ex.lexeme(ex.cat(ex.text(tags.before_key), name, language_of(tags.before_value.pattern)))


def _types(form: Form) -> Iterator[str]:
    if isinstance(form, Values):
        yield from ("string" if text.startswith('"') else text for text in form.texts)
    elif isinstance(form, Numbers):
        yield "integer" if form.integer else "number"
    else:
        yield _TYPE_NAMES[type(form)]


def one_text(
    arguments: ArgumentStyle,
    key: str,
    grammar: tuple[Expr, Rules],
    style: Style,
    rules: RuleBuilder,
) -> Expr:
    """The grammar of a call with one argument: a string that matches `grammar`."""
    (text, own), style = grammar, _style_for(arguments, style)
    is_json = isinstance(arguments, JsonStyle)

    def adopt(expr: Expr) -> Expr | None:
        if isinstance(expr, ex.Ref):
            return rules.rule((adopted, expr), lambda: adopted(own[expr.rule]))
        return (spelled_out(expr) if is_json else expr) if expr.regular else None

    adopted = rewriter(adopt)
    if isinstance(arguments, TaggedStyle):
        end = language_of(arguments.after_value.pattern)
        value = raw(text, end, "<") if text.regular else ex.cat(adopted(text), end)
        parts = [_tagged_key(arguments, ex.text(key)), ex.fused(value), ex.text(arguments.end)]
    else:
        quote = ex.text(arguments.quote if isinstance(arguments, BareKeyStyle) else '"')
        value = (
            ex.lexeme(style.spelling.string(Strings(text)))
            if text.regular
            else ex.cat(quote, adopted(text), quote)
        )
        lists, name = Lists(style.gap, rules), style.spelling.key(key)
        parts = [ex.text("{"), lists.gap, name, lists.colon, value, lists.gap, ex.text("}")]
    whole = rules.rule(adopted, lambda: ex.cat(*parts))
    return ex.delimited(whole) if text.regular else whole
