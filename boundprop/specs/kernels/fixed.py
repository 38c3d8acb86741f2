"""A fixed kernel k, faded in: (1 - s) x + s (k * x), which is affine in the strength s."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Conv, Gather, Scale
from boundprop.specs import checks
from boundprop.specs.kernels.padding import PADDINGS, check_side, sources
from boundprop.specs.mapping import common_box, per_image, run
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step


class Fading(Step):
    exact = True

    def __init__(
        self, kernel: Tensor, strength: tuple[float, float], padding: str, images: Tensor
    ) -> None:
        self.region = common_box([strength], images)
        channels, height, width = shape = tuple(images.shape[1:])
        above, left = (side // 2 for side in kernel.shape)
        positions = torch.arange(math.prod(shape), device=images.device)
        padded, zeros = positions.view(shape).permute(1, 2, 0), (above, left, above, left)
        if padding != "zeros":
            padded = padded[sources(height, above, padding, images.device)]
            padded, zeros = padded[:, sources(width, left, padding, images.device)], (0, 0, 0, 0)
        weight = kernel.flip(0, 1).expand(channels, 1, -1, -1)
        self.convolution = [
            Gather(shape, padded),
            Conv(weight, size=(padded.shape[0], padded.shape[1]), padding=zeros, groups=channels),
            Gather((height, width, channels), positions.view(height, width, -1).permute(2, 0, 1)),
        ]
        self.complement = Scale(-kernel.new_ones(1), kernel.new_ones(1))

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return torch.lerp(images, run(self.convolution, images), per_image(parameters))

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        """The mixture at the central strength, which averages the incoming error, plus the rest."""
        strength, convolved = per_image(parameters), run(self.convolution, images)
        zero = torch.zeros_like(strength.centre)
        central = Enclosure.within(strength.centre, zero, strength.radius)
        mixture = central.through(self.complement) * images + central * convolved
        return mixture + replace(strength, centre=zero) * (convolved - images)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"strength": parameters.item()}


@dataclass(frozen=True, eq=False)
class Kernel(Perturbation):
    """(1 - s) x + s (kernel * x) in each channel, for every s in the range `strength`.

    Args:
        kernel: A matrix with odd sides, such as `motion_blur()`, `box_blur()` or `sharpen()`. The
            product is a true convolution: a single bright pixel becomes the kernel as written.
        padding: "circular", "zeros" or "replicate".
    """

    kernel: Any
    strength: tuple[float, float] = (0.0, 1.0)
    padding: str = "circular"

    def __post_init__(self) -> None:
        shape = tuple(checks.finite("kernel", self.kernel).shape)
        if len(shape) != 2:
            raise SpecError(f"kernel must be a matrix, not of shape {shape}")
        for side in shape:
            check_side("each side of the kernel", side)
        checks.span("strength", self.strength)
        checks.one_of("padding", self.padding, PADDINGS)

    def bind(self, context: Context) -> Step:
        checks.picture("Kernel", context.images)
        kernel = checks.finite("kernel", self.kernel).to(context.images)
        return Fading(kernel, checks.span("strength", self.strength), self.padding, context.images)


def box_blur(size: int = 3) -> Tensor:
    """The mean over a square."""
    check_side("size", size)
    return torch.full((size, size), 1 / size**2, dtype=torch.float64, device="cpu")


def motion_blur(size: int = 5, angle: float = 0.0) -> Tensor:
    """The mean of `size` points, one pixel apart on a line, each interpolated bilinearly.

    The line is horizontal, turned by `angle` degrees anticlockwise as displayed.
    """
    check_side("size", size)
    steps = torch.arange(size, device="cpu").double() - size // 2
    turn = steps.new_tensor(checks.number("angle", angle)).deg2rad()
    rows, columns = (
        (1 - (steps[:, None] - steps * slope.round(decimals=15)).abs()).clamp_min(0)
        for slope in (-turn.sin(), turn.cos())
    )
    return rows @ columns.T / size


def sharpen() -> Tensor:
    """The image minus its five-point Laplacian."""
    return torch.tensor([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], dtype=torch.float64, device="cpu")
