"""The step that moves an image: output pixel p is the input, interpolated at T^-1(p)."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.regions import Hyperbox
from boundprop.rounding import floor, gamma
from boundprop.specs.geometry.closed import Stencils, closed_form
from boundprop.specs.geometry.coordinates import Maps, pixel_grid
from boundprop.specs.geometry.interval import extremes
from boundprop.specs.geometry.motions import Motion
from boundprop.specs.perturbation import Context, Relaxation, Step
from boundprop.specs.pipeline import unused

# How far, in pixels and either way, one grain of a parameter moves the farthest pixel.
GRAIN = 0.2
# Boxes are relaxed this many values at a time, so that the temporaries stay in cache.
CHUNK = 1 << 16
# The stencils of all the images are kept when the images hold at most this many values.
MOST_KEPT = 1 << 20


class Warp(Step):
    """A composition of motions, with one interpolation."""

    def __init__(self, motions: Sequence[Motion], context: Context) -> None:
        images = context.images
        if images.ndim != 4:
            raise SpecError(
                "a geometric transform needs images of shape N x C x H x W, "
                f"not {tuple(images.shape)}"
            )
        self.motions, self.size = tuple(motions), images.shape[2:]
        self.known = images if context.first else None
        self.grid = pixel_grid(images.shape[2], images.shape[3], images.device)
        ends = images.new_tensor([(motion.lo, motion.hi) for motion in motions])
        self.region = Hyperbox(*ends.T[:, None].expand(2, len(images), -1))
        self.keeps_range = context.clip is not None and context.clip[0] <= 0 <= context.clip[1]
        self._kept: dict[torch.dtype, Stencils] = {}

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        inverses = (motion.inverse(parameters[:, k]) for k, motion in enumerate(self.motions))
        # These units put the frame's edge at 1, which also serves an image one pixel wide.
        rows = (
            reduce(torch.matmul, inverses)[:, :2] * 2 / images.new_tensor(self.size[::-1])[:, None]
        )
        sources = (rows @ self.grid.to(rows)).unflatten(2, self.size).permute(0, 2, 3, 1)
        return grid_sample(images, sources, padding_mode="zeros", align_corners=False)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for motion, value in zip(self.motions, parameters.tolist(), strict=True):
            named[unused(motion.name, named)] = value
        return named

    def grain(self) -> Tensor:
        middle = (self.region.lower[:1] + self.region.upper[:1]) / 2
        slopes = self.maps(middle, torch.zeros_like(middle)).of_all(self.grid).slopes
        return 2 * GRAIN / slopes.abs().flatten(1).amax(1).clamp_min(floor(slopes.dtype))

    def maps(self, centre: Tensor, radius: Tensor) -> Maps:
        return Maps.over(self.motions, centre.detach(), radius.detach(), self.size)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        # Each parameter has either a generator of its own or an error, so its deviation is exact.
        centre, radius = parameters.centre, parameters.deviation
        if self.known is not None:
            stencils, owner = self._stencils(self.known, index, radius.dtype)
            return _shared(self._relaxed(stencils, owner, centre, radius, relaxation), parameters)

        def moved(terms: Tensor, relaxation: Relaxation) -> Enclosure:
            stencils = Stencils(terms.double(), radius.dtype)
            owner = torch.arange(len(terms), device=terms.device)
            return self._relaxed(stencils, owner, centre, radius, relaxation)

        # The weights of an interpolation are not negative, so each term moves as an image does.
        result = _shared(moved(images.centre, relaxation), parameters)
        live = images.generators.flatten(2).ne(0).any(2).any(0).nonzero()[:, 0]
        generators = images.generators[:, live].expand(len(centre), -1, *images.shape)
        terms = torch.cat([images.error[:, None], generators], 1)
        rest = moved(terms.flatten(1, 2), "interval" if relaxation == "interval" else "closed")
        middle, drift = rest.centre.view(terms.shape), rest.deviation.view(terms.shape)
        weights = images.radius[:, live, None, None, None]
        error = result.error + middle[:, 0].abs() + drift[:, 0] + (drift[:, 1:] * weights).sum(1)
        error = error * (1 + gamma(images.parameters + len(self.motions) + 6, error.dtype))
        generators = result.generators.index_add(1, live, middle[:, 1:])
        return Enclosure(result.centre, generators, error, result.radius)

    def _stencils(
        self, images: Tensor, index: Tensor, dtype: torch.dtype
    ) -> tuple[Stencils, Tensor]:
        """The stencils of at least the images `index`, and where each of those is among them."""
        if images.numel() > MOST_KEPT or images.requires_grad:
            used, owner = index.unique(return_inverse=True)
            return Stencils(images[used], dtype), owner
        if dtype not in self._kept:
            self._kept[dtype] = Stencils(images, dtype)
        return self._kept[dtype], index

    def _relaxed(
        self,
        stencils: Stencils,
        owner: Tensor,
        centre: Tensor,
        radius: Tensor,
        relaxation: Relaxation,
    ) -> Enclosure:
        """B x C x H x W pixels, as an enclosure in the warp's own parameters."""
        maps, step = self.maps(centre, radius), max(1, CHUNK // stencils.images[0].numel())
        relax = self._interval if relaxation == "interval" else self._closed
        chunks = [slice(k, k + step) for k in range(0, len(owner), step)]
        parts = [relax(stencils, owner[chunk], maps[chunk]) for chunk in chunks]
        fields = zip(*((part.centre, part.generators, part.error) for part in parts), strict=True)
        middle, slopes, error = (torch.cat(field).unflatten(-1, self.size) for field in fields)
        return Enclosure(middle, slopes, error, radius)

    def _closed(self, stencils: Stencils, owner: Tensor, maps: Maps) -> Enclosure:
        sources = maps.of_all(self.grid)
        planes, (box, pixel) = closed_form(stencils, owner, sources)
        if len(box):
            bounds = extremes(stencils.images, owner[box], *sources.ends(box, pixel))
            planes.centre[box, :, pixel], planes.error[box, :, pixel] = _ball(*bounds, planes.dtype)
            planes.generators[box, :, :, pixel] = 0
        return planes

    def _interval(self, stencils: Stencils, owner: Tensor, maps: Maps) -> Enclosure:
        lower, upper = (end.flatten(1) for end in maps.of_all(self.grid).ends())
        bounds = extremes(
            stencils.images, owner.repeat_interleave(self.grid.shape[1]), lower, upper
        )
        middle, half = (
            part.unflatten(0, (len(owner), -1)).transpose(1, 2)
            for part in _ball(*bounds, maps.radius.dtype)
        )
        slopes = middle.new_zeros(len(owner), len(self.motions), *middle.shape[1:])
        return Enclosure(middle, slopes, half, maps.radius)


def _ball(least: Tensor, most: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A centre and a radius in `dtype` that cover a float64 interval."""
    middle = ((least + most) / 2).to(dtype)
    half = torch.maximum(most - middle, middle - least).to(dtype)
    return middle, half * (1 + gamma(4, dtype)) + floor(dtype)


def _shared(own: Enclosure, parameters: Enclosure) -> Enclosure:
    """An enclosure in a step's own parameters, restated in the generators that all steps share."""
    slopes, error = own.generators.flatten(2), own.error
    if parameters.error.any():
        error = own.deviation * (1 + gamma(own.parameters + 3, own.dtype))
    elif parameters.parameters == own.parameters:
        return own
    generators = (parameters.generators @ slopes).unflatten(2, own.shape)
    return Enclosure(own.centre, generators, error, parameters.radius)
