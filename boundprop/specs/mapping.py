"""What steps share. A map is written once, and runs on a batch of points or on an enclosure."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.layers import Affine
from boundprop.regions import Hyperbox

Values = TypeVar("Values", Tensor, Enclosure)


def run(layers: Sequence[Affine], x: Values) -> Values:
    for layer in layers:
        x = layer(x) if isinstance(x, Tensor) else x.through(layer)
    return x


def common_box(ranges: Sequence[tuple[float, float]], images: Tensor) -> Hyperbox:
    """The region with one range for each parameter, the same for all the float64 images."""
    lower, upper = images.new_tensor(ranges).T[:, None].expand(2, len(images), -1)
    return Hyperbox(lower, upper)


def per_image(scalar: Values) -> Values:
    """B x 1 values, shaped to multiply B x C x H x W images."""
    if isinstance(scalar, Tensor):
        return scalar[..., None, None]
    return scalar.rearranged(per_image)
