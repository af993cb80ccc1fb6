"""The llguidance backend. It builds its automata lazily, so it has no compiled form."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import llguidance

from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import LARK_MARK, GaveUp, Mask, Matcher
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import free_items, stages
from endstop.grammar_cache.language.expansion import expanded
from endstop.grammar_cache.language.expressions import NOTHING, AnyOrder, Expr, Rules
from endstop.grammar_cache.language.notation import Inexpressible, RuleWriter, to_regex
from endstop.grammar_cache.language.traversal import irregular_parts

# With forcing on, a mask would allow only the canonical tokenization of forced text.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
# Our automaton can't take over a Lark grammar, so the library gets far higher limits for one.
_LARK_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=200_000,
    step_lexer_fuel=20_000_000,
    step_max_items=5_000_000,
    max_lexer_states=5_000_000,
    verbose_errors=False,
)
_PARAMETER_BITS = 64
_TOO_LARGE = b"too large"


class _Tokens:
    """A vocabulary in the shape that `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.tokens
        self.special_token_ids = sorted(vocabulary.special)
        self.eos_token_id = self.special_token_ids[0]

    def __call__(self, text: bytes) -> list[int]:
        return []


class LLGuidance:
    lexes_greedily = True
    recurses = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spaced = vocabulary.drops_leading_space
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(vocabulary)))

    def tracks(self, items: AnyOrder) -> bool:
        counted = items.order.least or items.order.most is not None
        return not counted and free_items(items) <= _PARAMETER_BITS

    def write(self, root: Expr, rules: Rules) -> str:
        root, rules = expanded(root, rules, self.tracks, natively=True)
        terminals = RuleWriter("T", _terminal_leaf, root, rules)
        parts = (part for body in rules.values() for part in irregular_parts(body))
        lists = dict.fromkeys(part for part in parts if isinstance(part, AnyOrder))
        names: dict[Expr, str] = {items: f"o{index}" for index, items in enumerate(lists)}

        def leaf(expr: Expr) -> str | None:
            match expr:
                case ex.Ref():
                    return f"r{expr.rule}"
                case ex.Lexeme():
                    return terminals.name(expr.item)
            return _terminal_leaf(expr) or names.get(expr)

        writer = RuleWriter("s", leaf, root, rules)
        lines = list(writer.rules("start"))
        for items in lists:
            lines += _parametric_rules(names[items], items, writer.write)
        lines += [*writer.definitions(), *terminals.definitions()]
        return "".join(f"{name}: {body}\n" for name, body in lines)

    def compile(self, source: str) -> bytes:
        start = self._start(source)
        if source.endswith(LARK_MARK):
            start.compute_bitmask()
            if start.is_error():
                raise Inexpressible(start.get_error().strip()[:400])
        return _TOO_LARGE if start.is_error() else b""

    def load(self, source: str, compiled: bytes) -> tuple[Matcher | None, int]:
        if compiled == _TOO_LARGE:
            return None, 0
        # The library doesn't report its memory, so this is an estimate.
        return _Matcher(self._start(source)), 200_000 + 100 * len(source)

    def _start(self, source: str) -> llguidance.LLMatcher:
        grammars = [{"lark_grammar": f"{source}\n{_OPTIONS}"}]
        if self._spaced:
            grammars = [
                {"lark_grammar": f'{_OPTIONS}start: " " @reply'},
                {"name": "reply", **grammars[0]},
            ]
        limits = _LARK_LIMITS if source.endswith(LARK_MARK) else _LIMITS
        text = json.dumps({"grammars": grammars})
        return llguidance.LLMatcher(self._tokenizer, text, log_level=0, limits=limits)


def _parametric_rules(
    name: str, items: AnyOrder, write: Callable[[Expr], str]
) -> Iterator[tuple[str, str]]:
    """Lark rules for an `AnyOrder`. Their parameter has a bit for each free item, required first.

    In stage N, rule NAMEiN matches from a listed item on, and NAMEaN matches what follows an item.
    """
    order, comma, steps = items.order, write(items.separator), list(stages(items))
    free = sorted(steps[-1][0], key=lambda index: not order.required >> index & 1)
    required = (order.required & ~order.gates).bit_count()
    for stage, (early, gate) in enumerate(steps):
        item, after = f"{name}i{stage}", f"{name}a{stage}"
        has_other = items.other is not NOTHING and (gate is None or order.others_early)
        others = f"({comma} {write(items.other)})* " if has_other else ""
        options = [
            f"{write(items.items[index])} {after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, index in enumerate(free)
            if index in early
        ]
        onward = f"{others}{comma} {item}::_"
        if gate is not None:
            options.append(f"{write(items.items[gate])} {name}a{stage + 1}::_")
        else:
            end = (others or '""') + (f" %if is_ones([0:{required}])" if required else "")
            onward += f" %if not(is_ones([0:{len(free)}])) | {end}"
        yield f"{item}::_", " | ".join(options)
        yield f"{after}::_", onward
        if not stage:
            first = f"({write(items.other)} {comma})* " * has_other + f"{item}::0x0"
            unlisted = f" | {write(items.other)} {others}" * has_other
            yield name, f'{first}{unlisted} | ""' if items.nullable else first


def _terminal_leaf(expr: Expr) -> str | None:
    if isinstance(expr, ex.Text):
        return json.dumps(expr.value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return f"/{to_regex(expr)}/" if isinstance(expr, ex.Chars) else None


@dataclass(frozen=True)
class _Matcher:
    inner: llguidance.LLMatcher

    @property
    def complete(self) -> bool:
        return self.inner.is_accepting()

    def fill_mask(self, mask: Mask) -> None:
        self.inner.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self.inner.is_error():
            raise GaveUp

    def accept(self, token: int) -> bool:
        return self.inner.try_consume_tokens([token]) == 1

    def fork(self) -> "_Matcher":
        return _Matcher(self.inner.deep_copy())
