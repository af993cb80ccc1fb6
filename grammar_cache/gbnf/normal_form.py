"""Rewrites a caller's grammar so that no rule matches the empty text or is left-recursive.

Rules that aren't recursive are inlined, so most grammars become one regular expression.
"""

from functools import cache

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr, Rules
from endstop.grammar_cache.language.traversal import reachable, references, rewriter, users_of


def normalised(root: Expr, rules: Rules) -> tuple[Expr, Rules]:
    root, rules = _without_empty_rules(*_inlined(root, rules))
    earlier: Rules = {}
    for rule, body in rules.items():
        earlier[rule] = _without_left_recursion(rule, body, earlier)
    lexed = rewriter(lambda expr: ex.lexeme(expr) if expr.regular else None)
    return reachable(lexed(root), lambda rule: lexed(earlier[rule]))


def _replacing(expr: Expr, replacements: dict[int, Expr]) -> Expr:
    def replace(part: Expr) -> Expr | None:
        if isinstance(part, ex.Ref):
            return replacements.get(part.rule, part)
        return part if part.regular else None

    return rewriter(replace)(expr)


def _inlined(root: Expr, rules: Rules) -> tuple[Expr, Rules]:
    users, waiting = users_of(rules), {rule: references(body) for rule, body in rules.items()}
    ready, regular = [rule for rule in rules if not waiting[rule]], dict[int, Expr]()
    for rule in ready:
        body = _replacing(rules[rule], regular)
        # A lexeme keeps the sequence as one node. Spliced in, it could double with each rule.
        regular[rule] = ex.lexeme(body) if isinstance(body, ex.Cat) else body
        for user in users[rule]:
            waiting[user].remove(rule)
            ready += [] if waiting[user] else [user]
    return reachable(_replacing(root, regular), lambda rule: _replacing(rules[rule], regular))


def _without_empty_rules(root: Expr, rules: Rules) -> tuple[Expr, Rules]:
    users, pending, optional = users_of(rules), list(rules), dict[int, Expr]()
    while pending:
        rule = pending.pop()
        if rule not in optional and _replacing(rules[rule], optional).nullable:
            optional[rule] = ex.optional(ex.ref(rule))
            pending += users[rule]
    bodies = {rule: ex.non_empty(_replacing(body, optional)) for rule, body in rules.items()}
    return _replacing(root, optional), bodies


def _without_left_recursion(rule: int, body: Expr, earlier: Rules) -> Expr:
    """Rewrite `A ::= A x | y` as `y x*`. Indirect cases are found by expanding `earlier` rules."""

    @cache
    def split(expr: Expr) -> tuple[Expr, Expr]:
        """(x, y), where the non-empty matches of `expr` are those of `A x | y`."""
        x = y = NOTHING
        match expr:
            case ex.Ref() if expr.rule == rule:
                return EMPTY, NOTHING
            case ex.Ref() if expr.rule in earlier:
                x, y = split(earlier[expr.rule])
            case ex.Alt():
                for option_x, option_y in map(split, expr.options):
                    x, y = ex.alt(x, option_x), ex.alt(y, option_y)
            case ex.Cat() if not expr.regular:
                x, y = (ex.cat(part, expr.tail) for part in split(expr.head))
                if expr.head.nullable:
                    x, y = map(ex.alt, (x, y), split(expr.tail))
            case ex.Repeat() if not expr.regular:
                rest = ex.repeat(expr.item, max(expr.least - 1, 0), expr.most and expr.most - 1)
                x, y = (ex.cat(part, rest) for part in split(expr.item))
        return (NOTHING, ex.non_empty(expr)) if x is NOTHING else (x, y)

    x, y = split(body)
    return ex.cat(y, ex.repeat(ex.non_empty(x)))
