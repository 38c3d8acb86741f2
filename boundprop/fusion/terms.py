"""Symbolic numbers, which record what an elementwise formula does, and its derivative.

A `Term` answers to the same names as a tensor, with torch's rules for dtypes and for NaN. Each name
comes down to a few primitives, and each primitive is one IEEE operation.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partialmethod, reduce
from typing import Any, NamedTuple, TypeAlias

import torch

Operand: TypeAlias = "Term | float"


@dataclass(frozen=True, eq=False)
class Term:
    """A primitive applied to earlier terms.

    Attributes:
        value: An input's position, or a constant's number.
        weak: It is a Python float, which takes the dtype of any tensor that it meets.
    """

    primitive: str
    operands: tuple["Term", ...]
    dtype: torch.dtype
    value: Any = None
    weak: bool = False

    fusable = False  # a formula that is given terms is part of a larger one

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.where:
            return _where(*args)
        return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})

    def __bool__(self) -> bool:
        raise TypeError("a fused formula cannot branch on its numbers: use torch.where")

    def _arithmetic(self, primitive: str, other: Operand, swapped: bool = False) -> "Term":
        a, b = _promoted(other, self) if swapped else _promoted(self, other)
        return Term(primitive, (a, b), a.dtype, weak=a.weak)

    def _comparison(self, primitive: str, other: Operand) -> "Term":
        return Term(primitive, _promoted(self, other), torch.bool)

    def _unary(self, primitive: str) -> "Term":
        return Term(primitive, (self,), self.dtype, weak=self.weak)

    __add__ = __radd__ = partialmethod(_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_arithmetic, "multiply")
    __sub__ = partialmethod(_arithmetic, "subtract")
    __rsub__ = partialmethod(_arithmetic, "subtract", swapped=True)
    __truediv__ = partialmethod(_arithmetic, "divide")
    __lt__ = partialmethod(_comparison, "below")
    __le__ = partialmethod(_comparison, "at most")
    __gt__ = partialmethod(_comparison, "above")
    __eq__ = partialmethod(_comparison, "equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = partialmethod(_unary, "negate")
    abs = partialmethod(_unary, "abs")
    round = partialmethod(_unary, "round")
    detach = partialmethod(_unary, "detach")

    def __and__(self, other: "Term") -> "Term":
        return Term("select", (self, other, self), torch.bool)

    def __or__(self, other: "Term") -> "Term":
        return Term("select", (self, self, other), torch.bool)

    def new_zeros(self, _: tuple[()]) -> "Term":
        return _term(0).to(self.dtype)

    def isnan(self) -> "Term":
        return self._comparison("unordered", self)

    def to(self, dtype: torch.dtype) -> "Term":
        if dtype == self.dtype:
            return Term("copy", (self,), dtype) if self.weak else self
        if self.dtype == torch.bool:
            return _where(self, 1.0, 0.0).to(dtype)
        return Term("widen" if dtype == torch.float64 else "narrow", (self,), dtype)

    def maximum(self, other: Operand) -> "Term":
        return _where(_term(other).isnan(), other, _where(self < other, other, self))

    def minimum(self, other: Operand) -> "Term":
        return _where(_term(other).isnan(), other, _where(self > other, other, self))

    clamp_min, clamp_max = maximum, minimum

    def clamp(self, low: Operand, high: Operand) -> "Term":
        return self.maximum(low).minimum(high)

    def relu(self) -> "Term":
        return _where(self <= 0, 0.0, self)

    def sign(self) -> "Term":
        return (self > 0).to(self.dtype) - (self < 0).to(self.dtype)

    def sum(self, axis: int) -> "Sum":
        return Sum(self, axis)


class Sum(NamedTuple):
    """A term summed along one axis. Nothing more can be done with it inside the formula."""

    term: Term
    axis: int | None


def _term(x: Operand) -> Term:
    return x if isinstance(x, Term) else Term("constant", (), torch.float64, float(x), weak=True)


def _promoted(*operands: Operand) -> tuple[Term, ...]:
    terms = tuple(map(_term, operands))
    dtypes = [term.dtype for term in terms if not term.weak]
    return (
        tuple(term.to(reduce(torch.promote_types, dtypes)) for term in terms) if dtypes else terms
    )


def _where(condition: Term, yes: Operand, no: Operand) -> Term:
    yes, no = _promoted(yes, no)
    return Term("select", (condition, yes, no), yes.dtype, weak=yes.weak)


def in_order(results: Iterable[Term]) -> list[Term]:
    """Every term that the results need, each after its operands."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for operand in term.operands:
                visit(operand)
            seen[term] = None

    for result in results:
        visit(result)
    return list(seen)


# The gradient of each operand, given the gradient g of the result y. None stands for zero.
_CHAIN_RULE: dict[str, Callable[..., tuple[Term | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * (y / b)),
    "negate": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.sign(),),
    "select": lambda g, y, c, a, b: (None, _where(c, g, 0.0), _where(c, 0.0, g)),
    "widen": lambda g, y, a: (g.to(a.dtype),),
    "narrow": lambda g, y, a: (g.to(a.dtype),),
}


def gradients(seeds: list[tuple[Term, Term]], inputs: list[Term]) -> list[Term]:
    """The gradient at each input, from pairs of a result and its own gradient."""
    found: dict[Term, Term] = {}

    def collect(term: Term, gradient: Term | None) -> None:
        if gradient is not None:
            found[term] = found[term] + gradient if term in found else gradient

    for result, seed in seeds:
        collect(result, seed)
    for term in reversed(in_order(result for result, _ in seeds)):
        if term in found and term.primitive in _CHAIN_RULE:
            shares = _CHAIN_RULE[term.primitive](found[term], term, *term.operands)
            for operand, share in zip(term.operands, shares, strict=True):
                collect(operand, share)
    return [found.get(term, term.new_zeros(())) for term in inputs]
