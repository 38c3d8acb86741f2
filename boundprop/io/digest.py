"""SHA-256 of what an object means, so that a run can tell whether its inputs have changed."""

import hashlib
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from boundprop.layers import Activation
from boundprop.network import Network

_DECLARED = ("breakpoints", "steepness", "knots", "increasing", "roundings", "cancelling")


def network_digest(network: Network) -> str:
    """Of the layers and their weights, wherever the model keeps them."""
    return digest([network.nodes, network.dtype, network.softmax])


def digest(value: object) -> str:
    """Numbers, text, arrays, containers, and objects by their class and public attributes."""
    hashed = hashlib.sha256()
    for part in _parts(value):
        hashed.update(len(part).to_bytes(8) + part)
    return hashed.hexdigest()


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray | np.number | int | float):
        array = np.asarray(value, "<f8")
        yield from (repr(array.shape).encode(), array.tobytes())
    elif isinstance(value, list | tuple):
        yield f"list {len(value)}".encode()
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield from _parts(sorted(value.items()))
    elif callable(value) and hasattr(value, "__qualname__"):
        yield value.__qualname__.encode()
    elif hasattr(value, "__dict__"):
        kind = type(value)
        public = {
            name: item
            for name, item in vars(value).items()
            if name[0] != "_" and not isinstance(getattr(kind, name, None), cached_property)
        }
        state = dict(value.state_dict()) if isinstance(value, nn.Module) else {}
        yield from _parts([kind.__name__, public | state])
        if isinstance(value, Activation) and not kind.__module__.startswith("boundprop."):
            yield from _parts(_behaviour(value, state))
    else:
        yield repr(value).encode()


def _behaviour(activation: Activation, state: dict[str, Tensor]) -> list[object]:
    """A user's class can change under one name, so take what it declares and what it computes."""
    device = next((tensor.device for tensor in state.values()), "cpu")
    steps = torch.arange(-2048, 2049, dtype=torch.float64, device=device) / 512
    grid = steps + steps * steps * steps * steps * steps  # dense near 0, and out to 1,028
    return [*(getattr(activation, name, None) for name in _DECLARED), activation(grid)]
