"""The conditional specification: an image takes on the amplitudes of its partner.

On the band, X1 becomes ((1 - alpha) |X1| + alpha |X2|) X1 / |X1|. So the image moves along a
segment, x + alpha D, where D is the inverse transform of (|X2| - |X1|) X1 / |X1|.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Scale
from boundprop.regions.planar import ROUNDOFF, Pair
from boundprop.rounding import round_up
from boundprop.specs import checks
from boundprop.specs.frequency.bands import check_band
from boundprop.specs.frequency.phases import exact_phases
from boundprop.specs.frequency.waves import FourierWaves
from boundprop.specs.mapping import common_box, per_image, run
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step

RESOLVED = 2**18  # a coefficient this many times its error bound has a phase that float64 can tell


def direction(waves: FourierWaves, images: Tensor, others: Tensor) -> Enclosure:
    """D for each of N float64 images, with a bound on its error."""
    (first, first_error), (second, second_error) = _spectra(waves, images, others)
    doubtful = first.abs() < RESOLVED * first_error
    phase, phase_error = first.sgn(), torch.where(doubtful, 0.0, 2 * first_error / first.abs())
    for n, c in doubtful.any(2).nonzero().tolist():
        frequencies = waves.frequencies[waves.leader[doubtful[n, c]]].tolist()
        phases = exact_phases(images[n, c].cpu().numpy(), frequencies)
        phase[n, c, doubtful[n, c]] = phase.new_tensor(phases)

    gap = second.abs() - first.abs()
    change = gap * phase
    error = first_error + second_error + gap.abs() * phase_error
    error = (error + ROUNDOFF * (first.abs() + second.abs())) * (1 + ROUNDOFF)
    weights = torch.cat([change.real, change.imag[..., waves.reals :]], -1)
    known = Enclosure.within(weights, waves.per_wave(error), images.new_zeros(len(images), 0))
    share = Scale(waves.multiplicity / math.prod(waves.size), folded=1)
    return run([share, *waves.synthesis(images.shape[1])], known)


def _spectra(waves: FourierWaves, images: Tensor, others: Tensor) -> Iterator[Pair]:
    """X1 and then X2 at each merged frequency, each with a bound on the modulus of its error."""
    analysis = waves.analysis(images.shape[1])
    no_error, no_parameters = torch.zeros_like(images), images.new_zeros(len(images), 0)
    for batch in images, others:
        parts = run(analysis, Enclosure.within(batch, no_error, no_parameters))
        real_error, imaginary_error = waves.split(parts.error)
        yield torch.complex(*waves.split(parts.centre)), real_error + imaginary_error


class Mixing(Step):
    exact = True

    def __init__(self, alpha: tuple[float, float], direction: Enclosure) -> None:
        self.direction, self.error = direction.centre, direction.error
        self.region = common_box([alpha], self.direction)

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return torch.addcmul(images, per_image(parameters), self.direction[index].to(images))

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        direction = Enclosure.constant(self.direction[index], images.radius)
        direction = direction.widened(round_up(self.error[index], images.dtype))
        return images + per_image(parameters) * direction

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"alpha": parameters.item()}


@dataclass(frozen=True, eq=False)
class AmplitudeMix(Perturbation):
    """On the band, amplitudes become (1 - alpha) |X1| + alpha |X2|, and phases stay those of X1.

    Args:
        others: The partners, whose transforms are X2: one for each image, or one for all.
        band: As for `Fourier`.
        alpha: A range within [0, 1].
    """

    others: Any
    band: Any
    alpha: tuple[float, float] = (0.0, 1.0)
    leading = True

    def __post_init__(self) -> None:
        checks.finite("others", self.others)
        check_band(self.band)
        lo, hi = checks.span("alpha", self.alpha)
        if lo < 0 or hi > 1:
            raise SpecError(f"alpha must lie within [0, 1], not {self.alpha!r}")

    def __repr__(self) -> str:
        return f"AmplitudeMix(others=..., band={self.band!r}, alpha={self.alpha!r})"

    def bind(self, context: Context) -> Step:
        images, others = context.images.detach(), checks.finite("others", self.others).detach()
        shape = checks.picture("AmplitudeMix", images)
        if others.shape not in (images.shape, shape, (1, *shape)):
            found, expected = tuple(others.shape), tuple(images.shape)
            raise SpecError(f"others has shape {found}, but the images have {expected}")
        checks.in_clip_range("others", others, context.clip)
        waves = FourierWaves(self.band, shape[1:], 1, images.device)
        moved = direction(waves, images, others.to(images).expand_as(images))
        return Mixing(checks.span("alpha", self.alpha), moved)
