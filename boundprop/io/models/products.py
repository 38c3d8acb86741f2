"""Imports of products. One of two computed values is supported only if it spells an activation.

    x sigmoid(s x)                   = SiLU(s x) / s
    x (1 + erf(s x / sqrt 2))        = 2 GELU(s x) / s,   and likewise for GELU's tanh form
    x clamp(h (s x / 6 + 1/2), 0, h) = h Hardswish(s x) / s

Exporters and users order and group these factors in many ways. So the product is expanded, in exact
arithmetic, into a polynomial in x and one gate, and that is compared. The s takes up the rounding
of the model's constants, and folds into the neighbouring layers.
"""

import math
from collections import defaultdict
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boundprop.io.models.elementwise import Operand, activated, broadcast, scaled, value_first
from boundprop.io.models.graph import Graph, Opaque, Refused, Value, rule
from boundprop.io.models.linear import selected
from boundprop.layers import (
    GELU,
    Activation,
    Add,
    Clamp,
    Hardswish,
    Scale,
    Sigmoid,
    SiLU,
    Softplus,
    Tanh,
)

_PRODUCT = Opaque("mul", "both factors depend on the input")
_ERF = Opaque("erf")
_DEPTH = 10


class _Gate(NamedTuple):
    """A function of a polynomial, which is given as (power, coefficient) pairs."""

    function: Activation | Opaque
    argument: tuple[tuple[int, Fraction], ...]


# The coefficient of each term x^power gate.
_Term = tuple[int, _Gate | None]
_Polynomial = dict[_Term, Fraction]


@rule("mul multiply")
def multiply(input: Operand, other: Operand) -> Value:
    x, y = value_first(input, other)
    if not isinstance(y, Value):
        return scaled(x, y)
    x, y = broadcast(x, y.shape), broadcast(y, x.shape)
    product = x.then(_PRODUCT, y.arranged(x.stored(y.index)))
    for root in x.graph.ancestors(product.node)[-2 : -2 * _DEPTH : -1]:
        if found := _activation(_expanded(x.graph, product.node, root, _DEPTH)):
            layer, inner, outer = found
            return _times(_times(Value(x.graph, root, x.index), inner).then(layer), outer / inner)
    return product


@rule("pow")
def power(input: Operand, exponent: Operand) -> Value:
    if not isinstance(input, Value) or isinstance(exponent, Value):
        raise Refused("the exponent depends on the input")
    degree = input.graph.constant(exponent)
    if degree.numel() > 1 or float(degree) not in (1, 2, 3):
        raise Refused("")
    return input if degree == 1 else multiply(power(input, float(degree) - 1), input)


@rule("erf special_erf")
def erf(input: Value) -> Value:
    return input.settled().then(_ERF)


@rule("gt greater")
def greater(input: Operand, other: Operand) -> Value:
    if not isinstance(input, Value) or input.graph.constant(other).numel() > 1:
        raise Refused("")
    return input.settled().then(Opaque("gt", threshold=float(input.graph.constant(other))))


@rule("where")
def where(condition: Any, input: Any, other: Any) -> Value:
    """A fixed mask, or Softplus as torch exports it: where(b x > t, x, softplus(b x) / b)."""
    if isinstance(input, Tensor) and input.dtype == torch.bool:
        condition, input = input, condition
    if isinstance(condition, Tensor) and condition.dtype == torch.bool:
        return selected(condition, input, other)
    operands = (condition, input, other)
    aligned = all(isinstance(x, Value) and x.index.equal(condition.index) for x in operands)
    if aligned and (layer := _softplus(input.graph, condition.node, input.node, other.node)):
        return activated(input, layer)
    raise Refused("it branches on a value that depends on the input")


def _softplus(graph: Graph, condition: int, x: int, other: int) -> Softplus | None:
    test = graph.opaque.get(condition)
    if test is None or test.threshold is None:
        return None
    tested = _expanded(graph, graph.nodes[condition].inputs[0], x, _DEPTH)
    terms = _expanded(graph, other, x, _DEPTH)
    if set(tested) != {(1, None)} or len(terms) != 1:
        return None
    beta, (((n, gate), c),) = tested[1, None], terms.items()
    if n or gate is None or gate.argument != ((1, beta),) or float(c) != float(1 / beta):
        return None
    smooth = gate.function
    plain = type(smooth) is Softplus and (smooth.beta, smooth.threshold) == (1, math.inf)
    return Softplus(float(beta), test.threshold) if plain else None


def _times(x: Value, factor: float) -> Value:
    exact = x.index.new_ones(()).double() * factor
    return x if factor == 1 else scaled(x, exact, folded=8)


def _expanded(graph: Graph, k: int, root: int, depth: int) -> _Polynomial:
    """Node k in terms of the node `root`, or nothing if it is no such polynomial."""
    if k == root:
        return {(1, None): Fraction(1)}
    layer = graph.opaque.get(k) or graph.nodes[k].layer
    if k < root or not depth or not isinstance(layer, Scale | Add | Activation | Opaque):
        return {}
    parts = [_expanded(graph, i, root, depth - 1) for i in graph.nodes[k].inputs]
    if not all(parts):
        return {}
    terms: list[tuple[_Term, Fraction]] = []
    if isinstance(layer, Scale):
        constants = [c.value for c in (layer.weight, layer.bias) if c is not None]
        if any(c.numel() > 1 for c in constants):
            return {}
        factor, *shift = (Fraction(c.item()) for c in constants)
        terms += [(term, c * factor) for term, c in parts[0].items()]
        terms += [((0, None), c) for c in shift]
    elif isinstance(layer, Add):
        for sign, part in zip(layer.signs, parts, strict=True):
            terms += [(term, sign * c) for term, c in part.items()]
    elif layer is _PRODUCT:
        for (m, gate), c in parts[0].items():
            for (n, other), d in parts[1].items():
                if (gate and other) or m + n > 3:
                    return {}
                terms.append(((m + n, gate or other), c * d))
    elif not any(gate for _, gate in parts[0]):
        argument = tuple(sorted((n, c) for (n, _), c in parts[0].items()))
        terms.append(((0, _Gate(layer, argument)), Fraction(1)))
    return _collected(terms)


def _collected(terms: list[tuple[_Term, Fraction]]) -> _Polynomial:
    """The sum, or nothing if like terms cancel: the activation's rounding would not cover that."""
    sums: _Polynomial = defaultdict(Fraction)
    for term, c in terms:
        if sums[term] * c < 0:
            return {}
        sums[term] += c
    return {term: c for term, c in sums.items() if c}


def _activation(terms: _Polynomial) -> tuple[Activation, float, float] | None:
    """The f, s and c for which the polynomial is c f(s x) / s, if there are any."""
    gates = [gate for _, gate in terms if gate]
    if len(gates) != 1 or any(n != 1 for n, _ in terms):
        return None
    function, argument = gates[0].function, dict(gates[0].argument)
    c, plain, a = terms[1, gates[0]], terms.get((1, None), 0), float(argument.get(1, 0))
    if not (2**-20 < abs(a) < 2**20 and 2**-20 < abs(c) < 2**20):
        return None
    if type(function) is Sigmoid and not plain and set(argument) == {1}:
        return SiLU(), a, float(c)
    if function is _ERF and plain == c and set(argument) == {1}:
        return GELU("none"), a * math.sqrt(2), 2 * float(c)
    if type(function) is Tanh and plain == c and set(argument) == {1, 3}:
        s = a / math.sqrt(2 / math.pi)
        if math.isclose(argument[3], 0.044715 * a * s * s, rel_tol=2**-22):
            return GELU("tanh"), s, 2 * float(c)
    if type(function) is Clamp and not plain and set(argument) == {0, 1}:
        centred = function.low == 0 < function.high == 2 * argument[0]
        return (Hardswish(), 6 * a / function.high, float(c) * function.high) if centred else None
    return None
