"""Maps that are written once, and run on a batch of points or on an enclosure of them."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.layers import Affine

Values = TypeVar("Values", Tensor, Enclosure)


def run(layers: Sequence[Affine], x: Values) -> Values:
    for layer in layers:
        x = layer(x) if isinstance(x, Tensor) else x.through(layer)
    return x


def per_image(scalar: Values) -> Values:
    """B x 1 values, shaped to multiply B x C x H x W images."""
    if isinstance(scalar, Tensor):
        return scalar[..., None, None]
    return scalar.rearranged(per_image)
