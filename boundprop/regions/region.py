"""The interface of a set of parameters, and its simplest case."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from boundprop.rounding import round_down, round_up


class Region(ABC):
    """One compact set in R^P for each of N inputs.

    Every tensor attribute is float64 and has a leading axis of N. The set is a product of groups of
    at most `width` parameters: 1 for a box, 2 for discs, P for a ball.

    Attributes:
        lower, upper: N x P. A box that holds the set.
        inscribed: Each group of several lies in the ellipsoid, around 0, whose radii are `upper`.
    """

    lower: Tensor
    upper: Tensor
    width: int = 1
    inscribed: bool = False

    @property
    def size(self) -> int:
        return self.lower.shape[1]

    def __getitem__(self, index: Tensor | slice) -> Self:
        """The sets of some inputs, which may repeat."""
        chosen = copy.copy(self)
        stacked = {k: v for k, v in vars(self).items() if isinstance(v, Tensor | Region)}
        vars(chosen).update({k: v[index] for k, v in stacked.items()})
        return chosen

    def support(self, index: Tensor | slice) -> Self:
        """As much of some inputs' sets as a `Cell` reads."""
        return self[index]

    def grouped(self, terms: Tensor) -> Tensor:
        """The sum over each group: ... x P gives ... x groups."""
        return terms.unflatten(-1, (-1, self.width)).sum(-1)

    def groups(self) -> Tensor:
        """The group of each parameter: P."""
        return torch.arange(self.size, device=self.lower.device) // self.width

    @abstractmethod
    def minima(self, rows: Tensor) -> Tensor:
        """Each group's least inner product: N x K x P rows give N x K x groups, in their dtype.

        Underflow aside, a result is too high by at most gamma(width + 16) times its own size.
        """

    @abstractmethod
    def project(self, points: Tensor) -> Tensor:
        """The nearest members (N x P, float64). They lie in the set exactly."""

    @abstractmethod
    def sample(self, generator: torch.Generator) -> Tensor:
        """One random member for each input: N x P. `generator` is on the CPU."""

    @abstractmethod
    def ascent(self, gradient: Tensor) -> Tensor:
        """The step of steepest ascent whose length is the set's own radius: N x P."""

    def misses(self, lower: Tensor, upper: Tensor) -> Tensor:
        """N booleans, true only where the box surely holds no member."""
        return ((lower > self.upper) | (upper < self.lower) | (lower > upper)).any(1)

    def representable(self, members: Tensor, dtype: torch.dtype) -> Tensor:
        """Members close to the given ones, which `dtype` can hold where the set allows that."""
        return members


class Hyperbox(Region):
    """lower <= t <= upper.

    Where the true ends are not float64 numbers, `lower` and `upper` are rounded outward, for
    proofs, and `inner` gives them rounded inward, for counterexamples.
    """

    def __init__(
        self, lower: Tensor, upper: Tensor, inner: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self.lower, self.upper = lower, upper
        self.inner_lower, self.inner_upper = inner or (lower, upper)

    def support(self, index: Tensor | slice) -> Self:
        return self  # a cell of a box reads only its size

    def minima(self, rows: Tensor) -> Tensor:
        lower, upper = self.lower[:, None].to(rows), self.upper[:, None].to(rows)
        return torch.minimum(rows * lower, rows * upper)

    def project(self, points: Tensor) -> Tensor:
        return points.clamp(self.inner_lower, self.inner_upper)

    def sample(self, generator: torch.Generator) -> Tensor:
        share = torch.rand(self.lower.shape, generator=generator, device="cpu").to(self.lower)
        return self.project(torch.lerp(self.lower, self.upper, share))

    def ascent(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * (self.upper - self.lower) / 2

    def representable(self, members: Tensor, dtype: torch.dtype) -> Tensor:
        lower, upper = round_up(self.inner_lower, dtype), round_down(self.inner_upper, dtype)
        return torch.where(lower <= upper, members.to(dtype).clamp(lower, upper).double(), members)
