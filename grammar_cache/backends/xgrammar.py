"""The xgrammar backend. It precomputes masks, so it is slow to compile and quick to run."""

import re
import zlib
from dataclasses import dataclass

import xgrammar
from xgrammar import Grammar

from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import LARK_MARK, Mask, Matcher
from endstop.grammar_cache.gbnf.writer import Gbnf, state_rules
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import free_items
from endstop.grammar_cache.language.expansion import expanded
from endstop.grammar_cache.language.expressions import AnyOrder, Expr, Rules
from endstop.grammar_cache.language.notation import Inexpressible, state_graph

_MAX_FREE_ITEMS = 5  # Every subset of the free items needs a rule.


class XGrammar:
    lexes_greedily = False
    recurses = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spaced = vocabulary.drops_leading_space
        # Special tokens are made empty, so that no grammar allows them. A stop token is named
        # because xgrammar would otherwise guess one from the tokens' text.
        tokens = [b"" if i in vocabulary.special else t for i, t in enumerate(vocabulary.tokens)]
        stop = min(vocabulary.special, default=None)
        self._tokenizer = xgrammar.TokenizerInfo(tokens, stop_token_ids=stop)
        self._compiler = xgrammar.GrammarCompiler(
            self._tokenizer, max_threads=1, cache_enabled=False
        )

    def tracks(self, items: AnyOrder) -> bool:
        return free_items(items) <= _MAX_FREE_ITEMS

    def write(self, root: Expr, rules: Rules) -> str:
        return _Gbnf(*expanded(root, rules, self.tracks)).text

    def compile(self, source: str) -> bytes:
        read = Grammar.from_lark if source.endswith(LARK_MARK) else Grammar.from_ebnf
        try:
            grammar = read(source)
            if self._spaced:
                grammar = Grammar.concat(Grammar.from_ebnf('root ::= " "'), grammar)
            serialised = self._compiler.compile_grammar(grammar).serialize_json().encode()
        except (RuntimeError, ValueError) as error:
            raise Inexpressible(re.sub(r"^\[.*?\] \S+:\d+: ", "", str(error)).strip()) from None
        return zlib.compress(serialised, 1)

    def load(self, source: str, compiled: bytes) -> tuple[Matcher, int]:
        text = zlib.decompress(compiled).decode()
        grammar = xgrammar.CompiledGrammar.deserialize_json(text, self._tokenizer)
        return _Matcher(xgrammar.GrammarMatcher(grammar)), grammar.memory_size_bytes


class _Gbnf(Gbnf):
    def _leaf(self, expr: Expr) -> str | None:
        if isinstance(expr, ex.Lexeme) and expr not in self._machines:
            name = f"t{len(self._machines)}"
            self._state_rules += (found := _lexeme_rules(name, expr))
            self._machines[expr] = f"{name}-0" if found else None
        return self._machines.get(expr) or super()._leaf(expr)


def _lexeme_rules(name: str, lexeme: ex.Lexeme) -> list[tuple[str, str]]:
    """A rule for each state of the lexeme, or none if it is too large and is written inline."""
    try:
        rules = list(state_rules(name, state_graph(lexeme)))
    except Inexpressible:
        if not lexeme.plain:
            raise
        return []
    if lexeme.before is ex.EMPTY:
        return rules
    # Without a lookahead, each token that runs past the lexeme is tried at every mask.
    ahead = state_rules(f"{name}-next", state_graph(lexeme.before))
    return [*((rule, f"({body}) (={name}-next-0)") for rule, body in rules), *ahead]


@dataclass(frozen=True)
class _Matcher:
    inner: xgrammar.GrammarMatcher

    @property
    def complete(self) -> bool:
        return self.inner.is_completed()

    def fill_mask(self, mask: Mask) -> None:
        self.inner.fill_next_token_bitmask(mask)

    def accept(self, token: int) -> bool:
        return self.inner.accept_token(token)

    def fork(self) -> "_Matcher":
        return _Matcher(self.inner.fork())
