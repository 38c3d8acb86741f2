"""Contrast and brightness: one product of parameters with the image, and one sum."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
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
        centre, rounding = images.centre, gamma(3, images.dtype)
        by_contrast, by_brightness = _pair(parameters.generators, centre)
        gain, lift = _pair(parameters.centre.abs(), centre)
        gain_error, lift_error = _pair(parameters.error, centre)
        gain_reach = _pair(parameters.deviation, centre)[0]

        generators = images.generators * _pair(parameters.centre, centre)[0][:, None]
        generators = generators.addcmul_(by_contrast, centre[:, None]).add_(by_brightness)
        error = (images.error * gain).add_(lift_error + rounding * lift + images.underflow())
        error.addcmul_(images.size, gain_error + rounding * gain)
        error.addcmul_(images.deviation, gain_reach + rounding * gain)
        error = error * (1 + gamma(images.parameters + 10, images.dtype))
        lit = self.apply(centre, parameters.centre, index)
        return Enclosure(lit, generators, error, images.radius)

    def neutral(self, index: Tensor) -> Tensor:
        return self.region.lower.new_tensor([1.0, 0.0]).repeat(len(index), 1)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return dict(zip(("contrast", "brightness"), parameters.tolist(), strict=True))


def _pair(values: Tensor, images: Tensor) -> tuple[Tensor, ...]:
    """The contrast's and the brightness's share of ... x 2 values, shaped to meet the images."""
    return values.view(*values.shape, *[1] * (images.ndim - 1)).unbind(values.ndim - 1)
