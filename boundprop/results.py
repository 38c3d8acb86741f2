"""What `verify` returns."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NoReturn

from torch import Tensor

Guarantee = Literal["real", "float32"]


class Status(StrEnum):
    VERIFIED = "verified"
    FALSIFIED = "falsified"
    UNKNOWN = "unknown"


class _NoTruthValue:
    def __bool__(self) -> NoReturn:
        raise TypeError('a verdict has no truth value: test result.status == "verified"')


@dataclass(frozen=True, eq=False)
class Counterexample:
    """A member of the set on which the user's own model broke the property.

    Attributes:
        parameters: By name, in the user's units, such as {"angle": 12.5}.
        input: The perturbed image, in the model's dtype.
        output: What the user's model returned for it.
    """

    parameters: dict[str, Any]
    input: Tensor
    output: Tensor


@dataclass(frozen=True, eq=False)
class Ranges:
    """How the search left the parameters of an input that is not wholly verified.

    `proved`, `broken` and `open` are boxes x parameters x 2, and together cover the whole range.
    A broken box holds a counterexample.
    """

    names: tuple[str, ...]
    proved: Tensor
    broken: Tensor
    open: Tensor


@dataclass(frozen=True, eq=False)
class Result(_NoTruthValue):
    """The verdict on one input.

    Attributes:
        margin: A proved lower bound on the property's margin over the whole set.
        reason: How the verdict was reached or, for an unknown, what might settle it.
        seconds: This input's share of the work.
        misclassified: The unperturbed input already breaks the property.
        boxes: How many subproblems were bounded.
        guarantee: The arithmetic that a proof covers.
        ranges: For a few named parameters, such as an angle, which parts were settled.
    """

    status: Status
    margin: float
    counterexample: Counterexample | None
    reason: str
    seconds: float
    misclassified: bool = False
    boxes: int = 0
    guarantee: Guarantee = "real"
    ranges: Ranges | None = None

    def __repr__(self) -> str:
        return f"Result({self.status}, margin={self.margin:.4g}, reason={self.reason!r})"


class Results(_NoTruthValue, tuple[Result, ...]):
    """One result for each input. It prints as a table of counts and times."""

    def __new__(cls, results: Iterable[Result]) -> "Results":
        return super().__new__(cls, results)

    def counts(self) -> dict[str, int]:
        """The verdicts among correctly classified inputs, and the number of the others."""
        return {name: len(group) for name, group in self._groups().items()}

    def _groups(self) -> dict[str, list[Result]]:
        correct = [result for result in self if not result.misclassified]
        groups = {str(status): [r for r in correct if r.status == status] for status in Status}
        return groups | {"misclassified": [result for result in self if result.misclassified]}

    def __repr__(self) -> str:
        lines = [f"{'':<14}{'inputs':>7}{'mean ms':>11}{'max ms':>11}"]
        for name, group in (self._groups() | {"all": list(self)}).items():
            times = [1000 * result.seconds for result in group]
            spent = f"{statistics.fmean(times):>11.1f}{max(times):>11.1f}" if times else ""
            lines.append(f"{name:<14}{len(group):>7}{spent}")
        return "\n".join(lines)
