"""A model that expects (x - mean) / std, as one that takes the image x itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.layers import Scale
from boundprop.network import Network, Node
from boundprop.specs import checks


@dataclass(frozen=True)
class _Normalising:
    """What the user's own preprocessing does, in the model's dtype, and then their model."""

    source: Callable[[Tensor], Tensor]
    mean: Tensor
    std: Tensor

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.source((inputs - self.mean.to(inputs)) / self.std.to(inputs))


def normalised(network: Network, mean: Any, std: Any) -> Network:
    """The network behind a normalisation. Each of `mean` and `std` is a number or one a channel."""
    if (checks.finite("std", std) <= 0).any():
        raise SpecError(f"std must be positive, not {std!r}")
    shift, spread = (_per_input(*pair, network) for pair in (("mean", mean), ("std", std)))
    weight, bias = (_compact(network.stored(x[None])[0]) for x in (1 / spread, -shift / spread))
    first, *rest = network.nodes
    scale = Node(Scale(weight, bias, folded=1), (0,), first.shape, "normalisation", first.view)
    moved = (replace(node, inputs=tuple(i + 1 for i in node.inputs)) for node in rest)
    source = _Normalising(network.source, shift, spread)
    return replace(network, nodes=(first, scale, *moved), source=source)


def _per_input(name: str, value: Any, network: Network) -> Tensor:
    values, shape = checks.finite(name, value).flatten(), network.input_shape
    if len(values) == 1 or (len(shape) > 1 and len(values) == shape[0]):
        return values.view(-1, *[1] * (len(shape) - 1)).expand(shape)
    if len(values) == shape[-1]:
        return values.expand(shape)
    if len(shape) == 1 and len(values) and shape[0] % len(values) == 0:
        return values.repeat_interleave(shape[0] // len(values))
    raise SpecError(f"{name} has {len(values)} values, and the model takes inputs of shape {shape}")


def _compact(values: Tensor) -> Tensor:
    """Without the leading axes along which nothing changes."""
    while values.ndim > 1 and torch.equal(values, values[:1].expand_as(values)):
        values = values[0]
    return values
