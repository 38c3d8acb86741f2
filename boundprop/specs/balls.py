"""Pixel noise in a 2-norm or a 1-norm ball."""

from dataclasses import dataclass
from typing import Any, ClassVar

from boundprop.regions import Ball, Hyperbox, L1Ball, L2Ball
from boundprop.rounding import sum_down, sum_up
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
        """Clipping only shortens the noise, so on known images the clip is a cut of the ball."""
        radii = per_pixel("eps", self.eps, context.images).expand_as(context.images).flatten(1)
        cut = None
        if context.first and context.clip is not None:
            back = -context.images.detach().flatten(1)
            low, high = (back.new_tensor(end) for end in context.clip)
            inner = sum_up(back, low), sum_down(back, high)
            cut = Hyperbox(sum_down(back, low), sum_up(back, high), inner)
        noise = Noise(self.ball(radii, cut=cut), tuple(context.images.shape[1:]))
        noise.keeps_range = cut is not None
        return noise


class L2(_Norm):
    """Adds noise with |noise / eps|_2 <= 1. `eps` may differ by image, channel or pixel."""

    ball = L2Ball


class L1(_Norm):
    """Adds noise with |noise / eps|_1 <= 1. `eps` may differ by image, channel or pixel."""

    ball = L1Ball
