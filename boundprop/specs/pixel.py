"""Sets of pixels: each pixel, or each pixel's noise, is a parameter."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Reshape
from boundprop.regions import Around, Hyperbox, Region
from boundprop.specs import checks
from boundprop.specs.perturbation import NARROW, Additive, Context, Perturbation, Relaxation, Step


def per_pixel(name: str, value: Any, images: Tensor) -> Tensor:
    """A number for each image, channel or pixel, with as many axes as the images.

    Shapes broadcast as in torch, except that a plain list is one value for each image or channel.
    """
    tensor = checks.finite(name, value).to(images)
    if tensor.ndim == 1 and len(tensor) > 1 and images.ndim > 1:
        axes = [axis for axis in (0, 1) if images.shape[axis] == len(tensor)]
        if len(axes) != 1:
            count, channels = images.shape[:2]
            raise SpecError(
                f"{name} has {len(tensor)} values for {count} inputs of {channels} channels: "
                "reshape it to say which axis it runs along"
            )
        tensor = tensor.view(-1, *[1] * (images.ndim - axes[0] - 1))
    checks.broadcast(name, tensor, images.shape)
    return tensor.view(*[1] * (images.ndim - tensor.ndim), *tensor.shape)


class Noise(Additive):
    """Adds a member of a region of pixels."""

    def __init__(self, region: Region, shape: tuple[int, ...]) -> None:
        self.region, self.shape = region, shape
        self.encoder = [Reshape((region.size,), shape)]

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"noise": parameters.view(self.shape)}


class Pixels(Step):
    """Replaces the image by a member of a box, which is in the clip range.

    When few pixels vary, only those are parameters.
    """

    exact = keeps_range = True

    def __init__(self, box: Hyperbox, context: Context) -> None:
        self.shape = tuple(context.images.shape[1:])
        self.images, self.box, self.region = context.images.flatten(1), box, box
        self.varying, first = None, box[:1]
        if (first.lower < first.upper).sum() <= NARROW < box.size:
            varying = (box.lower < box.upper).any(0).nonzero()[:, 0]
            if len(varying) <= NARROW:
                self.varying = varying if len(varying) else varying.new_zeros(1)
                ends = box.lower, box.upper, box.inner_lower, box.inner_upper
                lower, upper, *inner = (end[:, self.varying] for end in ends)
                self.region = Hyperbox(lower, upper, (inner[0], inner[1]))

    @classmethod
    def clipped(cls, box: Hyperbox, context: Context) -> "Pixels":
        """The step for the part of any box that is in the clip range."""
        if (clip := context.clip) is None:
            return cls(box, context)
        if box.lower.max() > clip[1] or box.upper.min() < clip[0]:
            raise SpecError(f"the box lies outside the clip range {clip}: see clip=None")
        inner = box.inner_lower.clamp(*clip), box.inner_upper.clamp(*clip)
        return cls(Hyperbox(box.lower.clamp(*clip), box.upper.clamp(*clip), inner), context)

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        if self.varying is None:
            return parameters.view(len(parameters), *self.shape)
        return self._placed(self.box.lower[index].to(parameters), parameters)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        if self.varying is None:
            return parameters.rearranged(lambda t: t.view(len(t), *self.shape))
        moved = parameters.rearranged(lambda t: self._placed(t.new_zeros(len(t), self.box.size), t))
        rest = self._placed(self.box.lower[index], torch.zeros_like(parameters.centre).double())
        return Enclosure.constant(rest, parameters.radius) + moved

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        one = torch.tensor([index], device=parameters.device)
        return {"pixels": self.apply(self.images[one], parameters[None], one)[0]}

    def neutral(self, index: Tensor) -> Tensor:
        return self.images[index] if self.varying is None else self.images[index][:, self.varying]

    def _placed(self, fixed: Tensor, parameters: Tensor) -> Tensor:
        assert self.varying is not None
        return fixed.index_copy(1, self.varying, parameters).view(len(fixed), *self.shape)


@dataclass(frozen=True, eq=False)
class Linf(Perturbation):
    """Every pixel moves by at most `eps`: a number, or one for each image, channel or pixel."""

    eps: Any

    def __post_init__(self) -> None:
        checks.non_negative("eps", self.eps)

    def bind(self, context: Context) -> Step:
        images, eps = context.images, per_pixel("eps", self.eps, context.images)
        if not context.first:
            eps = eps.expand_as(images).flatten(1)
            return Noise(Hyperbox(-eps, eps), tuple(images.shape[1:]))
        eps = eps if eps[0].numel() == 1 else eps.expand(-1, *images.shape[1:])
        clip = context.clip or (-math.inf, math.inf)
        return Pixels(Around(images.flatten(1), eps.flatten(1), clip), context)


@dataclass(frozen=True, eq=False)
class Box(Perturbation):
    """Every input between `lower` and `upper`, which broadcast to the images' shape."""

    lower: Any
    upper: Any
    leading = True

    def __post_init__(self) -> None:
        checks.finite("lower", self.lower)
        checks.finite("upper", self.upper)

    def bind(self, context: Context) -> Step:
        images = context.images
        lower, upper = (
            checks.broadcast(name, checks.finite(name, end).to(images), images.shape).flatten(1)
            for name, end in (("lower", self.lower), ("upper", self.upper))
        )
        if (lower > upper).any():
            n, p = torch.nonzero(lower > upper)[0].tolist()
            raise SpecError(
                f"the box is empty: entry {p} of input {n} has lower = {lower[n, p].item()!r} "
                f"above upper = {upper[n, p].item()!r}"
            )
        return Pixels.clipped(Hyperbox(lower, upper), context)
