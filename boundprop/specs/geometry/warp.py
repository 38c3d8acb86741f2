"""The step that moves an image: output pixel p is the input, interpolated at T^-1(p)."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from boundprop.enclosure import Enclosure
from boundprop.rounding import floor, gamma
from boundprop.specs import checks
from boundprop.specs.geometry.closed import Stencils, closed_form
from boundprop.specs.geometry.coordinates import Maps, Sources, pixel_grid
from boundprop.specs.geometry.deepg import DeepG
from boundprop.specs.geometry.interval import ball, extremes
from boundprop.specs.geometry.mean_value import mean_value_form
from boundprop.specs.geometry.motions import Motion
from boundprop.specs.geometry.violation import Family
from boundprop.specs.mapping import common_box
from boundprop.specs.perturbation import Context, Relaxation, Step
from boundprop.specs.pipeline import unused

# How far, in pixels and either way, one grain of a parameter moves the farthest pixel.
GRAIN = 0.2
# Boxes are relaxed this many values at a time, so that the temporaries stay in cache.
CHUNK = 1 << 18
# The stencils of all the images are kept when the images hold at most this many values.
MOST_KEPT = 1 << 20
# An enclosure has one set of generators, so its two planes are parallel.
PARALLEL = DeepG(samples=64, relative=0.02, parallel=True)


class Warp(Step):
    """A composition of motions, with one interpolation."""

    def __init__(self, motions: Sequence[Motion], context: Context) -> None:
        images = context.images
        _, height, width = checks.picture("a geometric transform", images)
        self.motions, self.size = tuple(motions), (height, width)
        self.known = images if context.first else None
        self.grid = pixel_grid(height, width, images.device)
        self.region = common_box([(motion.lo, motion.hi) for motion in motions], images)
        self.keeps_range = context.clip is not None and context.clip[0] <= 0 <= context.clip[1]
        self._kept: dict[torch.dtype, Stencils] = {}

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        inverses = (motion.inverse(parameters[:, k]) for k, motion in enumerate(self.motions))
        # These units put the frame's edge at 1, which also serves an image one pixel wide.
        half = images.new_tensor(self.size[::-1])[:, None] / 2
        rows = reduce(torch.matmul, inverses)[:, :2] / half
        sources = (rows @ self.grid.to(rows)).unflatten(2, self.size).permute(0, 2, 3, 1)
        return grid_sample(images, sources, padding_mode="zeros", align_corners=False)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for motion, value in zip(self.motions, parameters.tolist(), strict=True):
            named[unused(motion.name, named)] = value
        return named

    def neutral(self, index: Tensor) -> Tensor:
        return self.grid.new_tensor([motion.rest for motion in self.motions]).repeat(len(index), 1)

    def grain(self) -> Tensor:
        middle = (self.region.lower[:1] + self.region.upper[:1]) / 2
        slopes = self.maps(middle, torch.zeros_like(middle)).of_all(self.grid).slopes
        return 2 * GRAIN / slopes.abs().amax((0, 1, 3)).clamp_min(floor(slopes.dtype))

    def maps(self, centre: Tensor, radius: Tensor) -> Maps:
        return Maps.over(self.motions, centre.detach(), radius.detach(), self.size)

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        # Each parameter has either a generator of its own or an error, so its deviation is exact.
        centre, radius = parameters.centre, parameters.deviation
        if self.known is not None:
            stencils, owner = self._stencils(self.known, index, radius.dtype)
            return shared(self._relaxed(stencils, owner, centre, radius, relaxation), parameters)

        def moved(terms: Tensor, relaxation: Relaxation) -> Enclosure:
            stencils = Stencils(terms.double(), radius.dtype)
            owner = torch.arange(len(terms), device=terms.device)
            return self._relaxed(stencils, owner, centre, radius, relaxation)

        # The weights of an interpolation are not negative, so each term moves as an image does.
        result = shared(moved(images.centre, relaxation), parameters)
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
        middle, slopes, error = (torch.cat(field) for field in fields)
        if relaxation == "lp":
            for b, image in enumerate(stencils.images[owner]):
                family = Warped(self, image, centre[b], radius[b])
                _tighten(family, middle[b].view(-1), slopes[b].flatten(1), error[b].view(-1))
        middle, slopes, error = (x.unflatten(-1, self.size) for x in (middle, slopes, error))
        return Enclosure(middle, slopes, error, radius)

    def _closed(self, stencils: Stencils, owner: Tensor, maps: Maps) -> Enclosure:
        sources = maps.of_all(self.grid)
        planes, (box, pixel) = closed_form(stencils, owner, sources)
        if len(box):
            _fall_back(planes, stencils.images, owner, sources, box, pixel)
        return planes

    def _interval(self, stencils: Stencils, owner: Tensor, maps: Maps) -> Enclosure:
        lower, upper = (end.flatten(1) for end in maps.of_all(self.grid).ends())
        owners = owner.repeat_interleave(self.grid.shape[1])
        balls = ball(*extremes(stencils.images, owners, lower, upper), maps.radius.dtype)
        middle, half = (x.unflatten(0, (len(owner), -1)).transpose(1, 2) for x in balls)
        slopes = middle.new_zeros(len(owner), len(self.motions), *middle.shape[1:])
        return Enclosure(middle, slopes, half, maps.radius)


class Warped(Family):
    """One C x H x W image under a warp. Each pixel can be enclosed over a box of its own."""

    def __init__(self, warp: Warp, image: Tensor, centre: Tensor, radius: Tensor) -> None:
        self.warp, self.image = warp, image.detach()
        self.centre, self.radius = centre.detach().double(), radius.detach().double()
        self.grain = warp.grain()
        self.stencils = Stencils(self.image[:, None], torch.float64)

    def images(self, parameters: Tensor) -> Tensor:
        index = parameters.new_zeros(len(parameters), dtype=torch.long)
        return self.warp.apply(self.image.expand(len(index), -1, -1, -1), parameters, index)

    def forms(
        self, centres: Tensor, radii: Tensor, piece: Tensor, pixel: Tensor
    ) -> list[Enclosure]:
        """The closed form and, where that does not hold, the interval and the mean-value form."""
        grid, images = self.warp.grid, self.stencils.images
        channel, points = pixel // grid.shape[1], grid.T[pixel % grid.shape[1]]
        maps = self.warp.maps(centres, radii)
        sources = maps[piece].of_each(points)
        form, (wide, zero) = closed_form(self.stencils, channel, sources)
        if not len(wide):
            return [form]
        other = mean_value_form(images, channel[wide], maps[piece[wide]].of_each(points[wide]))
        centre = form.centre.index_copy(0, wide, other.centre)
        generators = form.generators.index_copy(0, wide, other.generators)
        error = form.error.index_copy(0, wide, other.error)
        _fall_back(form, images, channel, sources, wide, zero)
        return [form, Enclosure(centre, generators, error, form.radius)]


def _tighten(family: Warped, centre: Tensor, slopes: Tensor, error: Tensor) -> None:
    """Overwrite the planes of flat pixels with the LP's parallel pair, where that is closer."""
    pixels, dtype = (error > PARALLEL.tolerance).nonzero()[:, 0], error.dtype
    if not len(pixels):
        return
    (least, most), (fitted, _) = PARALLEL.fit(family, pixels)
    middle, half = ball(least, most, dtype)
    half = half + (gamma(2, dtype) * fitted.abs() @ family.radius).to(dtype)
    better = half < error[pixels]
    centre[pixels[better]], error[pixels[better]] = middle[better], half[better]
    slopes[:, pixels[better]] = fitted[better].T.to(dtype)


def _fall_back(
    form: Enclosure, images: Tensor, owner: Tensor, sources: Sources, box: Tensor, pixel: Tensor
) -> None:
    """Overwrite some pixels of a closed form with their intervals."""
    bounds = extremes(images, owner[box], *sources.ends(box, pixel))
    form.centre[box, :, pixel], form.error[box, :, pixel] = ball(*bounds, form.dtype)
    form.generators[box, :, :, pixel] = 0


def shared(own: Enclosure, parameters: Enclosure) -> Enclosure:
    """An enclosure in a step's own parameters, restated in the generators that all steps share."""
    slopes, error = own.generators.flatten(2), own.error
    if parameters.error.any():
        error = own.deviation * (1 + gamma(own.parameters + 3, own.dtype))
    elif parameters.parameters == own.parameters:
        return own
    generators = (parameters.generators @ slopes).unflatten(2, own.shape)
    return Enclosure(own.centre, generators, error, parameters.radius)
