"""A specification: inputs, what may happen to them, and what must hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.rounding import standard_arithmetic
from boundprop.specs import checks
from boundprop.specs.perturbation import Context, Perturbation
from boundprop.specs.pipeline import Pipeline
from boundprop.specs.properties import Property, TopK


class Spec:
    """For every input and every perturbation of it, the property holds.

    Args:
        images: N x C x H x W floats, or N inputs of any other shape for pixel sets.
        labels: N classes, or None for a property that needs none.
        perturbations: One, or a list that applies in order.
        property: By default, the label's output exceeds every other.
        clip: The range to which each step's result is clipped, or None.
        queries: Which result each input belongs to, numbered from 0, when several inputs make up
            one question. By default each has its own.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        perturbations: Perturbation | Sequence[Perturbation],
        property: Property | None = None,
        *,
        clip: tuple[float, float] | None = (0.0, 1.0),
        queries: Any = None,
    ) -> None:
        self.clip = None if clip is None else checks.span("clip", clip)
        self.images = _checked_images(images, self.clip)
        self.labels = None if labels is None else self._per_input("labels", labels)
        self.perturbations = as_list(perturbations)
        self.property = TopK(1) if property is None else property
        if not isinstance(self.property, Property):
            raise SpecError(f"{property!r} is not a property: list the perturbations in brackets")
        self.queries = self._queries(queries)
        self._pipelines: dict[torch.device, Pipeline] = {}
        self.pipeline(self.images.device)

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"Spec({len(self)} inputs, {list(self.perturbations)}, {self.property})"

    def pipeline(self, device: torch.device) -> Pipeline:
        """The perturbations, bound to the images on a device."""
        if device not in self._pipelines:
            images = self.images.to(device)
            with standard_arithmetic():
                steps = [
                    perturbation.bind(Context(images, self.clip, first=k == 0))
                    for k, perturbation in enumerate(_merged(self.perturbations))
                ]
            self._pipelines[device] = Pipeline(images, steps, self.clip)
        return self._pipelines[device]

    def _queries(self, given: Any) -> Tensor:
        if given is None:
            return torch.arange(len(self), device=self.images.device)
        queries = self._per_input("queries", given)
        if queries.min() != 0 or len(queries.unique()) != queries.max() + 1:
            raise SpecError("queries must be numbered from 0, with no gap")
        return queries

    def _per_input(self, name: str, values: Any) -> Tensor:
        numbers = checks.classes(name, values).to(self.images.device)
        if len(numbers) != len(self):
            shape = tuple(self.images.shape)
            raise SpecError(f"there are {len(numbers)} {name} for a batch of shape {shape}")
        return numbers


def check_spec(spec: object) -> None:
    if not isinstance(spec, Spec):
        raise SpecError(f"spec must be a Spec, not {spec!r}")


def _checked_images(images: Any, clip: tuple[float, float] | None) -> Tensor:
    tensor = checks.finite("images", images)
    if tensor.ndim < 2 or not tensor.numel():
        raise SpecError(
            f"images must be a batch, N x C x H x W, not of shape {tuple(tensor.shape)}"
        )
    checks.in_clip_range("images", tensor, clip)
    return tensor


def as_list(perturbations: Any) -> tuple[Perturbation, ...]:
    listed = tuple(perturbations) if isinstance(perturbations, list | tuple) else (perturbations,)
    if not listed:
        raise SpecError("the list of perturbations is empty: use Linf(0) for none")
    for k, perturbation in enumerate(listed):
        if not isinstance(perturbation, Perturbation):
            raise SpecError(f"{perturbation!r} is not a perturbation")
        if k and perturbation.leading:
            raise SpecError(f"{type(perturbation).__name__} must come first in the list")
    return listed


def _merged(perturbations: Sequence[Perturbation]) -> list[Perturbation]:
    merged = [perturbations[0]]
    for following in perturbations[1:]:
        both = merged[-1].merged(following)
        merged[-1:] = [merged[-1], following] if both is None else [both]
    return merged
