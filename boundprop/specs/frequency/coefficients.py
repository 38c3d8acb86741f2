"""Sets of coefficients, as regions of the weights of their waves.

Values for a band are n x planes x d, where n is 1 or N, and there is one plane or one for each
channel. Parameters run over the waves, and within each wave over the planes.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from boundprop.layers import Affine, Gather, Reshape
from boundprop.regions import Discs, Hyperbox, L2Ball, Region
from boundprop.regions.balls import ratio
from boundprop.regions.planar import ROUNDOFF, Pair
from boundprop.rounding import sum_down, sum_up
from boundprop.specs.frequency.waves import CosineWaves, FourierWaves, Waves


class Coefficients(ABC):
    """A region of parameters, and the way back from a member to the user's coefficients.

    Attributes:
        total: N bounds on the sum of the moduli of one plane's coefficients, up to rounding.
    """

    region: Region
    total: Tensor

    def __init__(self, waves: Waves, count: int, planes: int) -> None:
        self.waves, self.frequencies = waves, waves.frequencies
        self.count, self.planes = count, planes

    @abstractmethod
    def values(self, weights: Tensor, index: int) -> Tensor:
        """The coefficient of each of `frequencies`, from planes x d parameters."""

    def lowering(self) -> list[Affine]:
        """Layers from the flat parameters to the planes x d weights of the waves."""
        size = self.region.size
        if self.planes == 1:
            return [Reshape((size,), (1, size))]
        return [Gather((size,), self.waves.counting(size // self.planes, self.planes).T)]

    def describe(self, parameters: Tensor, index: int, name: str) -> dict[str, Any]:
        values = self.values(parameters.double().reshape(-1, self.planes).T, index)
        return {"frequencies": self.frequencies, name: values.squeeze(0)}

    def _flat(self, values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(1).expand(self.count, -1)

    def _box(self, radius: Tensor, inner: Tensor) -> Hyperbox:
        radius, inner = self._flat(radius), self._flat(inner)
        return Hyperbox(-radius, radius, (-inner, inner))

    def _ball(self, radius: Tensor, inner: Tensor) -> L2Ball:
        return L2Ball(self._flat(radius), self._flat(inner))

    def _total(self, radii: Tensor, norm: str) -> Tensor:
        total = torch.linalg.vector_norm(radii, 2 if norm == "l2" else 1, 2).amax(1)
        return total.expand(self.count)


class Real(Coefficients):
    """Real coefficients in a box or a ball. `eps` holds the radii rounded up, and down."""

    def __init__(self, waves: CosineWaves, count: int, eps: Pair, norm: str) -> None:
        super().__init__(waves, count, eps[0].shape[1])
        self.region = self._ball(*eps) if norm == "l2" else self._box(*eps)
        self.total = self._total(eps[0], norm)

    def values(self, weights: Tensor, index: int) -> Tensor:
        return weights


class Merged(Coefficients):
    """Complex coefficients in discs, boxes or a ball, each merged with its partner.

    The radii of two discs or boxes add, and two axes of a ball add in squares. A merged coefficient
    is shared out again in proportion to the radii, or to their squares.
    """

    waves: FourierWaves

    def __init__(self, waves: FourierWaves, count: int, eps: Pair, norm: str) -> None:
        super().__init__(waves, count, eps[0].shape[1])
        self.norm, self.eps = norm, eps[1].expand(count, -1, -1)
        self.total = self._total(eps[0], norm) * (2**0.5 if norm == "box" else 1)
        outer, inner = self._partners(eps[0]), self._partners(eps[1])
        if norm == "l2":
            axes = torch.hypot(*outer) * (1 + ROUNDOFF), torch.hypot(*inner) * (1 - ROUNDOFF)
            self.region = self._ball(*map(waves.per_wave, axes))
            return
        radii, reals = (sum_up(*outer), sum_down(*inner)), waves.reals
        if norm == "box" or len(waves) == reals:
            self.region = self._box(*map(waves.per_wave, radii))
        else:
            box = self._box(*(radius[..., :reals] for radius in radii))
            self.region = Discs(box, *(self._flat(radius[..., reals:]) for radius in radii))

    def values(self, weights: Tensor, index: int) -> Tensor:
        first, second = self._partners(self.eps[index])
        whole = sum_down(first, second)
        if self.norm == "l2":
            whole = torch.hypot(first, second)
            first, second = first * ratio(first, whole), second * ratio(second, whole)
        unit = torch.complex(*(ratio(part, whole) for part in self.waves.split(weights)))
        values = unit.new_zeros(self.planes, len(self.frequencies))
        values[:, self.waves.follower] = unit.conj() * second
        values[:, self.waves.leader] = unit * first
        return values

    def _partners(self, eps: Tensor) -> Pair:
        return eps[..., self.waves.leader], eps[..., self.waves.follower] * self.waves.paired
