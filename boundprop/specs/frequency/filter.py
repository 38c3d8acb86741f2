"""Each frequency of the image, multiplied by its own factor f from a sector.

With X the transform of the image x, the result is x plus the inverse transform of (f - 1) X. That
is affine in f for a known image, and a product of enclosures for an uncertain one.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.layers import Scale
from boundprop.specs import checks
from boundprop.specs.frequency.bands import check_band
from boundprop.specs.frequency.fields import CHANNELS, Bilinear, plane_count
from boundprop.specs.frequency.sectors import Conjugate, check_sector
from boundprop.specs.frequency.waves import FourierWaves, picking
from boundprop.specs.mapping import Values, run
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step


class Filtering(Bilinear):
    """With f - 1 = u + i v and X = a + i b, cosines weigh u a - v b, and sines u b + v a."""

    def __init__(self, factors: Conjugate, channels: int) -> None:
        self.factors, self.region = factors, factors.region
        waves, planes = factors.waves, factors.planes
        d, merged, pixels = len(waves), len(waves.leader), math.prod(waves.size)
        self.analysis, self.synthesis = waves.analysis(channels), waves.synthesis(channels)

        wave = waves.counting(d)
        cosine = waves.per_wave(wave[:merged])
        sine = waves.per_wave(torch.cat([wave[: waves.reals], wave[merged:]]))
        self.swap = [picking(channels, d, cosine + sine - wave)]
        self.lowering = factors.lowering()
        share = torch.full_like(factors.gain, 1 / pixels)
        sign = (2 * waves.part - 1) * (wave >= waves.reals)
        self.u = [picking(planes, d, cosine), Scale(share, -factors.gain * share, folded=1)]
        self.v = [picking(planes, d, sine), Scale(share * sign, folded=1)]

    def _filtered(self, images: Values, parameters: Values) -> Values:
        spectrum, factors = run(self.analysis, images), run(self.lowering, parameters)
        change = run(self.u, factors) * spectrum
        if self.factors.turns:
            change = change + run(self.v, factors) * run(self.swap, spectrum)
        return images + run(self.synthesis, change)

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return self._filtered(images, parameters)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        return self._filtered(images, parameters)

    def neutral(self, index: Tensor) -> Tensor:
        parameters = super().neutral(index)
        parameters[:, : len(self.factors.leader) * self.factors.planes] = 1
        return parameters

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return self.factors.describe(parameters, index, "factors")


@dataclass(frozen=True, eq=False)
class Filter(Perturbation):
    """Each frequency of the band is multiplied by its own factor, gain times exp(i phase).

    Args:
        band: As for `Fourier`. The ranges are read on one half-plane, and each partner takes the
            conjugate factor. Frequencies outside the band pass unchanged.
        gain, phase: Ranges (lo, hi), whose ends are numbers, lists along the band, or arrays on the
            grid. Phases are in radians.
        channels: "shared", or "independent" for factors of their own in each channel.
    """

    band: Any
    gain: Any = (1.0, 1.0)
    phase: Any = (0.0, 0.0)
    channels: str = "shared"

    def __post_init__(self) -> None:
        check_band(self.band)
        check_sector("gain", self.gain, self.phase)
        checks.one_of("channels", self.channels, CHANNELS)

    def bind(self, context: Context) -> Step:
        images = context.images
        channels, height, width = checks.picture("Filter", images)
        waves = FourierWaves(self.band, (height, width), 1, images.device)
        planes = plane_count(self.channels, images)
        factors = Conjugate(waves, len(images), planes, "gain", self.gain, self.phase)
        return Filtering(factors, channels)
