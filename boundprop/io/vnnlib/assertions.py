"""From the terms of an assertion to a formula, with every negation pushed into its comparisons."""

import itertools
from fractions import Fraction

from boundprop.errors import FormatError
from boundprop.io.vnnlib import float32
from boundprop.io.vnnlib.declarations import Declarations
from boundprop.io.vnnlib.formula import And, End, Formula, Or, Row, Sum
from boundprop.io.vnnlib.syntax import Term, number, shown

MAX_BITS = 2**13

_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "==": "!=", "!=": "=="}
_SPELLINGS = {"=": "==", "distinct": "!="} | {name: name for name in _OPPOSITE}


def formula(term: Term, names: Declarations, negated: bool = False) -> Formula:
    match term:
        case [str(word), left, right] if word in _SPELLINGS:
            relation = _OPPOSITE[_SPELLINGS[word]] if negated else _SPELLINGS[word]
            return _comparison(relation, left, right, names)
        case [("<=" | "<" | ">=" | ">" | "=") as word, _, _, _, *_]:
            links = ([word, *pair] for pair in itertools.pairwise(term[1:]))
            return formula(["and", *links], names, negated)
        case [("and" | "or") as word, _, *_]:
            parts = [formula(part, names, negated) for part in term[1:]]
            return And(parts) if (word == "and") != negated else Or(parts)
        case ["not", part]:
            return formula(part, names, not negated)
        case ["=>", premise, conclusion]:
            parts = [formula(premise, names, not negated), formula(conclusion, names, negated)]
            return And(parts) if negated else Or(parts)
    raise FormatError(f"{shown(term)} is not a comparison, or an and, or or not of comparisons")


def _comparison(relation: str, left: Term, right: Term, names: Declarations) -> Formula:
    if relation == "==":
        return And([_below(left, right, False, names), _below(right, left, False, names)])
    if relation == "!=":
        return Or([_below(left, right, True, names), _below(right, left, True, names)])
    low, high = (left, right) if relation[0] == "<" else (right, left)
    return _below(low, high, "=" not in relation, names)


def _below(low: Term, high: Term, strict: bool, names: Declarations) -> End | Row:
    if end := _end(low, high, True, strict, names) or _end(high, low, False, strict, names):
        return end
    if names.float32:
        low, high = float32.folded(low), float32.folded(high)
    difference = _sum(["-", low, high], names)
    if names.float32 and (isinstance(low, list) or isinstance(high, list)):
        return float32.Computed(low, high, strict, names).row(difference)
    row = Row.of(difference, strict)
    if len(row.terms) == 1 and row.terms[0][0] >= 0:
        variable, coefficient = row.terms[0]
        return End(variable, coefficient > 0, -row.constant / coefficient, strict)
    return row


def _end(name: Term, limit: Term, upper: bool, strict: bool, names: Declarations) -> End | None:
    """An input against a numeral, which is nearly all of a large file, with no arithmetic."""
    if not (isinstance(name, str) and isinstance(limit, str)):
        return None
    variable = names.variable(name)
    if variable is None or variable < 0 or (written := number(limit)) is None:
        return None
    if not names.float32:
        return End(variable, upper, written, strict)
    value = float32.rounded(written)
    return End(variable, upper, value, strict, value > written if upper else value < written)


def _sum(term: Term, names: Declarations) -> Sum:
    match term:
        case str(word):
            if (value := number(word)) is not None:
                return {None: Fraction(value)}
            if (variable := names.variable(word)) is not None:
                return {variable: Fraction(1)}
            raise FormatError(f"{shown(word)} is neither a number nor a declared variable")
        case ["-", operand]:
            return _scaled(_sum(operand, names), Fraction(-1))
        case [("+" | "-") as word, first, *others]:
            total = _sum(first, names)
            for other in others:
                for key, c in _sum(other, names).items():
                    total[key] = _limited(total.get(key, 0) + (c if word == "+" else -c))
            return total
        case ["*", _, *_]:
            factors = [_sum(factor, names) for factor in term[1:]]
            *constants, last = sorted(factors, key=_varies)
            return _scaled(last, _product(constants, term))
        case ["/", first, _, *_]:
            divisor = _product([_sum(factor, names) for factor in term[2:]], term)
            if not divisor:
                raise FormatError(f"{shown(term)} divides by zero")
            return _scaled(_sum(first, names), 1 / divisor)
    raise FormatError(f"{shown(term)} is not a sum, difference, product or quotient")


def _varies(total: Sum) -> bool:
    return any(key is not None for key in total)


def _product(factors: list[Sum], term: Term) -> Fraction:
    product = Fraction(1)
    for factor in factors:
        if _varies(factor):
            raise FormatError(f"{shown(term)} is not linear")
        product = _limited(product * factor[None])
    return product


def _scaled(total: Sum, factor: Fraction) -> Sum:
    return {key: _limited(c * factor) for key, c in total.items()}


def _limited(value: Fraction) -> Fraction:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > MAX_BITS:
        raise FormatError(f"arithmetic on constants is past the limit of {MAX_BITS} bits")
    return value
