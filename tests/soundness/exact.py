"""Exact rational arithmetic, the oracle for rounding. Arrays are numpy arrays of Fractions."""

import math
from fractions import Fraction

import numpy as np
import torch


def rational(tensor):
    """The exact values of a finite tensor."""
    return np.vectorize(Fraction, otypes=[object])(tensor.detach().double().numpy())


class Matrix:
    """An affine layer as x weight + bias, on its inputs flattened and laid end to end.

    Each entry is one weight times 1 plus zeros, so float64 finds it exactly.
    """

    def __init__(self, layer, shapes):
        sizes = [math.prod(shape) for shape in shapes]
        parts = torch.eye(sum(sizes), dtype=torch.float64).split(sizes, 1)
        inputs = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
        self.weight = layer.linear(*inputs).flatten(1)
        self.bias = layer(*(torch.zeros_like(x[:1]) for x in inputs)).flatten(1)

    def __call__(self, x):
        return x @ rational(self.weight) + rational(self.bias)
