"""A query's assertions in exact arithmetic, and their disjunctive normal form.

The assertions describe a counterexample. Variables are numbered: input i is i, output j is ~j.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from boundprop.errors import FormatError

MAX_CASES = 100_000
MAX_COMPARISONS = 2**23

Exact = Decimal | Fraction
# A linear expression: each variable's coefficient, and the constant under None.
Sum = dict[int | None, Fraction]


class End(NamedTuple):
    """One end of an input's range.

    It is `widened` if rounding its numeral to float32 has moved it outward. Counterexamples keep
    off such an end, so that they also meet the numeral as it is written.
    """

    variable: int
    upper: bool
    value: Exact
    strict: bool
    widened: bool = False

    def holds(self, values: Sequence[Exact]) -> bool:
        x = values[self.variable]
        return not self.strict if x == self.value else (x < self.value) == self.upper


class Row(NamedTuple):
    """constant + the sum of coefficient * variable is at most 0, or below 0 if `strict`.

    For a comparison in rounded arithmetic, `judge` says where it holds. The row then only contains
    that set, with the sum of coefficient * |variable| over `slack` in place of 0.
    """

    terms: tuple[tuple[int, Fraction], ...]
    constant: Fraction
    strict: bool
    slack: tuple[tuple[int, Fraction], ...] = ()
    judge: Callable[[Sequence[Exact]], bool] | None = None

    @classmethod
    def of(cls, total: Sum, strict: bool) -> "Row":
        terms = tuple((v, c) for v, c in total.items() if v is not None and c)
        return cls(terms, total.get(None, Fraction(0)), strict)

    def holds(self, values: Sequence[Exact]) -> bool:
        if self.judge:
            return self.judge(values)
        total = sum((c * Fraction(values[v]) for v, c in self.terms), self.constant)
        return total < 0 if self.strict else total <= 0


@dataclass(frozen=True)
class And:
    parts: Sequence["Formula"]

    def holds(self, values: Sequence[Exact]) -> bool:
        return all(part.holds(values) for part in self.parts)


@dataclass(frozen=True)
class Or:
    parts: Sequence["Formula"]

    def holds(self, values: Sequence[Exact]) -> bool:
        return any(part.holds(values) for part in self.parts)


Formula = End | Row | And | Or


class Case(NamedTuple):
    """A conjunction."""

    ends: tuple[End, ...]
    rows: tuple[Row, ...]


def normal_form(formula: Formula) -> tuple[list[End], list[Case]]:
    """The ends that hold throughout, and cases of which one must hold with them."""
    parts = _conjuncts(formula)
    rest = And([part for part in parts if not isinstance(part, End)])
    _size(rest)
    return [part for part in parts if isinstance(part, End)], _cases(rest)


def _conjuncts(formula: Formula) -> list[Formula]:
    flat, pending = list[Formula](), [formula]
    while pending:
        part = pending.pop()
        if isinstance(part, And) or (isinstance(part, Or) and len(part.parts) == 1):
            pending += reversed(part.parts)
        else:
            flat.append(part)
    return flat


def _size(formula: Formula) -> tuple[int, int]:
    """How many cases, and comparisons in all, the normal form has. Refuses too many."""
    if isinstance(formula, End | Row):
        return 1, 1
    cases, comparisons = int(isinstance(formula, And)), 0
    for part in formula.parts:
        n, m = _size(part)
        if isinstance(formula, And):
            cases, comparisons = cases * n, comparisons * n + m * cases
        else:
            cases, comparisons = cases + n, comparisons + m
        if cases > MAX_CASES or comparisons > MAX_COMPARISONS:
            raise FormatError(
                f"its disjunctions multiply out past the limit of {MAX_CASES:,} cases "
                f"or {MAX_COMPARISONS:,} comparisons"
            )
    return cases, comparisons


def _cases(formula: Formula) -> list[Case]:
    if isinstance(formula, Or):
        return [case for part in formula.parts for case in _cases(part)]
    parts = _conjuncts(formula)
    ends = tuple(part for part in parts if isinstance(part, End))
    plain = Case(ends, tuple(part for part in parts if isinstance(part, Row)))
    choices = [[plain], *(_cases(part) for part in parts if isinstance(part, Or))]
    return [
        Case(*(tuple(itertools.chain(*column)) for column in zip(*chosen, strict=True)))
        for chosen in itertools.product(*choices)
    ]


def to_float(value: Exact) -> float:
    """The nearest float64."""
    try:
        nearest = float(value)
    except OverflowError:
        nearest = math.inf
    if math.isinf(nearest):
        raise FormatError("a number is beyond the range of float64")
    return nearest
