"""Import a model, from a `torch.nn.Module` or an ONNX file."""

import operator
import os
from collections.abc import Sequence

import torch
from torch import nn

from boundprop.errors import ModelError
from boundprop.io.models.check import check
from boundprop.io.models.module import from_module
from boundprop.io.models.record import MissingShape
from boundprop.layers import Shape
from boundprop.network import Network
from boundprop.rounding import standard_arithmetic

Model = Network | nn.Module | str | os.PathLike[str]


def load(model: Model, input_shape: Sequence[int] | None = None) -> Network:
    """A snapshot of a model, checked against it.

    Args:
        model: A module, the path of an `.onnx` or `.onnx.gz` file, or a network, which is
            returned as it is.
        input_shape: One input, with no batch axis. A module needs it. For a file it fills the
            axes that the file leaves open.
    """
    with torch.no_grad():
        return trace(model, input_shape)


def trace(model: Model, input_shape: Sequence[int] | None = None) -> Network:
    """Like `load`, but one backward pass can go through the network to a module's parameters."""
    if isinstance(model, Network):
        return model
    shape = None if input_shape is None else _shape(input_shape)
    with standard_arithmetic():
        if isinstance(model, str | os.PathLike):
            from boundprop.io.models.onnx_graph import from_onnx

            network = from_onnx(model, shape)
        elif not isinstance(model, nn.Module):
            raise ModelError(f"a model is an nn.Module or a path, not a {type(model).__name__}")
        elif shape is None:
            raise MissingShape(
                "a module needs input_shape, such as (3, 32, 32), with no batch axis"
            )
        else:
            network = from_module(model, shape)
        check(network)
    return network


def _shape(input_shape: Sequence[int]) -> Shape:
    try:
        shape = tuple(map(operator.index, input_shape))
    except TypeError:
        shape = ()
    if not shape or min(shape) < 1:
        raise ModelError(f"input_shape must be positive integers, not {input_shape!r}")
    return shape
