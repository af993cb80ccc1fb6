"""The JSON spellings of a set of numbers."""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.digits import COUNTED_DIGIT
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.notation import Inexpressible
from endstop.grammar_cache.lowering.digit_runs import ZEROS, Multiples, decimals, places_of
from endstop.grammar_cache.schema.forms import Bound, Numbers, Values, intersect, is_number

_TINIEST = Fraction(1, 10**323)
_LONG = Fraction(10**20)
_ANY_EXPONENT = ex.cat(ex.one_of("eE"), ex.optional(ex.one_of("+-")), ex.repeat(COUNTED_DIGIT, 1))
_UNBOUNDED = ex.cat(decimals(Fraction(0), None), ex.optional(_ANY_EXPONENT))
_ZERO_WITH_EXPONENT = ex.cat(decimals(Fraction(0), Fraction(0)), _ANY_EXPONENT)

_SHIFTS = range(-2, 3)
"""The decimal exponents that a mantissa may have, from 0.05e2 to 500e-2. Each grows the grammar."""
_STEPPED_PLACES = 6
"""Under `multipleOf`, a mantissa has at most this many decimals, not counting trailing zeros."""


def literals(form: Values) -> Expr:
    """The values, with each number in all its spellings."""
    numbers = (t for t in form.texts if is_number(t) and ("." in t or not form.integer))
    bounds = ((Fraction(text), 0) for text in sorted(numbers))
    return ex.alt(ex.words(form.texts), *(numerals(Numbers(each, each)) for each in bounds))


def numerals(form: Numbers) -> Expr:
    """Ignores `avoided_steps`. Raises `Inexpressible` if the step needs too many states."""
    holes = sorted(form.holes)
    lows = [form.low, *(max((hole, 1), form.low or (hole, 1)) for hole in holes)]
    highs = [*(min((hole, -1), form.high or (hole, -1)) for hole in holes), form.high]
    spans = (replace(form, low=low, high=high) for low, high in zip(lows, highs, strict=True))
    return ex.alt(*map(_signed, spans))


def loosened_numerals(form: Numbers) -> Expr:
    """For a step that needs too many states. The step then holds only below 10**20, if at all."""

    def within(form: Numbers, low: Bound | None, high: Bound | None) -> Expr:
        part = intersect(form, Numbers(low, high))
        assert isinstance(part, Numbers)
        return numerals(part)

    stepless = replace(form, step=Fraction(1) if form.integer else None)
    try:
        short = within(form, (-_LONG, 1), (_LONG, -1))
    except Inexpressible:
        return numerals(stepless)
    return ex.alt(within(stepless, None, (-_LONG, 0)), short, within(stepless, (_LONG, 0), None))


def _signed(form: Numbers) -> Expr:
    low, high = _limit(form.low, form, 1), _limit(form.high, form, -1)
    negative = _unsigned(form, high and -high, low and -low, zero=not form.integer)
    return ex.alt(_unsigned(form, low, high, zero=True), ex.cat(ex.text("-"), negative))


def _limit(bound: Bound | None, form: Numbers, inward: int) -> Fraction | None:
    """An inclusive bound that holds even after a reader rounds the number to a double."""
    if bound is None:
        return None
    value, exclusive = bound
    if form.integer:
        return Fraction(
            inward * (math.floor(inward * value) + 1 if exclusive else math.ceil(inward * value))
        )
    if abs(value) > sys.float_info.max:
        return value + exclusive
    if not value:
        return exclusive * _TINIEST
    rounded = Fraction(repr(float(value)))
    if exclusive or (rounded - value) * inward < 0:
        return Fraction(repr(math.nextafter(value, inward * math.inf)))
    return value if form.low == form.high else rounded


def _unsigned(form: Numbers, low: Fraction | None, high: Fraction | None, zero: bool) -> Expr:
    low = max(low or Fraction(0), Fraction(0))
    if high is not None and high < low:
        return NOTHING
    if not (low or form.step or high is not None):
        return _UNBOUNDED
    if step := form.step:
        scale = 10 ** (places := places_of(step))
        first = max(math.ceil(low * scale), 0 if zero else 1)
        last = None if high is None else math.floor(high * scale)
        plain = Multiples(places, int(step * scale), form.integer).between(first, last)
    else:
        plain = decimals(low, high)
    if form.integer:
        return plain
    return ex.alt(plain, *_scientific(step, low, high), NOTHING if low else _ZERO_WITH_EXPONENT)


def _scientific(step: Fraction | None, low: Fraction, high: Fraction | None) -> Iterator[Expr]:
    """Positive numbers with an exponent. Decades with the same mantissas share one expression."""
    low = max(low, step or _TINIEST)
    if high is not None and high < low:
        return
    first, last = _decade(low), None if high is None else _decade(high)
    settled = _settled_decade(step) if step else first
    starts = {*range(first, max(first + 1, settled) + 1), *(() if last is None else (last,))}
    decades = sorted(each for each in starts if last is None or each <= last)
    speller = lru_cache(lambda modulus: Multiples(_STEPPED_PLACES, modulus, integer=False))

    def mantissas(shift: int, decade: int) -> Expr:
        unit, floor = Fraction(10) ** (decade - shift), Fraction(10) ** shift
        least = max(low / unit, floor)
        greatest = high / unit if high is not None and decade == last else None
        if not step:
            return decimals(least, greatest) if greatest else decimals(least, 10 * floor, False)
        scale = 10**_STEPPED_PLACES
        most = math.floor(greatest * scale) if greatest else 10 * scale - 1
        digits = speller((step / unit * scale).numerator)
        return digits.run(_STEPPED_PLACES + 1, math.ceil(least * scale), most, 0)

    for shift in (0,) if step else _SHIFTS:
        spans: dict[Expr, tuple[int, int | None]] = {}
        for decade, end in zip(decades, [*(each - 1 for each in decades[1:]), last], strict=True):
            mantissa = mantissas(shift, decade)
            start = spans.get(mantissa, (decade - shift,))[0]
            spans[mantissa] = start, None if end is None else end - shift
        yield from (ex.cat(mantissa, _exponents(*span)) for mantissa, span in spans.items())


def _settled_decade(step: Fraction) -> int:
    """The decade from which a further power of ten makes no more mantissas into multiples."""
    places = places_of(step)
    return _STEPPED_PLACES - places + int(step * 10**places).bit_length()


def _decade(value: Fraction) -> int:
    """The floor of the base-10 logarithm."""
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (value < Fraction(10) ** guess)


@lru_cache(maxsize=256)
def _exponents(least: int, most: int | None) -> Expr:
    above = Multiples().between(max(least, 0), most)
    below = Multiples().between(0 if most is None else max(-most, 0), -least)
    positive = ex.cat(ex.optional(ex.text("+")), ZEROS, above)
    return ex.cat(ex.one_of("eE"), ex.alt(positive, ex.cat(ex.text("-"), ZEROS, below)))
