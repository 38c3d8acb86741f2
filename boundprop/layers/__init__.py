"""The layers of the IR. Each operator's mathematics is written here, once."""

from boundprop.layers.activation import Activation, Band, Line
from boundprop.layers.affine import (
    Add,
    Affine,
    Concat,
    Conv,
    Dense,
    Gather,
    Reshape,
    Scale,
    Shape,
    Weighted,
)
from boundprop.layers.piecewise import Clamp, PiecewiseLinear, ReLU

Layer = Affine | Activation

__all__ = [
    "Activation",
    "Add",
    "Affine",
    "Band",
    "Clamp",
    "Concat",
    "Conv",
    "Dense",
    "Gather",
    "Layer",
    "Line",
    "PiecewiseLinear",
    "ReLU",
    "Reshape",
    "Scale",
    "Shape",
    "Weighted",
]
