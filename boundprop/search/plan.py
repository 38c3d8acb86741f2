"""A plan: the stages through which a subproblem climbs until one of them proves it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from boundprop.domains import Domain
from boundprop.search.evidence import Evidence
from boundprop.search.frontier import Subproblems


class Splitter(ABC):
    """A way to cover a subproblem with smaller ones."""

    def opening(self, roots: Subproblems, finer: Tensor) -> Subproblems:
        """The subproblems to start from, twice as many as usual for roots marked `finer`."""
        return roots

    def entering(self, roots: Subproblems) -> Subproblems:
        """The same, for those that climb from an earlier stage."""
        return roots

    def narrowed(self, evidence: Evidence, level: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes outside which the parents' margins are proved to be at least `level`."""
        return evidence.parents.lower, evidence.parents.upper

    @abstractmethod
    def divisible(self, evidence: Evidence) -> Tensor:
        """Which parents it can split."""

    @abstractmethod
    def children(self, evidence: Evidence, parents: Subproblems) -> Subproblems:
        """Subproblems that cover the narrowed `parents`, those most likely to fail first."""


@dataclass(frozen=True)
class Stage:
    """Bound with `domain`, and split what stays open. What cannot be split climbs on."""

    domain: Domain
    splitter: Splitter | None = None
