"""Sets of coefficients, as regions of the weights of their waves.

Values for a band are n x planes x d, where n is 1 or N, and there is one plane or one for each
channel. Parameters run over the waves, and within each wave over the planes.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from boundprop.regions import Discs, Hyperbox, L2Ball, Region, Sectors
from boundprop.regions.balls import ratio
from boundprop.regions.planar import ROUNDOFF, Pair, cosines, real_parts
from boundprop.rounding import sum_down, sum_up
from boundprop.specs.frequency.waves import CosineWaves, FourierWaves, Waves


class Coefficients(ABC):
    """A region of parameters, and the way back from a member to the user's coefficients.

    Attributes:
        total: N bounds on the sum of the moduli of one plane's coefficients, up to rounding.
        gain: What each wave's parameter is multiplied by, if anything.
    """

    region: Region
    total: Tensor
    gain: Tensor | None = None

    def __init__(self, waves: Waves, count: int, planes: int) -> None:
        self.count, self.planes, self.frequencies = count, planes, waves.frequencies

    @abstractmethod
    def values(self, weights: Tensor, index: int) -> Tensor:
        """The coefficient of each of `frequencies`, from planes x d parameters."""

    def describe(self, parameters: Tensor, index: int, name: str) -> dict[str, Any]:
        values = self.values(parameters.double().view(-1, self.planes).T, index)
        return {"frequencies": self.frequencies, name: values.squeeze(0)}

    def _flat(self, values: Tensor) -> Tensor:
        return values.transpose(1, 2).flatten(1).expand(self.count, -1)

    def _box(self, radius: Tensor, inner: Tensor) -> Hyperbox:
        radius, inner = self._flat(radius), self._flat(inner)
        return Hyperbox(-radius, radius, (-inner, inner))

    def _total(self, radii: Tensor, norm: str) -> Tensor:
        total = torch.linalg.vector_norm(radii, 2 if norm == "l2" else 1, 2).amax(1)
        return total.expand(self.count)


class Real(Coefficients):
    """Real coefficients in a box or a ball. `eps` holds the radii rounded up, and down."""

    def __init__(self, waves: CosineWaves, count: int, eps: Pair, norm: str) -> None:
        super().__init__(waves, count, eps[0].shape[1])
        self.region = L2Ball(*map(self._flat, eps)) if norm == "l2" else self._box(*eps)
        self.total = self._total(eps[0], norm)

    def values(self, weights: Tensor, index: int) -> Tensor:
        return weights


class Merged(Coefficients):
    """Complex coefficients in discs, boxes or a ball, each merged with its partner.

    The radii of two discs or boxes add, and two axes of a ball add in squares. A merged coefficient
    is shared out again in proportion to the radii, or to their squares.
    """

    def __init__(self, waves: FourierWaves, count: int, eps: Pair, norm: str) -> None:
        super().__init__(waves, count, eps[0].shape[1])
        self.waves, self.norm, self.eps = waves, norm, eps[1].expand(count, -1, -1)
        self.total = self._total(eps[0], norm) * (2**0.5 if norm == "box" else 1)
        outer, inner = self._partners(eps[0]), self._partners(eps[1])
        if norm == "l2":
            axes = torch.hypot(*outer) * (1 + ROUNDOFF), torch.hypot(*inner) * (1 - ROUNDOFF)
            self.region = L2Ball(*(self._flat(waves.per_wave(axis)) for axis in axes))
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


class Conjugate(Coefficients):
    """A sector for each leading frequency. Its partner, in the band or not, takes the conjugate.

    A frequency that is its own partner acts through its real part. When every phase is 0 the set
    is a box, in which the sines' weights are 0.
    """

    def __init__(self, waves: FourierWaves, count: int, amplitude: Pair, phase: Pair) -> None:
        super().__init__(waves, count, amplitude[0].shape[1])
        self.waves, reals = waves, waves.reals
        self.ends = [end[..., waves.leader].expand(count, -1, -1) for end in (*amplitude, *phase)]
        self.gain = torch.full_like(waves.k, 2, dtype=torch.float64)
        self.gain[:reals] = 1
        self.total = self._total(self.ends[1] * self.gain[: len(waves.leader)], "amplitude")
        leading = waves.frequencies[waves.leader]
        self.places = waves.places(leading), waves.places(-leading)
        mask = waves.mask.flatten().index_fill(0, self.places[1], True)
        self.listed = mask.nonzero()[:, 0]
        self.frequencies = waves.frequencies_of(mask.view(waves.grid))
        self.region = self._region(reals)

    def _region(self, reals: int) -> Region:
        least, most, start, end = (self._flat(end) for end in self.ends)
        if not (start.any() or end.any()):
            sines = torch.zeros_like(least[:, reals * self.planes :])
            return Hyperbox(torch.cat([least, sines], 1), torch.cat([most, sines], 1))
        cut = [ends.tensor_split([reals * self.planes], 1) for ends in (least, most, start, end)]
        real, planar = zip(*cut, strict=True)
        box = real_parts(real[:2], real[2:])
        return Sectors(box, planar[:2], planar[2:]) if planar[0].numel() else box

    def values(self, weights: Tensor, index: int) -> Tensor:
        real, imaginary = self.waves.split(weights)
        reals = slice(self.waves.reals)
        ends = (end[index, :, reals] for end in self.ends)
        imaginary[:, reals] = _completion(real[:, reals], *ends)
        leading = torch.complex(real, imaginary)
        values = leading.new_zeros(self.planes, len(self.listed))
        values[:, torch.searchsorted(self.listed, self.places[1])] = leading.conj().resolve_conj()
        values[:, torch.searchsorted(self.listed, self.places[0])] = leading
        return values


def _completion(real: Tensor, least: Tensor, most: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The imaginary part of the smallest member of a sector that has the given real part."""
    low, high = cosines((start, end))
    amplitude = ratio(real, torch.where(real < 0, low, high)).clamp(least, most)
    height = (amplitude.square() - real.square()).clamp_min(0).sqrt()
    return torch.copysign(height, ((start + end) / 2).sin())
