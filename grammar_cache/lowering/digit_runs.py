"""Regular expressions for unsigned decimals with no exponent: ranges, and multiples of a step."""

import itertools
import math
from collections import defaultdict
from fractions import Fraction
from functools import lru_cache

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.digits import (
    COUNTED_DIGIT,
    COUNTED_ZERO,
    DIGIT,
    MAX_DIGITS,
    counted,
)
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr
from endstop.grammar_cache.language.notation import Inexpressible

MAX_STATES = 6000
_MAX_STATES_WHEN_LONG = 400
"""xgrammar's memory grows with the square of a long chain of states."""
_MAX_LOOPED = 9
"""The expression for a loop over more remainders than this is too large."""
ZEROS, DIGITS = ex.repeat(COUNTED_ZERO), ex.repeat(COUNTED_DIGIT)
POINT = ex.text(".")
_POINT_ZEROS = ex.cat(POINT, COUNTED_ZERO, ZEROS)
_NONZERO = ex.one_of("123456789")
_SPARE_DIGITS = 20
"""If a bound's length is this close to `MAX_DIGITS`, the digits that it needs aren't counted."""
_ABOVE_ZERO, _BELOW_ONE = "+", "-"
"""Sentinels for the remaining digits of an exclusive bound: just over 0, and just under 1."""


def places_of(value: Fraction) -> int:
    return next(places for places in itertools.count() if 10**places % value.denominator == 0)


def decimals(low: Fraction, high: Fraction | None, inclusive: bool = True) -> Expr:
    """The numbers from `low` to `high`. A `high` that isn't `inclusive` is a power of ten."""
    least, near = _digits_after_point(low), Fraction(1, 10**MAX_DIGITS)
    # The digit limit stops a reply before it gets this near zero, so the bound is just "over 0".
    if 0 < low < near and (high is None or high > near * 10**_SPARE_DIGITS):
        least = _ABOVE_ZERO
    first, last, most = int(low), None, None
    high = None if _is_out_of_reach(low, high) else high
    if high is not None and inclusive:
        last, most = int(high), _digits_after_point(high)
    elif high is not None:
        last, most = math.ceil(high) - 1, "0" * places_of(high) + _BELOW_ONE
    if first == last:
        return ex.cat(ex.text(str(first)), _fraction(least, most))
    options = [ex.cat(ex.text(str(first)), _fraction(least, None))] if least else []
    if last is not None and inclusive:
        options.append(ex.cat(ex.text(str(last)), _fraction("", most)))
        last -= 1
    between = Multiples().between(first + bool(least), last)
    return ex.alt(*options, ex.cat(between, _fraction("", None)))


def _is_out_of_reach(low: Fraction | int, high: Fraction | int | None) -> bool:
    """An upper bound needs no states if a reply is cut off before it can get there."""
    return bool(high and high >= 10**MAX_DIGITS and low < 10 ** (MAX_DIGITS - _SPARE_DIGITS - 1))


def _digits_after_point(value: Fraction) -> str:
    places = places_of(value)
    return str(int(value % 1 * 10**places)).zfill(places).rstrip("0")


def _fraction(least: str, most: str | None) -> Expr:
    fraction = ex.cat(POINT, _after_point(least, most))
    return fraction if least else ex.optional(fraction)


@lru_cache(maxsize=1024)
def _after_point(least: str, most: str | None) -> Expr:
    """The digits of a fraction from 0.`least` to 0.`most`. If `most` is None, there is no limit."""
    most = None if most == _BELOW_ONE else most
    if least == _ABOVE_ZERO and not most:
        return ex.cat(ZEROS, _NONZERO, DIGITS) if most is None else NOTHING
    if not (least or most):
        return ex.repeat(COUNTED_DIGIT if most is None else COUNTED_ZERO, 1)
    low, low_rest = (0, least) if least in ("", _ABOVE_ZERO) else (int(least[0]), least[1:])
    high, high_rest = (9, None) if most is None else (int(most[:1] or 0), most[1:])
    rests = {}
    for digit in range(low, high + 1):
        floor, ceiling = low_rest if digit == low else "", high_rest if digit == high else None
        if floor or ceiling:
            rests[digit] = ex.repeat(_after_point(floor, ceiling), 1 if floor else 0, 1)
        else:
            rests[digit] = DIGITS if ceiling is None else ZEROS
    return _by_first_digit(rests)


def _by_first_digit(rests: dict[int, Expr]) -> Expr:
    leading: dict[Expr, str] = defaultdict(str)
    for digit, rest in rests.items():
        leading[rest] += str(digit)
    return ex.alt(*(ex.cat(ex.one_of(digits), rest) for rest, digits in leading.items()))


def _looped(ends: list[Expr]) -> list[Expr]:
    """For each remainder, any further digits followed by the `ends` entry of the new remainder.

    This solves the equations of the remainders' automaton by Arden's rule.
    """
    size = len(ends)
    rows = []
    for remainder, end in enumerate(ends):
        row = [NOTHING] * size + [end]
        for after in range(size):
            digits = "".join(str(d) for d in range(10) if (10 * remainder + d) % size == after)
            row[after] = counted(digits)
        rows.append(row)
    for index, row in enumerate(rows):
        loop, row[index] = ex.repeat(row[index]), NOTHING
        row[:] = (ex.cat(loop, each) for each in row)
        for other in rows:
            inward, other[index] = other[index], NOTHING
            other[:] = (ex.alt(a, ex.cat(inward, b)) for a, b in zip(other, row, strict=True))
    return [row[-1] for row in rows]


class Multiples:
    """Matches the multiples of `modulus`, with a decimal point before their last `places` digits.

    The methods take integers that are scaled by 10**places. They raise `Inexpressible` if the
    result needs too many states.
    """

    def __init__(self, places: int = 0, modulus: int = 1, integer: bool = True) -> None:
        self._places, self._modulus, self._integer = places, modulus, integer
        self._known: dict[tuple[int, int, int, int], Expr] = {}

    def between(self, first: int, last: int | None) -> Expr:
        places, scale = self._places, 10**self._places
        shortest = len(str(first // scale))
        if last and _is_out_of_reach(first // scale, last // scale):
            last = None
        # The digits before the last `ending` ones matter only by their remainder modulo the cycle.
        ending = next(n for n in itertools.count() if math.gcd(self._cycle(n), 10) == 1)
        ceiling = 10 ** (max(shortest, ending) + 1) * scale - 1 if last is None else last
        options = [ex.cat(ex.text("0"), self.after_point(first, min(ceiling, scale - 1), 0))]
        whole = []
        for length in range(shortest, len(str(ceiling // scale)) + 1):
            smallest, largest = 10 ** (length - 1) * scale, 10**length * scale - 1
            if length > ending and first <= smallest and largest <= ceiling:
                whole.append(length - ending)
            else:
                low, high = max(first, smallest), min(ceiling, largest)
                options.append(self.run(length + places, low, high, 0))
        if whole:
            options.append(self._of_lengths(whole[0], None if last is None else whole[-1], ending))
        return ex.alt(*options)

    def run(self, count: int, low: int, high: int, residue: int) -> Expr:
        """The strings of `count` digits from `low` to `high` that are `residue` mod `modulus`."""
        if low + (residue - low) % self._modulus > high:
            return NOTHING
        key = (count, low, high, residue)
        if key not in self._known:
            if len(self._known) > MAX_STATES:
                raise Inexpressible
            self._known[key] = self._spell(*key)
        return self._known[key]

    def after_point(self, low: int, high: int, residue: int) -> Expr:
        digits = self.run(self._places, low, high, residue)
        if self._integer or digits is NOTHING:
            return digits
        fraction = ex.cat(POINT, digits) if self._places else _POINT_ZEROS
        return ex.optional(fraction) if low == residue == 0 else fraction

    def _cycle(self, ending: int) -> int:
        return self._modulus // math.gcd(self._modulus, 10 ** (ending + self._places))

    def _of_lengths(self, least: int, most: int | None, ending: int) -> Expr:
        """All the multiples that have from `least` to `most` digits before the `ending` ones."""
        count, cycle = ending + self._places, self._cycle(ending)
        # The digits that a long lower bound needs are never cut off.
        own = least + _SPARE_DIGITS if least >= MAX_DIGITS - _SPARE_DIGITS else least
        length = own if most is None else most
        limit = MAX_STATES if length <= _SPARE_DIGITS else _MAX_STATES_WHEN_LONG
        if (cycle > 1 and cycle * length > limit) or (most is None and cycle > _MAX_LOOPED):
            raise Inexpressible
        ends = [
            self.run(count, 0, 10**count - 1, residue)
            if ending
            else self.after_point(0, 10**count - 1, residue)
            for residue in (-each * 10**count % self._modulus for each in range(cycle))
        ]
        if cycle == 1 and most is not None:
            return ex.cat(_NONZERO, ex.repeat(DIGIT, least - 1, most - 1), ends[0])
        if cycle == 1:
            free = ex.cat(ex.repeat(DIGIT, length - 1, length - 1), DIGITS)
            return ex.cat(_NONZERO, ex.alt(ex.repeat(DIGIT, least - 1, length - 2), free), ends[0])

        def digit_before(rests: list[Expr], remainder: int, first: int = 0) -> Expr:
            return _by_first_digit(
                {d: rests[(10 * remainder + d) % cycle] for d in range(first, 10)}
            )

        rests = _looped(ends) if most is None else ends
        for written in reversed(range(1, length)):
            rests = [
                ex.alt(end if written >= least else NOTHING, digit_before(rests, remainder))
                for remainder, end in enumerate(ends)
            ]
        return digit_before(rests, 0, first=1)

    def _spell(self, count: int, low: int, high: int, residue: int) -> Expr:
        if not count:
            return EMPTY if self._integer else ZEROS
        unit = 10 ** (count - 1)
        if self._modulus == 1 and low == 0 and high == 10 * unit - 1:
            if count <= self._places:
                return ex.cat(ex.repeat(DIGIT, 1, count), ZEROS)
            whole = count - self._places
            fraction = self.after_point(0, 10**self._places - 1, 0)
            return ex.cat(ex.repeat(DIGIT, whole, whole), fraction)
        rests = {}
        for digit in range(low // unit, high // unit + 1):
            taken = digit * unit
            least, left = max(low - taken, 0), (residue - taken) % self._modulus
            most = min(high - taken, unit - 1)
            if count - 1 == self._places:
                rests[digit] = self.after_point(least, most, left)
            else:
                rests[digit] = self.run(count - 1, least, most, left)
                if count <= self._places and least == left == 0:
                    rests[digit] = ex.alt(rests[digit], EMPTY)
        return _by_first_digit(rests)
