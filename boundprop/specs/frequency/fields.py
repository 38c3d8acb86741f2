"""A field of waves, delta, that is added to the image or multiplies it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Affine
from boundprop.regions.planar import Pair
from boundprop.rounding import floor, gamma, round_up
from boundprop.specs import checks
from boundprop.specs.frequency import radii
from boundprop.specs.frequency.bands import check_band, per_coefficient
from boundprop.specs.frequency.coefficients import Coefficients, Merged, Real
from boundprop.specs.frequency.sectors import Conjugate, check_sector
from boundprop.specs.frequency.waves import FOLDED, Broadcast, CosineWaves, FourierWaves, Waves
from boundprop.specs.mapping import run
from boundprop.specs.perturbation import NARROW, Additive, Context, Perturbation, Relaxation, Step

FULL_TURN = (-math.pi, math.pi)
LARGEST_GRID = 2**26


class Field(Step):
    """What both modes share: the parameters, and the layers from them to delta."""

    def __init__(self, coefficients: Coefficients, channels: int) -> None:
        self.coefficients, self.region = coefficients, coefficients.region
        waves, planes = coefficients.waves, coefficients.planes
        spread = [Broadcast(channels)] if planes < channels else []
        self.encoder: Sequence[Affine] = [
            *coefficients.lowering(),
            *waves.synthesis(planes),
            *spread,
        ]
        outward = 1 + gamma(len(waves) + FOLDED, torch.float64)
        self.reach = coefficients.total * (waves.peak * outward) + floor(torch.float64)

    def delta(self, parameters: Enclosure, index: Tensor) -> Enclosure:
        """With no generators, the box of parameters forgets the region, which `reach` restores."""
        delta = run(self.encoder, parameters)
        if self.narrow:
            return delta
        reach = round_up(self.reach[index], delta.dtype).view(-1, 1, 1, 1)
        lower, upper = (end.clamp(-reach, reach) for end in delta.bounds())
        return Enclosure.between(lower, upper, delta.radius)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return self.coefficients.describe(parameters, index, "coefficients")


class Added(Field, Additive):
    """x + delta."""

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        return images + self.delta(parameters, index)


class Bilinear(Step):
    """A product of the image and the parameters, which is affine in them for a known image.

    No layer of the IR stands for it, so only generators keep its pixels related. It gets more.
    """

    exact = True

    @property
    def narrow(self) -> bool:
        return self.region.size <= 4 * NARROW


class Multiplied(Field, Bilinear):
    """x (1 + delta)."""

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return torch.addcmul(images, images, run(self.encoder, parameters))

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        return images + images * self.delta(parameters, index)


MODES = {"add": Added, "multiply": Multiplied}
CHANNELS = ("shared", "independent")


def plane_count(channels: str, images: Tensor) -> int:
    return 1 if channels == "shared" else images.shape[1]


@dataclass(frozen=True, eq=False)
class _Band(Perturbation):
    band: Any
    eps: Any = None
    pixel_eps: Any = None
    norm: str = "amplitude"
    mode: str = "add"
    channels: str = "shared"
    sizes: ClassVar[tuple[str, ...]] = ("eps", "pixel_eps")

    def __post_init__(self) -> None:
        check_band(self.band)
        checks.one_of("norm", self.norm, ("amplitude", "box", "l2"))
        checks.one_of("mode", self.mode, MODES)
        checks.one_of("channels", self.channels, CHANNELS)
        given = [name for name in self.sizes if getattr(self, name) is not None]
        if len(given) != 1:
            found = " and ".join(given) or "none"
            name, sizes = type(self).__name__, ", ".join(self.sizes)
            raise SpecError(f"{name} takes exactly one of {sizes}, but has {found}")
        if given != ["amplitude"]:
            checks.non_negative(given[0], getattr(self, given[0]))

    def _radii(
        self, waves: Waves, images: Tensor, reach: Callable[[Any, str], tuple[float, float]]
    ) -> Pair:
        """Each coefficient's radius, rounded up and rounded down."""
        count, planes = len(images), plane_count(self.channels, images)
        if self.pixel_eps is None:
            eps = per_coefficient("eps", self.eps, waves.mask, count, planes)
            return eps, eps
        pixel_eps = checks.finite("pixel_eps", self.pixel_eps).to(images).view(-1, 1, 1)
        if len(pixel_eps) not in (1, count):
            raise SpecError(f"pixel_eps has {len(pixel_eps)} values for {count} images")
        eps = pixel_eps.expand(-1, planes, len(waves.frequencies))
        least, most = reach(waves, self.norm)
        slack = gamma(len(waves) + math.prod(waves.size) + FOLDED, torch.float64)
        return eps * ((1 + slack) / least), eps * ((1 - slack) / most)


@dataclass(frozen=True, eq=False)
class Fourier(_Band):
    """delta[m, n] = Re sum over the band of c[k, l] exp(2 pi i (k m / (r H) + l n / (r W))).

    Args:
        band: `lowpass`, `bandpass`, `highpass`, or a mask on the `fftshift` grid of rH x rW.
        eps: The coefficients' radius: a number, a list along the band, or an array on the grid.
        pixel_eps: In place of `eps`, the largest radius that keeps delta in this pixel ball: of the
            2-norm in each channel for "l2", and otherwise of the max-norm.
        norm: "amplitude" bounds each |c|, "box" each real and imaginary part, "l2" their 2-norm.
        mode: "add" gives x + delta, and "multiply" x (1 + delta).
        channels: "shared", or "independent" for coefficients of their own in each channel.
        resolution: r. Above 1, waves can be longer than the image.
        amplitude, phase: In place of `eps`, ranges (lo, hi) that make a sector for each frequency
            of one half-plane. Its partner takes the conjugate. Phases are in radians, and a full
            turn by default.
    """

    resolution: int = 1
    amplitude: Any = None
    phase: Any = None
    sizes = ("eps", "pixel_eps", "amplitude")

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("resolution", self.resolution, 1)
        if self.amplitude is not None:
            check_sector("amplitude", self.amplitude, self._phase)
            if self.norm != "amplitude":
                raise SpecError(f"norm={self.norm!r} goes with eps, not with an amplitude range")
        elif self.phase is not None:
            raise SpecError("phase needs a range of amplitudes: give amplitude=(lo, hi), not eps")

    @property
    def _phase(self) -> Any:
        return FULL_TURN if self.phase is None else self.phase

    def bind(self, context: Context) -> Step:
        images = context.images
        channels, height, width = checks.picture("Fourier", images)
        if self.resolution**2 * height * width > LARGEST_GRID:
            raise SpecError(
                f"resolution {self.resolution} makes a grid of over {LARGEST_GRID:,} frequencies"
            )
        waves = FourierWaves(self.band, (height, width), self.resolution, images.device)
        if self.amplitude is None:
            eps = self._radii(waves, images, radii.fourier_reach)
            return MODES[self.mode](Merged(waves, len(images), eps, self.norm), channels)
        planes = plane_count(self.channels, images)
        sectors = Conjugate(waves, len(images), planes, "amplitude", self.amplitude, self._phase)
        return MODES[self.mode](sectors, channels)


@dataclass(frozen=True, eq=False)
class Cosine(_Band):
    """delta is the orthonormal type-II inverse cosine transform of real coefficients on the band.

    The grid is H x W, with the constant wave first. The options are those of `Fourier`; for real
    coefficients "amplitude" and "box" are one set.
    """

    def bind(self, context: Context) -> Step:
        images = context.images
        channels, height, width = checks.picture("Cosine", images)
        waves = CosineWaves(self.band, (height, width), images.device)
        eps = self._radii(waves, images, radii.cosine_reach)
        return MODES[self.mode](Real(waves, len(images), eps, self.norm), channels)
