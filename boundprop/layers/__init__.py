"""The layers of the IR. Each operator's mathematics is written here, once."""

from boundprop.layers.activation import Activation, Band, Line
from boundprop.layers.affine import (
    Add,
    Affine,
    Concat,
    Dense,
    Gather,
    Reshape,
    Scale,
    Shape,
    Weighted,
)
from boundprop.layers.conv import Conv
from boundprop.layers.curves import ELU, GELU, Hardswish, Sigmoid, SiLU, Softplus, Tanh
from boundprop.layers.piecewise import Clamp, LeakyReLU, PiecewiseLinear, ReLU
from boundprop.layers.smooth import Smooth

Layer = Affine | Activation

__all__ = [
    "ELU",
    "GELU",
    "Activation",
    "Add",
    "Affine",
    "Band",
    "Clamp",
    "Concat",
    "Conv",
    "Dense",
    "Gather",
    "Hardswish",
    "Layer",
    "LeakyReLU",
    "Line",
    "PiecewiseLinear",
    "ReLU",
    "Reshape",
    "Scale",
    "Shape",
    "SiLU",
    "Sigmoid",
    "Smooth",
    "Softplus",
    "Tanh",
    "Weighted",
]
