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


def scalar_range(ends: tuple[float, float], like: Tensor) -> Hyperbox:
    """The region of one parameter, the same for each of a batch of float64 images."""
    lower, upper = (like.new_full((len(like), 1), end) for end in ends)
    return Hyperbox(lower, upper)


def per_image(scalar: Values) -> Values:
    """B x 1 values, shaped to multiply B x C x H x W images."""
    if isinstance(scalar, Tensor):
        return scalar[..., None, None]
    return scalar.rearranged(per_image)
