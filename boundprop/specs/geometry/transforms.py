"""The spatial transforms. Neighbours in a list compose into one map, with one interpolation."""

from abc import abstractmethod
from dataclasses import dataclass

from boundprop.errors import SpecError
from boundprop.specs import checks
from boundprop.specs.geometry.motions import Motion, Slide, Turn, Zoom
from boundprop.specs.geometry.warp import Warp
from boundprop.specs.perturbation import Context, Perturbation, Step


class Spatial(Perturbation):
    """An affine map of the image plane."""

    def __post_init__(self) -> None:
        self.motions()

    @abstractmethod
    def motions(self) -> tuple[Motion, ...]:
        """The one-parameter motions that make it up, in order, with their ranges checked."""

    def bind(self, context: Context) -> Step:
        return Warp(self.motions(), context)

    def merged(self, following: Perturbation) -> Perturbation | None:
        if not isinstance(following, Spatial):
            return None
        return Composition(self.motions() + following.motions())


@dataclass(frozen=True)
class Composition(Spatial):
    parts: tuple[Motion, ...]

    def motions(self) -> tuple[Motion, ...]:
        return self.parts


@dataclass(frozen=True)
class Rotate(Spatial):
    """A turn about the centre by `lo` to `hi` degrees, anticlockwise as displayed."""

    lo: float
    hi: float

    def motions(self) -> tuple[Motion, ...]:
        return (Turn("angle", *checks.span("Rotate", (self.lo, self.hi))),)


@dataclass(frozen=True)
class Translate(Spatial):
    """A shift by `x` pixels to the right and `y` pixels down. Each is a range (lo, hi)."""

    x: tuple[float, float] = (0.0, 0.0)
    y: tuple[float, float] = (0.0, 0.0)

    def motions(self) -> tuple[Motion, ...]:
        return (
            Slide("x", *checks.span("Translate's x", self.x), entry=(0, 2)),
            Slide("y", *checks.span("Translate's y", self.y), entry=(1, 2)),
        )


@dataclass(frozen=True)
class Scale(Spatial):
    """A zoom about the centre by a factor from `lo` to `hi`. Above 1 enlarges."""

    lo: float
    hi: float

    def motions(self) -> tuple[Motion, ...]:
        lo, hi = checks.span("Scale", (self.lo, self.hi))
        if lo <= 0 <= hi:
            raise SpecError(
                f"Scale({lo:g}, {hi:g}) holds 0: give factors, such as Scale(0.95, 1.05) for 5%"
            )
        return (Zoom("scale", lo, hi),)


@dataclass(frozen=True)
class Shear(Spatial):
    """(x, y) goes to (x + m y, y), for m from `lo` to `hi`."""

    lo: float
    hi: float

    def motions(self) -> tuple[Motion, ...]:
        return (Slide("shear", *checks.span("Shear", (self.lo, self.hi)), entry=(0, 1)),)
