"""Coefficients that are given by a range of amplitudes and a range of phases."""

from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.layers import Affine, Scale
from boundprop.regions import Hyperbox, Region, Sectors
from boundprop.regions.balls import ratio
from boundprop.regions.planar import Pair, cosines, real_parts, rectangles
from boundprop.specs import checks
from boundprop.specs.frequency.bands import per_coefficient
from boundprop.specs.frequency.coefficients import Coefficients
from boundprop.specs.frequency.waves import FourierWaves, picking


def polar_box(amplitude: Any, phase: Any) -> tuple[Pair, Pair]:
    """The least box around a sector, rounded outward: (lo, hi) of its real and imaginary part.

    Each argument is a pair (lo, hi) of numbers or arrays. Phases are in radians, and may cross pi.
    """
    return rectangles(*check_sector("amplitude", amplitude, phase))


def check_sector(name: str, amplitude: Any, phase: Any) -> tuple[Pair, Pair]:
    amplitudes = _ends(name, amplitude, "")
    checks.non_negative(name, amplitudes[0])
    return amplitudes, _ends("phase", phase, "; to cross pi, add 2 pi to hi")


def _ends(name: str, value: Any, advice: str) -> Pair:
    """A range's ends, on the CPU: one may be a plain number, and the other a tensor on a GPU."""
    try:
        lo, hi = torch.broadcast_tensors(*(checks.finite(name, end).cpu() for end in value))
    except SpecError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise SpecError(f"{name} must be a pair (lo, hi), not {value!r}") from error
    if (lo > hi).any():
        low, high = (end[lo > hi][0].item() for end in (lo, hi))
        raise SpecError(f"{name} is an empty range: lo = {low!r} exceeds hi = {high!r}{advice}")
    return lo, hi


class Conjugate(Coefficients):
    """A sector for each leading frequency. Its partner, in the band or not, takes the conjugate.

    A frequency that is its own partner acts through its real part. When every phase is 0 the set
    is a box, and the sines have no parameter.

    Attributes:
        gain: For each wave, how many frequencies give it.
    """

    waves: FourierWaves

    def __init__(
        self, waves: FourierWaves, count: int, planes: int, name: str, amplitude: Any, phase: Any
    ) -> None:
        super().__init__(waves, count, planes)
        ranges = zip((name, "phase"), check_sector(name, amplitude, phase), strict=True)
        given = [
            per_coefficient(label, end, waves.mask, count, planes)
            for label, ends in ranges
            for end in ends
        ]
        self.ends = [end[..., waves.leader].expand(count, -1, -1) for end in given]
        self.turns = bool(self.ends[2].any() or self.ends[3].any())
        self.gain = 1 + (waves.counting(len(waves)) >= waves.reals).double()
        self.total = self._total(self.ends[1] * self.gain[: len(waves.leader)], "amplitude")
        self.region = self._region(waves.reals * planes)

        leading = waves.frequencies[waves.leader]
        places = waves.places(leading), waves.places(-leading)
        completed = waves.mask.flatten().index_fill(0, places[1], True)
        self.frequencies = waves.frequencies_of(completed.view(waves.grid))
        self.leader, self.follower = (completed.cumsum(0)[place] - 1 for place in places)

    def _region(self, reals: int) -> Region:
        ends = [self._flat(end) for end in self.ends]
        if not self.turns:
            return Hyperbox(ends[0], ends[1])
        least, most, start, stop = (end[:, :reals] for end in ends)
        box = real_parts((least, most), (start, stop))
        least, most, start, stop = (end[:, reals:] for end in ends)
        return Sectors(box, (least, most), (start, stop)) if least.numel() else box

    def lowering(self) -> list[Affine]:
        if self.turns:
            return [*super().lowering(), Scale(self.gain)]
        waves, size = self.waves, len(self.waves.leader)
        repeated = picking(self.planes, size, waves.per_wave(waves.counting(size)))
        return [*super().lowering(), repeated, Scale(self.gain * (waves.part == 0))]

    def values(self, weights: Tensor, index: int) -> Tensor:
        real, imaginary = weights, torch.zeros_like(weights)
        if self.turns:
            (real, imaginary), reals = self.waves.split(weights), self.waves.reals
            ends = (end[index, :, :reals] for end in self.ends)
            imaginary[:, :reals] = _completion(real[:, :reals], *ends)
        values = real.new_zeros(self.planes, len(self.frequencies), dtype=torch.complex128)
        values[:, self.follower] = torch.complex(real, -imaginary)
        values[:, self.leader] = torch.complex(real, imaginary)
        return values


def _completion(real: Tensor, least: Tensor, most: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """The imaginary part of the smallest member of a sector that has the given real part."""
    low, high = cosines((start, stop))
    amplitude = ratio(real, torch.where(real < 0, low, high)).clamp(least, most)
    height = (amplitude.square() - real.square()).clamp_min(0).sqrt()
    return torch.copysign(height, ((start + stop) / 2).sin())
