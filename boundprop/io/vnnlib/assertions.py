"""From the terms of an assertion to a formula, with every negation pushed into its comparisons."""

import itertools
from fractions import Fraction

from boundprop.errors import FormatError
from boundprop.io.vnnlib.declarations import Declarations
from boundprop.io.vnnlib.formula import And, End, Formula, Or, Row
from boundprop.io.vnnlib.syntax import Term, number, shown

MAX_BITS = 2**13

# A linear expression: each variable's coefficient, and the constant under None.
Sum = dict[int | None, Fraction]

_OPPOSITE = {"<=": ">", "<": ">=", ">=": "<", ">": "<=", "==": "!=", "!=": "=="}
_SPELLINGS = {"=": "==", "distinct": "!="} | {name: name for name in _OPPOSITE}


def formula(term: Term, names: Declarations, negated: bool = False) -> Formula:
    match term:
        case [str(word), left, right] if word in _SPELLINGS:
            relation = _OPPOSITE[_SPELLINGS[word]] if negated else _SPELLINGS[word]
            return _end(relation, left, right, names) or _comparison(relation, left, right, names)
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


def _end(relation: str, left: Term, right: Term, names: Declarations) -> End | None:
    """An input against a numeral, which is nearly all of a large file, with no arithmetic."""
    if isinstance(left, str) and isinstance(right, str) and relation[0] in "<>":
        variable = names.variable(left)
        if variable is not None and variable >= 0 and (value := number(right)) is not None:
            return End(variable, relation[0] == "<", value, "=" not in relation)
    return None


def _comparison(relation: str, left: Term, right: Term, names: Declarations) -> Formula:
    difference = _sum(["-", left, right], names)
    strict = relation in ("<", ">", "!=")
    if relation[0] == "<":
        return _at_most_zero(difference, strict)
    reverse = _at_most_zero(_scaled(difference, Fraction(-1)), strict)
    if relation[0] == ">":
        return reverse
    return (Or if strict else And)([_at_most_zero(difference, strict), reverse])


def _at_most_zero(total: Sum, strict: bool) -> End | Row:
    constant = total.get(None, Fraction(0))
    terms = tuple(sorted((v, c) for v, c in total.items() if v is not None and c))
    if len(terms) == 1 and terms[0][0] >= 0:
        variable, coefficient = terms[0]
        return End(variable, coefficient > 0, -constant / coefficient, strict)
    return Row(terms, constant, strict)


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
