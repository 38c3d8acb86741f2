"""Contrast and brightness: one product of parameters with the image, and one sum."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.fusion import fused
from boundprop.regions import Hyperbox
from boundprop.rounding import gamma
from boundprop.specs import checks
from boundprop.specs.mapping import common_box
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step


@dataclass(frozen=True)
class Light(Perturbation):
    """Every value v becomes contrast * v + brightness. Each is a range (lo, hi)."""

    contrast: tuple[float, float] = (1.0, 1.0)
    brightness: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        self._ranges()

    def bind(self, context: Context) -> Step:
        return Lighting(common_box(self._ranges(), context.images))

    def _ranges(self) -> list[tuple[float, float]]:
        return [checks.span("contrast", self.contrast), checks.span("brightness", self.brightness)]


class Lighting(Step):
    """(a + da) (c + dx) + b + db is a c + b + (a dx + c da + db), within |da| |dx|."""

    exact = True

    def __init__(self, region: Hyperbox) -> None:
        self.region = region

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        contrast, brightness = _pair(parameters, images)
        return torch.addcmul(brightness, contrast, images)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        centre = images.centre.flatten(1)
        gain, lift = _pair(parameters.centre, centre)
        by_contrast, by_brightness = _pair(parameters.generators, centre)
        terms = gain[:, None], centre[:, None], by_contrast, by_brightness
        generators = _generators(images.generators.flatten(2), *terms).unflatten(2, images.shape)
        gain_error, lift_error = _pair(parameters.error, centre)
        error = _error(
            centre,
            images.error.flatten(1),
            images.deviation.flatten(1),
            gain,
            lift,
            gain_error,
            lift_error,
            _pair(parameters.deviation, centre)[0],
            images.underflow().view(-1, 1),
            1 + gamma(images.parameters + 12, images.dtype),
        ).view(-1, *images.shape)
        lit = self.apply(images.centre, parameters.centre, index)
        return Enclosure(lit, generators, error, images.radius)

    def neutral(self, index: Tensor) -> Tensor:
        return self.region.lower.new_tensor([1.0, 0.0]).repeat(len(index), 1)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return dict(zip(("contrast", "brightness"), parameters.tolist(), strict=True))


@fused
def _generators(
    own: Tensor, gain: Tensor, centre: Tensor, by_contrast: Tensor, by_brightness: Tensor
) -> Tensor:
    return own * gain + by_contrast * centre + by_brightness


@fused
def _error(
    centre: Tensor,
    error: Tensor,
    deviation: Tensor,
    gain: Tensor,
    lift: Tensor,
    gain_error: Tensor,
    lift_error: Tensor,
    gain_reach: Tensor,
    underflow: Tensor,
    outward: float,
) -> Tensor:
    gain, rounding = gain.abs(), gamma(3, error.dtype)
    error = error * gain + (lift_error + rounding * lift.abs() + underflow)
    error = error + centre.abs() * (gain_error + rounding * gain)
    return (error + deviation * (gain_reach + rounding * gain)) * outward


def _pair(values: Tensor, images: Tensor) -> tuple[Tensor, ...]:
    """The contrast's and the brightness's share of ... x 2 values, shaped to meet the images."""
    return values.view(*values.shape, *[1] * (images.ndim - 1)).unbind(values.ndim - 1)
