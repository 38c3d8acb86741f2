"""One training batch, and what the terms of a loss share about it.

A BatchNorm in train mode would normalise each perturbed image by statistics that depend on the
perturbation, which is not what the trained network does. So the clean batch runs first. It alone
updates the running statistics, and from then on each BatchNorm is the affine layer

    y = (x - mean) / sqrt(variance + eps) * weight + bias

of that batch's mean and variance, through which gradients still flow.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from boundprop.errors import ModelError, SpecError
from boundprop.heap import retain_heap
from boundprop.io.models import trace
from boundprop.io.models.module import BATCH_NORMS, from_module
from boundprop.network import Network
from boundprop.specs import checks

# Comparing an import with its model costs more than the import, so it is done once for each model.
_CHECKED: WeakSet[nn.Module] = WeakSet()


class Batch:
    """A model, N inputs, their labels, and the share of each perturbation's radius to use."""

    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, radius: float) -> None:
        if not isinstance(model, nn.Module):
            raise ModelError(f"only an nn.Module can be trained, not a {type(model).__name__}")
        if not 0 <= checks.finite("radius", radius) <= 1:
            raise SpecError(f"radius is a share of the full one, from 0 to 1, not {radius!r}")
        self.model, self.images, self.labels, self.radius = model, images, labels, radius
        retain_heap(model)
        self._affine: dict[nn.Module, Callable[[Tensor], Tensor]] = {}

    @cached_property
    def logits(self) -> Tensor:
        """The model's own pass over the clean batch."""
        with ExitStack() as hooks:
            for name, norm in self._norms():
                hooks.enter_context(norm.register_forward_pre_hook(partial(self._freeze, name)))
            return self.model(self.images)

    @cached_property
    def network(self) -> Network:
        """The model as the IR, with no dropout. Gradients reach its parameters."""
        with self._frozen(), evaluating(self.model):
            read = from_module if self.model in _CHECKED else trace
            network = read(self.model, tuple(self.images.shape[1:]))
        _CHECKED.add(self.model)
        return network

    def first(self, count: int) -> "Batch":
        """Some of the images, whose `network` has the whole batch's statistics."""
        part = Batch(self.model, self.images[:count], self.labels[:count], self.radius)
        part.network = self.network
        return part

    def outputs(self, images: Tensor) -> Tensor:
        """The model's pass over perturbed copies of the batch."""
        with self._frozen():
            return self.model(images)

    def _norms(self) -> list[tuple[str, nn.Module]]:
        named = self.model.named_modules()
        return [(name, m) for name, m in named if isinstance(m, BATCH_NORMS) and m.training]

    def _freeze(self, name: str, norm: Any, inputs: tuple[Tensor]) -> None:
        if norm in self._affine:
            raise ModelError(f"{name} runs twice in one pass: give each use its own BatchNorm")
        (x,) = inputs
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        factor = (variance + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        shift = (0 if norm.bias is None else norm.bias) - mean * factor
        factor, shift = (t.view(-1, *[1] * (x.ndim - 2)) for t in (factor, shift))
        self._affine[norm] = lambda values: values * factor + shift

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        if self._norms():
            _ = self.logits
        with ExitStack() as restore:
            for norm, affine in self._affine.items():
                norm.forward = affine
                restore.callback(delattr, norm, "forward")
            yield


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in eval mode, and afterwards give each of its parts its own mode back."""
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training
