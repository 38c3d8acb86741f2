"""Pixel noise in a 2-norm or a 1-norm ball."""

from dataclasses import dataclass
from typing import Any, ClassVar

from boundprop.regions.balls import Ball, L1Ball, L2Ball
from boundprop.specs import checks
from boundprop.specs.perturbation import Context, Perturbation, Step
from boundprop.specs.pixel import Noise, per_pixel


@dataclass(frozen=True, eq=False)
class _Norm(Perturbation):
    eps: Any
    ball: ClassVar[type[Ball]]

    def __post_init__(self) -> None:
        checks.non_negative("eps", self.eps)

    def bind(self, context: Context) -> Step:
        radii = per_pixel("eps", self.eps, context.images)
        return Noise(self.ball(radii), tuple(context.images.shape[1:]))


class L2(_Norm):
    """Adds noise with |noise / eps|_2 <= 1. `eps` may differ by image, channel or pixel."""

    ball = L2Ball


class L1(_Norm):
    """Adds noise with |noise / eps|_1 <= 1. `eps` may differ by image, channel or pixel."""

    ball = L1Ball
