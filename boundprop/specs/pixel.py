"""Sets of pixels: each pixel, or each pixel's noise, is a parameter."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Reshape
from boundprop.regions import Hyperbox, Region
from boundprop.rounding import sum_bracket
from boundprop.specs import checks
from boundprop.specs.perturbation import NARROW, Additive, Context, Perturbation, Relaxation, Step


def per_pixel(name: str, value: Any, images: Tensor) -> Tensor:
    """A number for each image, channel or pixel, as N x pixels.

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
    return checks.broadcast(name, tensor, images.shape).flatten(1)


class Noise(Additive):
    """Adds a member of a region of pixels."""

    def __init__(self, region: Region, shape: tuple[int, ...]) -> None:
        self.region, self.shape = region, shape
        self.encoder = [Reshape((region.size,), shape)]

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"noise": parameters.view(self.shape)}


class Pixels(Step):
    """Replaces the image by a member of a box. When few pixels vary, only those are parameters."""

    exact = keeps_range = True

    def __init__(self, box: Hyperbox, context: Context) -> None:
        ends = [box.lower, box.upper, box.inner_lower, box.inner_upper]
        if context.clip is not None:
            low, high = context.clip
            if box.lower.max() > high or box.upper.min() < low:
                raise SpecError(
                    f"the box lies outside the clip range {context.clip}: see clip=None"
                )
            ends = [end.clamp(low, high) for end in ends]
        self.shape = tuple(context.images.shape[1:])
        self.images, self.fixed, self.varying = context.images.flatten(1), ends[0], None
        varying = (ends[1] - ends[0]).amax(0).nonzero()[:, 0]
        if len(varying) <= NARROW < box.size:
            self.varying = varying if len(varying) else varying.new_zeros(1)
            ends = [end[:, self.varying] for end in ends]
        self.region = Hyperbox(ends[0], ends[1], (ends[2], ends[3]))

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return self._placed(self.fixed[index].to(parameters), parameters)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        if self.varying is None:
            return parameters.rearranged(lambda t: t.view(len(t), *self.shape))
        zeros = torch.zeros_like(parameters.centre[:1, :1]).expand(1, self.fixed.shape[1])
        moved = parameters.rearranged(lambda t: self._placed(zeros.expand(len(t), -1), t))
        rest = self._placed(self.fixed[index], torch.zeros_like(parameters.centre).double())
        return Enclosure.constant(rest, parameters.radius) + moved

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"pixels": self._placed(self.fixed[index, None], parameters[None])[0]}

    def neutral(self, index: Tensor) -> Tensor:
        return self.images[index] if self.varying is None else self.images[index][:, self.varying]

    def _placed(self, fixed: Tensor, parameters: Tensor) -> Tensor:
        flat = parameters if self.varying is None else fixed.index_copy(1, self.varying, parameters)
        return flat.view(len(flat), *self.shape)


@dataclass(frozen=True, eq=False)
class Linf(Perturbation):
    """Every pixel moves by at most `eps`: a number, or one for each image, channel or pixel."""

    eps: Any

    def __post_init__(self) -> None:
        checks.non_negative("eps", self.eps)

    def bind(self, context: Context) -> Step:
        eps, x = per_pixel("eps", self.eps, context.images), context.images.flatten(1)
        if not context.first:
            return Noise(Hyperbox(-eps, eps), tuple(context.images.shape[1:]))
        (lower, inner_lower), (inner_upper, upper) = sum_bracket(x, -eps), sum_bracket(x, eps)
        return Pixels(Hyperbox(lower, upper, (inner_lower, inner_upper)), context)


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
        return Pixels(Hyperbox(lower, upper), context)
