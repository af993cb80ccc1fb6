"""Rewrites a grammar in the operators that GBNF, Lark and regexes have."""

from collections.abc import Callable

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import relaxed, unfolded
from endstop.grammar_cache.language.builder import RuleBuilder
from endstop.grammar_cache.language.escaping import spelled_out
from endstop.grammar_cache.language.expressions import NOTHING, AnyOrder, Expr, Rules
from endstop.grammar_cache.language.traversal import rewriter


def expanded(
    root: Expr, rules: Rules, tracks: Callable[[AnyOrder], bool], natively: bool = False
) -> tuple[Expr, Rules]:
    """An `AnyOrder` that the backend `tracks` gets a rule for each state, or is left as it is if
    the backend supports it `natively`. Any other is relaxed, so the language may become wider.
    """
    builder = RuleBuilder()

    def state_rule(state: AnyOrder) -> Expr:
        more = NOTHING
        if unfolded(state) is not NOTHING:
            more = builder.rule(state, lambda: rewrite(unfolded(state)))
        return ex.optional(more) if state.nullable else more

    def expand(expr: Expr) -> Expr | None:
        match expr:
            case ex.Ref():
                return builder.rule(expr, lambda: rewrite(rules[expr.rule]))
            case ex.Escaped():
                return spelled_out(expr.item)
            case ex.Marker():
                return ex.EMPTY
            case ex.Delimited():
                return rewrite(expr.item)
            case AnyOrder() if not tracks(expr):
                return rewrite(relaxed(expr))
            case AnyOrder() if not natively:
                return state_rule(expr)
        return None

    rewrite = rewriter(expand)
    return rewrite(root), builder.finish()
