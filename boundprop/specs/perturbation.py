"""The interface of a perturbation.

A `Perturbation` is what the user writes: a frozen dataclass that checks its own arguments. Bound to
a batch of images it becomes a `Step`, which is all that domains, attacks and the search see.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.layers import Affine
from boundprop.regions import Region
from boundprop.specs.mapping import run

Relaxation = Literal["lp", "closed", "interval"]

# A step with at most this many parameters gets a generator for each. A wider one is carried as an
# interval by the forward pass, and through its region's support function by back-substitution.
NARROW = 64


@dataclass(frozen=True)
class Context:
    """What a perturbation is bound to.

    Attributes:
        images: N x *shape, float64, before any perturbation.
        clip: The range to which the result of every step is clipped.
        first: Whether the step acts on `images` themselves.
    """

    images: Tensor
    clip: tuple[float, float] | None
    first: bool


class Step(ABC):
    """A map from an image and P parameters to an image, before the clip.

    Methods take B subproblems at once; `index` says to which of the N inputs each belongs.

    Attributes:
        region: The parameters' set, for each input.
        keeps_range: The result is in the clip range whenever the incoming image is.
        exact: `enclose` of a known image loses nothing but rounding.
    """

    region: Region
    keeps_range: bool = False
    exact: bool = False

    @property
    def narrow(self) -> bool:
        return self.region.size <= NARROW

    @abstractmethod
    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        """The true map: B x *shape and B x P, in their own dtype. It is differentiable."""

    @abstractmethod
    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        """A sound enclosure of `apply`, in the one dtype that both arguments have throughout.

        `relaxation` chooses among the ways to enclose a warp. Other steps have only one.
        """

    @abstractmethod
    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        """One member's P parameters, by name and in the user's units."""

    def neutral(self, index: Tensor) -> Tensor:
        """The B x P parameters that change nothing, whether or not the region holds them."""
        return self.region.lower.new_zeros(len(index), self.region.size)

    def grain(self) -> Tensor | None:
        """P widths beyond which `enclose` is too loose to be worth a try, if there are such."""
        return None


class Additive(Step):
    """images + encoder(parameters), where the encoder is exact layers of the IR."""

    exact = True
    encoder: Sequence[Affine]

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return images + run(self.encoder, parameters)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        return images + run(self.encoder, parameters)


class Perturbation(ABC):
    """A family of changes to an image.

    Attributes:
        leading: It is defined on the original image only, so it must come first in a list.
    """

    leading: ClassVar[bool] = False

    @abstractmethod
    def bind(self, context: Context) -> Step:
        """Check the perturbation against the images, and lower it."""

    def merged(self, following: "Perturbation") -> "Perturbation | None":
        """One perturbation for this and the next, where the two are defined to act as one."""
        return None
