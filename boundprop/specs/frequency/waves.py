"""The waves of a band, and the exact layers that add them up.

A band has d real waves. A narrow band is one pixels x d matrix. A wide one is two matrix products,
down the columns and along the rows, over the frequencies in use. A fast transform would escape the
rounding bound. Angles are reduced in integers, so every weight has a small relative error and the
zeros are exact.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from boundprop.layers import Affine, Dense, Gather, Reshape, Scale
from boundprop.specs.frequency.bands import mask_of
from boundprop.specs.perturbation import NARROW

FOLDED = 32  # the roundings in a weight: up to two cosines, good to two ulps, and their factors


def cos_turns(numerator: Tensor, denominator: int) -> Tensor:
    """cos(2 pi numerator / denominator) of integers, as a sine of an angle within pi / 2 of 0."""
    turn = numerator % denominator
    quarters = denominator - 4 * torch.minimum(turn, denominator - turn)
    return (quarters.double() / denominator * (math.pi / 2)).sin()


def sin_turns(numerator: Tensor, denominator: int) -> Tensor:
    return cos_turns(4 * numerator - denominator, 4 * denominator)


def picking(planes: int, size: int, entries: Tensor) -> Affine:
    """The layer that reads the same entries from each of planes x size values."""
    positions = torch.arange(planes * size, device=entries.device).view(planes, size)
    return Gather((planes, size), positions[:, entries])


class Broadcast(Affine):
    """The same 1 x H x W plane in every channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fan_out = self.channels = channels

    def linear(self, *inputs: Tensor) -> Tensor:
        return inputs[0].expand(-1, self.channels, -1, -1)

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows.sum(1, keepdim=True),)


class Waves(ABC):
    """d real waves on an H x W image.

    Attributes:
        mask: The band on its grid.
        frequencies: The (k, l) of the band's entries, row by row.
        k, l, part: For each wave its frequency, and which real part of a coefficient it carries.
        peak: A bound on a wave's values.
    """

    parts: int
    mask: Tensor
    k: Tensor
    l: Tensor  # noqa: E741
    part: Tensor
    peak: float

    def __init__(self, band: Any, size: tuple[int, int], rows: Tensor, columns: Tensor) -> None:
        self.size, self.axes, self.device = size, (rows, columns), rows.device
        self.mask = mask_of(band, rows, columns)
        self.frequencies = self.frequencies_of(self.mask)

    def __len__(self) -> int:
        return len(self.k)

    def frequencies_of(self, mask: Tensor) -> Tensor:
        i, j = mask.nonzero().T
        return torch.stack([self.axes[0][i], self.axes[1][j]], 1)

    @abstractmethod
    def values(self, m: Tensor, n: Tensor) -> Tensor:
        """The waves at the pixels (m, n), both pixels x 1: pixels x d."""

    @abstractmethod
    def factors(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """The two matrices for K and L frequencies: (parts H) x (parts K), and W x (parts L)."""

    def matrix(self, pixels: slice = slice(None)) -> Tensor:
        flat = self.counting(math.prod(self.size))[pixels, None]
        return self.values(flat // self.size[1], flat % self.size[1])

    def synthesis(self, planes: int) -> list[Affine]:
        """Layers from planes x d weights to the planes x H x W sum of the waves."""
        height, width = self.size
        if len(self) <= NARROW:
            flat = Dense(self.matrix(), folded=FOLDED)
            return [flat, Reshape((planes, height * width), (planes, height, width))]
        down, along, slots, grid = self._separated()
        # An empty slot reads any wave, and is then multiplied by 0.
        source = self.counting(math.prod(grid)) % len(self)
        source[slots] = self.counting(len(self))
        used = down.new_zeros(math.prod(grid)).index_fill(0, slots, 1).view(grid)
        return [
            picking(planes, len(self), source.view(grid)),
            Scale(used),
            Dense(down, folded=FOLDED),
            self._swapped(planes, grid[0], height),
            Dense(along, folded=FOLDED),
        ]

    def analysis(self, planes: int) -> list[Affine]:
        """The transpose of `synthesis`: each plane's inner product with each wave."""
        height, width = self.size
        if len(self) <= NARROW:
            flat = Reshape((planes, height, width), (planes, height * width))
            return [flat, Dense(self.matrix().T, folded=FOLDED)]
        down, along, slots, grid = self._separated()
        return [
            Dense(along.T, folded=FOLDED),
            self._swapped(planes, height, grid[0]),
            Dense(down.T, folded=FOLDED),
            Gather((planes, *grid), self.counting(planes, math.prod(grid))[:, slots]),
        ]

    def _separated(self) -> tuple[Tensor, Tensor, Tensor, tuple[int, int]]:
        """The two matrices, and each wave's slot in the L x (parts K) grid that they act on."""
        (rows, i), (columns, j) = (axis.unique(return_inverse=True) for axis in (self.k, self.l))
        slots = (j * self.parts + self.part) * len(rows) + i
        return *self.factors(rows, columns), slots, (len(columns), self.parts * len(rows))

    def _swapped(self, planes: int, outer: int, inner: int) -> Affine:
        """From planes x outer x (parts inner) to planes x inner x (parts outer)."""
        index = self.counting(planes, outer, self.parts, inner).transpose(1, 3).flatten(2)
        return Gather((planes, outer, self.parts * inner), index)

    def counting(self, *shape: int) -> Tensor:
        """The flat positions of a tensor of that shape."""
        return torch.arange(math.prod(shape), device=self.device).view(shape)


class FourierWaves(Waves):
    """The real part of the sum of c[k, l] exp(2 pi i (k m / rH + l n / rW)).

    A frequency and its partner (-k, -l) give the same two waves, with the weights Re and Im of
    c[k, l] + conj(c[-k, -l]). Of the two, the later one on the grid leads. The waves are ordered as
    `regions.planar` orders parameters: the cosines of the frequencies that are their own partners
    and have no sine, then the other cosines, then their negated sines.

    Attributes:
        reals: How many frequencies are their own partners.
        leader, follower: For each merged frequency, its entries in the band. Where `paired` is
            false the two are the same.
    """

    parts, peak = 2, 1.0

    def __init__(
        self, band: Any, size: tuple[int, int], resolution: int, device: torch.device
    ) -> None:
        self.grid = (resolution * size[0], resolution * size[1])
        rows, columns = (torch.arange(n, device=device) - n // 2 for n in self.grid)
        super().__init__(band, size, rows, columns)
        place, opposite = self.places(self.frequencies), self.places(-self.frequencies)
        partner = torch.searchsorted(place, opposite).clamp_max(len(place) - 1)
        present, real = place[partner] == opposite, place == opposite
        leads = ~present | (place > opposite)
        self.reals = int(real.sum())
        self.leader = torch.cat([real.nonzero(), leads.nonzero()])[:, 0]
        self.paired = (present & ~real)[self.leader]
        self.follower = torch.where(self.paired, partner[self.leader], self.leader)
        self.k, self.l = self.frequencies[self.per_wave(self.leader)].T
        self.part = (self.counting(len(self)) >= len(self.leader)).long()

    def places(self, frequencies: Tensor) -> Tensor:
        """Flat positions on the grid, modulo its size."""
        i, j = ((f + n // 2) % n for f, n in zip(frequencies.T, self.grid, strict=True))
        return i * self.grid[1] + j

    def per_wave(self, values: Tensor) -> Tensor:
        """Values for each merged frequency, on the last axis, repeated for its sine."""
        return torch.cat([values, values[..., self.reals :]], -1)

    @property
    def multiplicity(self) -> Tensor:
        """How many of the band's frequencies give each wave."""
        return self.per_wave(1 + self.paired.double())

    def split(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Weights of the waves, as the real and imaginary part for each merged frequency."""
        real, imaginary = weights.tensor_split([len(self.leader)], -1)
        return real, torch.cat([torch.zeros_like(real[..., : self.reals]), imaginary], -1)

    def values(self, m: Tensor, n: Tensor) -> Tensor:
        rows, columns = self.grid
        turn = math.lcm(rows, columns)
        phase = m * (self.k * (turn // rows)) + n * (self.l * (turn // columns))
        return cos_turns(4 * phase + turn * self.part, 4 * turn)

    def factors(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        def circle(axis: int, frequencies: Tensor) -> tuple[Tensor, Tensor]:
            phase = self.counting(self.size[axis], 1) * frequencies
            return cos_turns(phase, self.grid[axis]), sin_turns(phase, self.grid[axis])

        (cos, sin), (cos_along, sin_along) = circle(0, rows), circle(1, columns)
        down = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
        return down, torch.cat([cos_along, -sin_along], 1)


class CosineWaves(Waves):
    """The orthonormal type-II cosine basis, with frequencies counted from 0."""

    parts = 1

    def __init__(self, band: Any, size: tuple[int, int], device: torch.device) -> None:
        rows, columns = (torch.arange(n, device=device) for n in size)
        super().__init__(band, size, rows, columns)
        self.k, self.l = self.frequencies.T
        self.part = torch.zeros_like(self.k)
        self.peak = 2 / math.sqrt(math.prod(size))

    def values(self, m: Tensor, n: Tensor) -> Tensor:
        return _basis(m, self.k, self.size[0]) * _basis(n, self.l, self.size[1])

    def factors(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        height, width = self.size
        m, n = self.counting(height, 1), self.counting(width, 1)
        return _basis(m, rows, height), _basis(n, columns, width)


def _basis(position: Tensor, frequency: Tensor, length: int) -> Tensor:
    weight = ((1 + (frequency > 0)).double() / length).sqrt()
    return weight * cos_turns((2 * position + 1) * frequency, 4 * length)
