"""What must hold of the outputs: an AND of clauses, each an OR of linear inequalities."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.network import Network
from boundprop.results import Guarantee
from boundprop.rounding import sum_up
from boundprop.specs import checks

MOST_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Clauses:
    """For each of N inputs, C clauses of K rows `weight y + bias > 0`, in float64.

    A short clause repeats one of its rows. Each number is within one rounding of the true one.
    """

    weight: Tensor  # N x C x K x outputs
    bias: Tensor  # N x C x K

    def __getitem__(self, index: Any) -> "Clauses":
        return Clauses(self.weight[index], self.bias[index])

    def with_negations(self) -> "Clauses":
        """These clauses, and then the same with every row negated."""
        return Clauses(*(torch.cat([x, -x], 1) for x in (self.weight, self.bias)))

    def values(self, outputs: Tensor) -> Tensor:
        """Every row's value: N x outputs gives N x C x K."""
        weight = self.weight.to(outputs)
        return (weight * outputs[:, None, None]).sum(-1) + self.bias.to(outputs)

    def margin(self, outputs: Tensor) -> Tensor:
        return self.values(outputs).amax(2).amin(1)


class Property(ABC):
    """A requirement on a network's outputs.

    Attributes:
        ranks: It only compares classes, so it means the same before and after a softmax.
        guarantee: The least that a proof of it must cover.
    """

    ranks: bool = False
    guarantee: Guarantee = "real"

    @abstractmethod
    def clauses(self, labels: Tensor | None, count: int, outputs: int) -> Clauses:
        """The normal form, for `count` inputs of a network with that many outputs."""

    def observed(self, network: Network) -> Network:
        """The network, with whatever else the rows speak of appended to its outputs."""
        return network

    def broken(self, clauses: Clauses, index: int, input: Tensor, output: Tensor) -> bool:
        """Whether a finite `output` breaks the property of input `index`, in exact arithmetic."""
        y = output.tolist()

        def fails(row: list[float], bias: float) -> bool:
            terms = (Fraction(w) * Fraction(v) for w, v in zip(row, y, strict=True) if w)
            return sum(terms, Fraction(bias)) <= 0

        pairs = zip(clauses.weight[index].tolist(), clauses.bias[index].tolist(), strict=True)
        return any(all(map(fails, rows, biases)) for rows, biases in pairs)


class _Ranking(Property):
    """Rows that set the label's output against other classes'."""

    ranks = True

    @abstractmethod
    def rivals(self, labels: Tensor, outputs: int) -> Tensor:
        """The class that each row compares with: N x C x K."""

    def clauses(self, labels: Tensor | None, count: int, outputs: int) -> Clauses:
        if labels is None:
            raise SpecError(f"{type(self).__name__} needs labels")
        if outputs < 2:
            raise SpecError("the network has one output, so it has no classes: give a property")
        check_classes("label", labels, outputs)
        rivals = self.rivals(labels, outputs)[..., None]
        weight = labels.new_zeros((*rivals.shape[:3], outputs), dtype=torch.float64)
        weight.scatter_(3, rivals, -1.0)
        weight.scatter_(3, labels.view(-1, 1, 1, 1).expand_as(rivals), 1.0)
        return Clauses(weight, torch.zeros_like(weight[..., 0]))


def check_classes(name: str, classes: Tensor, outputs: int) -> None:
    for end in classes.aminmax() if len(classes) else ():
        if not 0 <= int(end) < outputs:
            raise SpecError(f"{name} {int(end)} is out of range for {outputs} classes")


@dataclass(frozen=True)
class TopK(_Ranking):
    """The label is among the `k` largest outputs, with no tie for the last place.

    Among any k other classes, one must be below the label. `TopK(1)` is the default property.
    """

    k: int = 1

    def __post_init__(self) -> None:
        checks.whole("k", self.k, 1)

    def rivals(self, labels: Tensor, outputs: int) -> Tensor:
        if self.k >= outputs:
            raise SpecError(f"k = {self.k} must be below the number of classes, {outputs}")
        if math.comb(outputs - 1, self.k) * self.k > MOST_ROWS:
            raise SpecError(f"top-{self.k} of {outputs} classes needs over {MOST_ROWS:,} rows")
        others = labels.new_tensor(list(itertools.combinations(range(outputs - 1), self.k)))
        return others + (others >= labels.view(-1, 1, 1))


@dataclass(frozen=True, eq=False)
class Target(_Ranking):
    """The label's output exceeds that of `target`: one class, or one for each input."""

    target: Any

    def rivals(self, labels: Tensor, outputs: int) -> Tensor:
        target = checks.classes("target", self.target).to(labels.device)
        if len(target) not in (1, len(labels)):
            raise SpecError(f"there are {len(target)} targets for {len(labels)} inputs")
        check_classes("target", target, outputs)
        if (target == labels).any():
            raise SpecError(f"input {int((target == labels).nonzero()[0])}'s target is its label")
        return target.expand_as(labels).reshape(-1, 1, 1)


@dataclass(frozen=True, eq=False)
class Within(Property):
    """Every output is closer than `tolerance` to `values`. Both broadcast to N x outputs."""

    values: Any
    tolerance: Any

    def __post_init__(self) -> None:
        checks.finite("values", self.values)
        checks.non_negative("tolerance", self.tolerance)

    def clauses(self, labels: Tensor | None, count: int, outputs: int) -> Clauses:
        values = checks.finite("values", self.values)
        if outputs == 1 and values.ndim == 1:
            values = values[:, None]
        values = checks.broadcast("values", values, (count, outputs))
        tolerance = checks.finite("tolerance", self.tolerance).to(values)
        tolerance = checks.broadcast("tolerance", tolerance, (count, outputs))
        identity = torch.eye(outputs, dtype=values.dtype, device=values.device)
        weight = torch.cat([identity, -identity])[None, :, None].expand(count, -1, -1, -1)
        bias = torch.cat([sum_up(tolerance, -values), sum_up(tolerance, values)], 1)
        return Clauses(weight, bias[..., None])


@dataclass(frozen=True, eq=False)
class Linear(Property):
    """An AND of ORs. `formula` lists clauses, and a clause lists pairs (w, b): w y + b > 0."""

    formula: Sequence[Sequence[tuple[Any, float]]]

    def __post_init__(self) -> None:
        try:
            pairs = all(len(row) == 2 for clause in self.formula for row in clause)
        except TypeError:
            pairs = False
        if not pairs or not all(isinstance(x, Sequence) for x in (self.formula, *self.formula)):
            raise SpecError("formula lists clauses, and a clause lists pairs [weights, bias]")
        if not self.formula or not all(self.formula):
            raise SpecError("a linear property needs at least one row in each of its clauses")

    def clauses(self, labels: Tensor | None, count: int, outputs: int) -> Clauses:
        longest = max(map(len, self.formula))
        rows = [clause[min(k, len(clause) - 1)] for clause in self.formula for k in range(longest)]
        weights = [checks.finite("a row's weights", w).flatten().cpu() for w, _ in rows]
        for weight in weights:
            if len(weight) != outputs:
                raise SpecError(f"a row has {len(weight)} weights for {outputs} outputs")
        bias = checks.finite("a row's bias", [b for _, b in rows]).view(1, -1, longest)
        weight = torch.stack(weights).view(1, -1, longest, outputs)
        return Clauses(weight.expand(count, -1, -1, -1), bias.expand(count, -1, -1))
