"""A list of steps as one map from parameters to images, with the clip after each step."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure, of_parameters
from boundprop.layers import Clamp
from boundprop.regions import Cell, Product, shrunk
from boundprop.rounding import Precision
from boundprop.specs.perturbation import Relaxation, Step


class Pipeline:
    """Steps bound to N images. Their parameters lie end to end, in list order.

    `carried` counts those of the narrow steps.
    """

    def __init__(
        self, images: Tensor, steps: Sequence[Step], clip: tuple[float, float] | None
    ) -> None:
        self.images, self.steps = images, tuple(steps)
        self.clips = [None if clip is None or step.keeps_range else Clamp(*clip) for step in steps]
        self.region = Product([step.region for step in steps])
        self.carried = sum(step.region.size for step in steps if step.narrow)

    def apply(self, parameters: Tensor, index: Tensor) -> Tensor:
        """The images that B x P parameters make of the inputs `index`, in the parameters' dtype."""
        images = self.images[index].to(parameters.dtype)
        parts = parameters.split(self.region.sizes, 1)
        for step, clip, part in zip(self.steps, self.clips, parts, strict=True):
            images = step.apply(images, part, index)
            images = images if clip is None else clip(images)
        return images

    def mildest(self, index: Tensor) -> Tensor:
        """The members closest to no change at all: B x P."""
        neutral = torch.cat([step.neutral(index) for step in self.steps], 1)
        return self.region[index].project(neutral)

    def shrunk(self, share: float, anchors: Tensor) -> "Pipeline":
        """Each input's set at a share of its size, about one of N x P members."""
        small = copy.copy(self)
        small.steps = tuple(map(copy.copy, self.steps))
        for step, anchor in zip(small.steps, anchors.split(self.region.sizes, 1), strict=True):
            step.region = shrunk(step.region, anchor, share)
        small.region = Product([step.region for step in small.steps])
        return small

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        """One member's parameters by name. A name that recurs gets a number."""
        named: dict[str, Any] = {}
        for step, part in zip(self.steps, parameters.split(self.region.sizes), strict=True):
            for name, value in step.describe(part, index).items():
                named[unused(name, named)] = value
        return named

    def cells(
        self, index: Tensor, lower: Tensor, upper: Tensor, precision: Precision
    ) -> list[Cell]:
        """Each step's share of B boxes of parameters."""
        sizes = self.region.sizes
        boxes = zip(self.steps, lower.split(sizes, 1), upper.split(sizes, 1), strict=True)
        return [
            Cell.covering(step.region.support(index), low, high, precision.centre, precision.dtype)
            for step, low, high in boxes
        ]

    def parameters(self, cells: Sequence[Cell]) -> list[Enclosure]:
        """Each step's parameters as an enclosure: generators if it is narrow, else intervals."""
        pairs = list(zip(self.steps, cells, strict=True))
        radii = [cell.radius for step, cell in pairs if step.narrow]
        radius = torch.cat([cells[0].radius[:, :0], *radii], 1).to(cells[0].centre.dtype)
        enclosures, first = [], 0
        for step, cell in pairs:
            if step.narrow:
                enclosures.append(of_parameters(cell.centre, first, radius))
                first += cell.centre.shape[1]
            else:
                enclosures.append(Enclosure.within(cell.centre, cell.radius.to(radius), radius))
        return enclosures

    def enclose(
        self,
        index: Tensor,
        parameters: Sequence[Enclosure],
        relaxation: Relaxation,
        steps: int | None = None,
    ) -> Enclosure:
        """The image after all steps or the first few, before the last one's clip."""
        images = Enclosure.constant(self.images[index], parameters[0].radius)
        for k, part in enumerate(parameters[:steps]):
            if k and (clip := self.clips[k - 1]) is not None:
                images = images.through(clip)
            images = self.steps[k].enclose(images, part, index, relaxation)
        return images


def unused(name: str, taken: dict[str, Any]) -> str:
    """`name`, or `name` with the first number from 2 on that makes it new."""
    candidates = (name if k == 1 else f"{name}_{k}" for k in range(1, len(taken) + 2))
    return next(candidate for candidate in candidates if candidate not in taken)
