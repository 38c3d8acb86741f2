"""The box around each image, for a radius in every pixel."""

from functools import cached_property
from typing import Any

from torch import Tensor

from boundprop.fusion import fused
from boundprop.regions.region import Hyperbox
from boundprop.rounding import sum_bracket


class Around(Hyperbox):
    """|t - centre| <= radius, within `clip`. The radius broadcasts to the N x P centres.

    The ends are worked out when they are read, which is a chunk at a time, so that a large batch
    takes no more memory than its images.
    """

    def __init__(self, centre: Tensor, radius: Tensor, clip: tuple[float, float]) -> None:
        self.centre, self.radius, self.clip = centre, radius, clip

    def __getitem__(self, index: Tensor | slice) -> "Around":
        radius = self.radius[index] if len(self.radius) > 1 else self.radius
        return Around(self.centre[index], radius, self.clip)

    @property
    def size(self) -> int:
        return self.centre.shape[1]

    @cached_property
    def _outer(self) -> tuple[Tensor, Tensor]:
        return _ends(self.centre, self.radius, *self.clip, False)

    @cached_property
    def _inner(self) -> tuple[Tensor, Tensor]:
        return _ends(self.centre, self.radius, *self.clip, True)

    lower: Any = property(lambda self: self._outer[0])
    upper: Any = property(lambda self: self._outer[1])
    inner_lower: Any = property(lambda self: self._inner[0])
    inner_upper: Any = property(lambda self: self._inner[1])


@fused
def _ends(x: Tensor, eps: Tensor, low: float, high: float, inward: bool) -> tuple[Tensor, Tensor]:
    lower, upper = sum_bracket(x, -eps)[inward], sum_bracket(x, eps)[not inward]
    return lower.clamp(low, high), upper.clamp(low, high)
