"""The JSON spellings of a set of numbers, with a bound on their digits so that they end."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from itertools import groupby

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr
from endstop.grammar_cache.language.notation import Inexpressible
from endstop.grammar_cache.patterns.languages import language_of
from endstop.grammar_cache.schema.forms import Bound, Numbers, Values, is_number

DIGITS = 20
_DOUBLE_DIGITS = 15
_TINIEST = Fraction(1, 10**323)
_MAX_STATES = 6000
_DIGIT = language_of(r"\d")
_EXPONENT = r"[eE][+-]?\d\d?"
_UNBOUNDED = language_of(rf"(0|[1-9]\d{{0,{DIGITS - 1}}})(\.\d{{1,{DIGITS}}})?({_EXPONENT})?")
_ZERO_WITH_EXPONENT = language_of(rf"0(\.0{{1,{DIGITS}}})?{_EXPONENT}")

_SHIFTS = range(-2, 3)
"""Where a mantissa's first digit may be: from 0.05e2 to 500e-2. Each adds to a grammar's size."""
_STEPPED_PLACES = 6
"""The digits after a mantissa's point under `multipleOf`, other than trailing zeros."""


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


def _places(value: Fraction) -> int:
    places = 0
    while (value * 10**places).denominator > 1:
        places += 1
    return places


def _unsigned(form: Numbers, low: Fraction | None, high: Fraction | None, zero: bool) -> Expr:
    low = max(low or Fraction(0), Fraction(0))
    if high is not None and high < low:
        return NOTHING
    if not (low or form.step or high is not None):
        return _UNBOUNDED
    plain = _plain(form, low, high, zero)
    if form.integer:
        return plain
    return ex.alt(
        plain, *_scientific(form.step, low, high), NOTHING if low else _ZERO_WITH_EXPONENT
    )


def _plain(form: Numbers, low: Fraction, high: Fraction | None, zero: bool) -> Expr:
    if form.step:
        places = _places(form.step)
    else:
        places = max(
            DIGITS,
            _places(high) if high is not None and high - low < Fraction(1, 10**DIGITS) else 0,
        )
    scale = 10**places
    modulus = int(form.step * scale) if form.step else 1
    # A longer multiple might not be one after a reader rounds it to a double.
    usual = DIGITS if form.integer or modulus == 1 else _DOUBLE_DIGITS - places
    width = max(usual, len(str(int(low + (form.step or 0)))))
    ceiling = 10**width * scale - 1
    first = max(math.ceil(low * scale), 0 if zero else 1)
    last = ceiling if high is None else min(math.floor(high * scale), ceiling)
    padding = 0 if form.integer else max(DIGITS - places, 0)
    digits = _Digits(places, padding, modulus)

    options = [ex.cat(ex.text("0"), digits.after_point(first, min(last, scale - 1), 0))]
    free = []
    for length in range(1, width + 1):
        smallest, largest = 10 ** (length - 1) * scale, 10**length * scale - 1
        if digits.modulus == 1 and first <= smallest and largest <= last:
            free.append(length - 1)
        else:
            options.append(digits.run(length + places, max(first, smallest), min(last, largest), 0))
    if free:
        fraction = digits.after_point(0, scale - 1, 0)
        options.append(ex.cat(language_of("[1-9]"), ex.repeat(_DIGIT, free[0], free[-1]), fraction))
    return ex.alt(*options)


def _scientific(step: Fraction | None, low: Fraction, high: Fraction | None) -> Iterator[Expr]:
    """Numbers above zero, with an exponent. Decades that allow the same mantissas share them."""
    if high == 0:
        return
    low = max(low, step or _TINIEST)
    usual = low < 10**99 and (high is None or high * 10**99 > 1)
    most = 99 if usual else 305
    first, last = _decade(low), most + 2 if high is None else min(_decade(high), most + 2)
    places = _STEPPED_PLACES if step else DIGITS
    speller = lru_cache(lambda modulus: _Digits(places, DIGITS - places, modulus))

    def mantissas(shift: int, decade: int) -> tuple[int, int, int]:
        """The least, the greatest and their modulus, all scaled to integers."""
        least, greatest = 10 ** (places + shift), 10 ** (places + shift + 1) - 1
        if not step and first < decade < last:
            return least, greatest, 1
        unit = Fraction(10) ** (decade - shift - places)
        greatest = greatest if high is None else min(greatest, math.floor(high / unit))
        return max(least, math.ceil(low / unit)), greatest, (step / unit).numerator if step else 1

    for shift in (0,) if step else _SHIFTS:
        decades = range(max(first, shift - most), min(last, shift + most) + 1)
        for (least, greatest, modulus), group in groupby(decades, partial(mantissas, shift)):
            if shift < 0:
                mantissa = ex.cat(ex.text("0"), speller(modulus).after_point(least, greatest, 0))
            else:
                mantissa = speller(modulus).run(places + shift + 1, least, greatest, 0)
            exponents = [decade - shift for decade in group]
            yield ex.cat(mantissa, _exponents(exponents[0], exponents[-1]))


def _decade(value: Fraction) -> int:
    """The floor of the logarithm."""
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess - (value < Fraction(10) ** guess)


@lru_cache(maxsize=256)
def _exponents(least: int, most: int) -> Expr:
    digits = _Digits(0, 0, 1)

    def between(low: int, high: int) -> Expr:
        widths = (1, 2, 3) if high > 99 else (1, 2)
        return ex.alt(*(digits.run(n, max(low, 0), min(high, 10**n - 1), 0) for n in widths))

    positive = ex.cat(ex.optional(ex.text("+")), between(least, most))
    return ex.cat(ex.one_of("eE"), ex.alt(positive, ex.cat(ex.text("-"), between(-most, -least))))


class _Digits:
    """Spells numbers that are scaled by 10**places to integers, putting the decimal point back."""

    def __init__(self, places: int, padding: int, modulus: int) -> None:
        self.places = places
        self.modulus = modulus
        self._zeros = ex.repeat(ex.text("0"), 0, padding)
        self._point_zeros = ex.cat(ex.text("."), ex.repeat(ex.text("0"), 1, padding))
        self._known: dict[tuple[int, int, int, int], Expr] = {}

    def run(self, count: int, low: int, high: int, residue: int) -> Expr:
        """The strings of `count` digits from `low` to `high` that are `residue` mod `modulus`."""
        if low + (residue - low) % self.modulus > high:
            return NOTHING
        key = (count, low, high, residue)
        if key not in self._known:
            if len(self._known) > _MAX_STATES:
                raise Inexpressible
            self._known[key] = self._spell(*key)
        return self._known[key]

    def after_point(self, low: int, high: int, residue: int) -> Expr:
        digits = self.run(self.places, low, high, residue)
        if digits is NOTHING:
            return NOTHING
        fraction = ex.cat(ex.text("."), digits) if self.places else self._point_zeros
        return ex.optional(fraction) if low == residue == 0 else fraction

    def _spell(self, count: int, low: int, high: int, residue: int) -> Expr:
        if not count:
            return self._zeros
        unit = 10 ** (count - 1)
        if self.modulus == 1 and low == 0 and high == 10 * unit - 1:
            if count <= self.places:
                return ex.cat(ex.repeat(_DIGIT, 1, count), self._zeros)
            whole = count - self.places
            return ex.cat(
                ex.repeat(_DIGIT, whole, whole), self.after_point(0, 10**self.places - 1, 0)
            )
        leading: dict[Expr, str] = defaultdict(str)
        for digit in range(low // unit, high // unit + 1):
            taken = digit * unit
            rest = (
                max(low - taken, 0),
                min(high - taken, unit - 1),
                (residue - taken) % self.modulus,
            )
            if count - 1 == self.places:
                after = self.after_point(*rest)
            else:
                after = self.run(count - 1, *rest)
                if count <= self.places and rest[0] == rest[2] == 0:
                    after = ex.alt(after, EMPTY)
            leading[after] += str(digit)
        return ex.alt(*(ex.cat(ex.one_of(digits), after) for after, digits in leading.items()))
