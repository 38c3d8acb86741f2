"""Per-pixel lower and upper planes in the parameters of a geometric specification."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.rounding import floor, gamma, standard_arithmetic
from boundprop.specs import checks
from boundprop.specs.geometry.composite import Composite
from boundprop.specs.geometry.deepg import DeepG
from boundprop.specs.geometry.light import Light
from boundprop.specs.geometry.transforms import Spatial
from boundprop.specs.perturbation import NARROW, Perturbation, Relaxation
from boundprop.specs.spec import Spec

MOST_SAMPLES = 100_000
LARGEST_END = 1e12


@dataclass(frozen=True, eq=False)
class Planes:
    """lower_bias + lower_slopes t <= image(t) <= upper_bias + upper_slopes t, over the ranges.

    Attributes:
        names: The P parameters t, which are in the user's units.
        ranges: P x 2.
        lower_bias, upper_bias: N x C x H x W, in float64.
        lower_slopes, upper_slopes: N x P x C x H x W.
    """

    names: tuple[str, ...]
    ranges: Tensor
    lower_bias: Tensor
    lower_slopes: Tensor
    upper_bias: Tensor
    upper_slopes: Tensor

    def at(self, parameters: Any) -> tuple[Tensor, Tensor]:
        """The lower and the upper plane at P parameters: N x C x H x W twice."""
        t = checks.finite("parameters", parameters).flatten().to(self.ranges)
        if len(t) != len(self.names):
            raise SpecError(f"there are {len(t)} values for the parameters {self.names}")
        return (
            self.lower_bias + self.lower_slopes.movedim(1, -1) @ t,
            self.upper_bias + self.upper_slopes.movedim(1, -1) @ t,
        )

    @property
    def gap(self) -> Tensor:
        """Each pixel's mean distance between its planes, over the ranges."""
        lower, upper = self.at(self.ranges.mean(1))
        return upper - lower


def planes(
    images: Any,
    perturbations: Perturbation | Sequence[Perturbation],
    method: Relaxation = "lp",
    *,
    samples: int = DeepG.samples,
    tolerance: float = DeepG.tolerance,
    breadth: int = DeepG.breadth,
    clip: tuple[float, float] | None = (0.0, 1.0),
) -> Planes:
    """Sound planes around every pixel of every transformed image.

    Args:
        images: N x C x H x W.
        perturbations: Any list of `Rotate`, `Translate`, `Scale`, `Shear` and `Light`.
        method: "lp" is DeepG's, "closed" suits small ranges, and "interval" gives flat planes.
        samples: For "lp", how many points are fitted besides the corners and the centre.
        tolerance: For "lp", how much further than necessary a plane may be shifted.
        breadth: For "lp", the most open pieces of the ranges for each plane, on average. It bounds
            the work, and takes precedence over `tolerance`.
        clip: The range to which each step's result is clipped, or None.
    """
    effort = _effort(method, samples, tolerance, breadth)
    spec = Spec(checks.finite("images", images).detach(), None, perturbations, clip=clip)
    for perturbation in spec.perturbations:
        if not isinstance(perturbation, Spatial | Light):
            raise SpecError(f"planes are for geometry and light, not {type(perturbation).__name__}")
    pipeline = spec.pipeline(spec.images.device)
    lower, upper = pipeline.region.lower[0], pipeline.region.upper[0]
    if len(lower) > NARROW:
        raise SpecError(f"planes take at most {NARROW} parameters, not {len(lower)}")
    if (largest := torch.maximum(-lower, upper).max().item()) > LARGEST_END:
        raise SpecError(f"planes take ranges within {LARGEST_END:g} of 0, not {largest:g}")

    with standard_arithmetic():
        each = [_of_image(Composite(pipeline, n), method, effort) for n in range(len(spec))]
    shape = spec.images.shape[1:]
    bias, slopes = (torch.stack(x, 1).unflatten(-1, shape) for x in zip(*each, strict=True))
    names = tuple(pipeline.describe(lower, 0))
    return Planes(names, torch.stack([lower, upper], 1), bias[0], slopes[0], bias[1], slopes[1])


def _effort(method: str, samples: int, tolerance: float, breadth: int) -> DeepG:
    checks.one_of("method", method, ("lp", "closed", "interval"))
    for name, count in ("samples", samples), ("breadth", breadth):
        checks.whole(name, count, 1)
        if count > MOST_SAMPLES:
            raise SpecError(f"{name} must be at most {MOST_SAMPLES:,}, not {count:,}")
    checks.non_negative("tolerance", tolerance)
    return DeepG(samples, checks.number("tolerance", tolerance), breadth=breadth)


def _of_image(family: Composite, method: Relaxation, effort: DeepG) -> tuple[Tensor, Tensor]:
    """The lower and upper biases, 2 x pixels, and slopes, 2 x P x pixels."""
    start: Relaxation = "closed" if method == "lp" else method
    form = family.whole(family.centre[None], family.radius[None], start)
    centre, error = form.centre.flatten(), form.error.flatten()
    sign = error.new_tensor([[-1], [1]])
    values, slopes = centre + sign * error, form.generators.flatten(2).repeat(2, 1, 1)
    pixels = (2 * error > effort.tolerance).nonzero()[:, 0]
    if method == "lp" and len(pixels):
        fitted, fitted_slopes = effort.fit(family, pixels)
        side, better = (sign * fitted < sign * values[:, pixels]).nonzero().T
        values[side, pixels[better]] = fitted[side, better]
        slopes[side, :, pixels[better]] = fitted_slopes[side, better]
    size = values.abs() + family.centre.abs() @ slopes.abs()
    room = gamma(len(family.centre) + 4, size.dtype) * size + floor(size.dtype)
    return values - family.centre @ slopes + sign * room, slopes
