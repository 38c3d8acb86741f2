"""What a comparison means in a `float32` query, where numerals and arithmetic are float32 too.

With n operations, a computed side is within gamma(n) M of the exact one, where M is the same term
with every number and variable replaced by its magnitude. So wherever the computed comparison holds,
the exact one holds with that much slack, and a proof rules out this larger set. A counterexample is
judged by the float32 arithmetic itself.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import reduce

import numpy as np
import torch

from boundprop.errors import FormatError
from boundprop.io.vnnlib.declarations import Declarations
from boundprop.io.vnnlib.formula import Exact, Row, Sum
from boundprop.io.vnnlib.syntax import Term, number, shown
from boundprop.rounding import gamma

MAX_FACTORS = 32

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# An operation that underflows errs no more than one whose result has this size.
_UNDERFLOW = 2.0**-102
# A float32 proof holds every variable below 2^100, so sums with these weights cannot overflow.
_LARGEST_WEIGHT, _LARGEST_CONSTANT = 2.0**25, 2.0**125


def rounded(value: Exact | float) -> Decimal:
    wide = float(value)
    exact = Decimal.from_float(wide)
    # An inexact float64 is made odd, or it might be a tie of float32 that the value is not.
    if math.isfinite(wide) and exact != value and wide / math.ulp(wide) % 2 == 0:
        wide = math.nextafter(wide, math.inf if value > exact else -math.inf)
    with np.errstate(over="ignore"):
        nearest = float(np.float32(wide))
    if not math.isfinite(nearest):
        raise FormatError("a number is beyond the range of float32")
    return Decimal.from_float(nearest)


def folded(term: Term) -> Term:
    """The term with each numeral, and each operation on numerals, as its float32 value."""
    if isinstance(term, str):
        return term if (value := number(term)) is None else str(rounded(value))
    if len(term) < 2 or not isinstance(term[0], str) or term[0] not in _OPERATIONS:
        raise FormatError(f"{shown(term)} is not a sum, difference or product")
    if term[0] == "*" and len(term) > 1 + MAX_FACTORS:
        raise FormatError(f"{shown(term)} is past the limit of {MAX_FACTORS} factors")
    operands = [folded(operand) for operand in term[1:]]
    if all(isinstance(word, str) and number(word) is not None for word in operands):
        return str(rounded(_applied(term[0], [np.float32(str(word)) for word in operands])))
    return [term[0], *operands]


@dataclass(frozen=True, eq=False)
class Computed:
    """Whether `left` is below `right`, or equal if that will do, in float32 arithmetic."""

    left: Term
    right: Term
    strict: bool
    names: Declarations

    def __call__(self, values: Sequence[Exact]) -> bool:
        left, right = self._value(self.left, values), self._value(self.right, values)
        return left < right or (left == right and not self.strict)

    def row(self, difference: Sum) -> Row:
        """The row that holds wherever this does, given the exact left - right."""
        size, operations = self._magnitudes(["-", self.left, self.right])
        # Doubling covers the rounding of these float64 magnitudes, and a reordered sum.
        relative = Fraction(2 * min(gamma(operations, torch.float32), 1.0))
        if relative == 2:
            raise FormatError("a float32 comparison has too many operations to bound its rounding")
        slack = {key: relative * Fraction(m) for key, m in size.items()}
        row = Row.of(difference | {None: difference.get(None, 0) - slack[None]}, self.strict)
        return row._replace(slack=Row.of(slack, self.strict).terms, judge=self)

    def _value(self, term: Term, values: Sequence[Exact]) -> float:
        if isinstance(term, list):
            return _applied(term[0], [np.float32(self._value(part, values)) for part in term[1:]])
        return float(term if (v := self.names.variable(term)) is None else values[v])

    def _magnitudes(self, term: Term) -> tuple[dict[int | None, float], int]:
        """M, as the weight of each |variable| and a constant, and the number of operations."""
        if isinstance(term, str):
            variable = self.names.variable(term)
            return {None: abs(float(term))} if variable is None else {variable: 1.0, None: 0.0}, 0
        (total, operations), *others = map(self._magnitudes, term[1:])
        for other, count in others:
            if term[0] == "*":
                factor, total = sorted((total, other), key=len)
                total = {key: m * factor[None] for key, m in total.items()}
                _check_range(total, term)
            else:
                for key, m in other.items():
                    total[key] = total.get(key, 0.0) + m
            total[None] += _UNDERFLOW
            operations += count + 1
        _check_range(total, term)
        return total, operations


def _check_range(size: dict[int | None, float], term: Term) -> None:
    weight = sum(m for key, m in size.items() if key is not None)
    if weight > _LARGEST_WEIGHT or size[None] > _LARGEST_CONSTANT:
        raise FormatError(f"{shown(term)} might overflow in float32: declare the tensors real")


def _applied(word: str, operands: list[np.float32]) -> float:
    """One operation, from left to right. An overflow gives NaN, which satisfies nothing."""
    with np.errstate(all="ignore"):
        negation = word == "-" and len(operands) == 1
        result = float(-operands[0] if negation else reduce(_OPERATIONS[word], operands))
    return result if math.isfinite(result) else math.nan
