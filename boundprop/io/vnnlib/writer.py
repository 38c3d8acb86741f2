"""The text of queries and of satisfying assignments. Numbers are written exactly."""

import itertools
from collections.abc import Iterator, Sequence
from decimal import Context, Decimal
from fractions import Fraction

from torch import Tensor

from boundprop.io.vnnlib.declarations import Declared
from boundprop.io.vnnlib.formula import Exact
from boundprop.io.vnnlib.syntax import MAX_DIGITS
from boundprop.specs.properties import Clauses


def numeral(value: Exact | float) -> str:
    """Every digit, and no exponent, which the grammar of version 2 lacks."""
    if isinstance(value, Fraction):
        value = Context(prec=MAX_DIGITS).divide(value.numerator, value.denominator)
    digits = f"{Decimal.from_float(value) if isinstance(value, float) else value:f}"
    return digits if "." in digits else f"{digits}.0"


def query_lines(
    input: Declared, output: Declared, lower: Tensor, upper: Tensor, clauses: Clauses, version: str
) -> Iterator[str]:
    """A query that is satisfiable where, in a flat box, one input's clauses fail."""
    xs, ys = (_entries(tensor, version) for tensor in (input, output))
    if version == "1.0":
        yield from (f"(declare-const {name} Real)" for name in xs + ys)
    else:
        yield f"(vnnlib-version <{version}>)"
        yield "(declare-network N"
        yield f"    (declare-input {_header(input)})"
        yield f"    (declare-output {_header(output)})"
        yield ")"
    for name, low, high in zip(xs, lower.tolist(), upper.tolist(), strict=True):
        yield f"(assert (<= {name} {numeral(high)}))"
        yield f"(assert (>= {name} {numeral(low)}))"
    yield "(assert (or"
    for rows, biases in zip(clauses.weight.tolist(), clauses.bias.tolist(), strict=True):
        failures = (_at_most_zero(*row, ys) for row in zip(rows, biases, strict=True))
        yield f"    (and {' '.join(dict.fromkeys(failures))})"
    yield "))"


def _at_most_zero(weights: list[float], bias: float, names: list[str]) -> str:
    """Plain comparisons wherever they will do, since many readers know nothing else."""
    terms = sorted((w, name) for w, name in zip(weights, names, strict=True) if w)
    match terms:
        case [(-1, rival), (1, label)] if not bias:
            return f"(<= {label} {rival})"
        case [(1, name)]:
            return f"(<= {name} {numeral(-bias)})"
        case [(-1, name)]:
            return f"(>= {name} {numeral(bias)})"
    products = [f"(* {numeral(w)} {name})" for w, name in terms or [(0.0, names[0])]]
    return f"(<= (+ {' '.join(products)} {numeral(bias)}) 0.0)"


def standard_assignment(tensors: Sequence[Declared], values: Sequence[Sequence[Exact]]) -> str:
    """As the solver interface of version 2 prints it."""
    pairs = zip(tensors, values, strict=True)
    return "\n".join(line for t, row in pairs for line in (_header(t), *map(numeral, row)))


def competition_assignment(tensors: Sequence[Declared], values: Sequence[Sequence[Exact]]) -> str:
    """As VNN-COMP wants it for a query of version 1."""
    names = (name for tensor in tensors for name in _entries(tensor, "1.0"))
    pairs = zip(names, itertools.chain(*values), strict=True)
    return "(" + "\n ".join(f"({name} {numeral(value)})" for name, value in pairs) + ")"


def _header(tensor: Declared) -> str:
    return f"{tensor.name} {tensor.element} [{','.join(map(str, tensor.shape))}]"


def _entries(tensor: Declared, version: str) -> list[str]:
    if version == "1.0":
        return [f"{tensor.name}_{k}" for k in range(tensor.size)]
    places = itertools.product(*map(range, tensor.shape))
    return [f"{tensor.name}[{','.join(map(str, place))}]" for place in places]
