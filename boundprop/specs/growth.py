"""A specification grown by a factor f, for some of its inputs.

A radius becomes f times itself. A range [lo, hi] becomes [a + f (lo - a), a + f (hi - a)], where a
is its point closest to no change, and is cut to the values that make sense. So f = 1 is the
specification itself, f = 0 leaves one member, and a larger f gives a superset.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.specs import checks
from boundprop.specs.balls import L1, L2
from boundprop.specs.frequency import AmplitudeMix, Cosine, Filter, Fourier
from boundprop.specs.geometry import Light, Rotate, Scale, Shear, Translate
from boundprop.specs.kernels import GaussianBlur, Kernel
from boundprop.specs.kernels.gaussian import default_size
from boundprop.specs.kernels.padding import LARGEST
from boundprop.specs.perturbation import Perturbation
from boundprop.specs.pixel import Box, Linf, per_pixel
from boundprop.specs.properties import Linear, Property, Target, TopK, Within
from boundprop.specs.spec import Spec

SMALLEST_SCALE = 1 / 64


def grown(spec: Spec, factor: Any, index: Any = None) -> Spec:
    """The specification with every perturbation `factor` times as large.

    Args:
        factor: A number or, if every perturbation is a pixel radius, one for each chosen input.
        index: The inputs to keep. By default, all.
    """
    if spec.queries.max() + 1 != len(spec):
        raise SpecError("a specification in which inputs share a query cannot grow")
    index = (
        torch.arange(len(spec), device="cpu") if index is None else checks.classes("index", index)
    )
    factors = checks.non_negative("factor", factor).flatten()
    if len(factors) != 1 and not (len(factors) == len(index) and grows_by_input(spec)):
        raise SpecError(f"factor must be one number here, not {len(factors)}")
    return Spec(
        spec.images[index],
        None if spec.labels is None else spec.labels[index],
        [grown_part(part, factors, spec.images, index) for part in spec.perturbations],
        _chosen_property(spec.property, index, len(spec)),
        clip=spec.clip,
    )


def grows_by_input(spec: Spec) -> bool:
    """Whether each input can have a factor of its own."""
    return all(
        isinstance(part, Linf | L1 | L2) or getattr(part, "pixel_eps", None) is not None
        for part in spec.perturbations
    )


def with_fixed_kernels(spec: Spec, largest: float) -> Spec:
    """A blur's kernel widens with its range. One width for all factors keeps the sets nested."""
    parts = [
        replace(part, size=min(default_size(part.hi * largest), LARGEST))
        if isinstance(part, GaussianBlur) and part.size is None
        else part
        for part in spec.perturbations
    ]
    return Spec(
        spec.images, spec.labels, parts, spec.property, clip=spec.clip, queries=spec.queries
    )


def grown_part(
    part: Perturbation, factors: Tensor, images: Tensor, index: Tensor | slice
) -> Perturbation:
    """One perturbation of float64 `images`, grown for those at `index`."""

    def stretched(ends: Any, rest: Any, least: float = -math.inf, most: float = math.inf) -> Any:
        lo, hi = (_chosen(end, index) for end in ends)
        anchor = checks.finite("rest", rest).to(lo).clamp(lo, hi)
        low, high = (torch.lerp(anchor, end, factors.item()) for end in (lo, hi))
        cut = low.clamp_min(lo.clamp_max(least)), high.clamp_max(hi.clamp_min(most))
        return tuple(end if end.ndim else end.item() for end in cut)

    match part:
        case Linf() | L1() | L2():
            eps = per_pixel("eps", part.eps, images)
            eps = eps[index] if len(eps) > 1 else eps
            return replace(part, eps=eps * factors.to(eps).view(-1, *[1] * (eps.ndim - 1)))
        case Box():
            ends = [
                checks.broadcast(name, checks.finite(name, end).to(images), images.shape)
                for name, end in (("lower", part.lower), ("upper", part.upper))
            ]
            lower, upper = (end[index] for end in ends)
            anchor = images[index].clamp(lower, upper)
            return Box(*(torch.lerp(anchor, end, factors.item()) for end in (lower, upper)))
        case Fourier() | Cosine() if part.pixel_eps is not None:
            radii = checks.finite("pixel_eps", part.pixel_eps).flatten()
            radii = checks.broadcast("pixel_eps", radii, images.shape[:1])
            return replace(part, pixel_eps=radii[index] * factors.to(radii))
        case Fourier() | Cosine() if part.eps is not None:
            return replace(part, eps=_chosen(part.eps, index) * factors.item())
        case Fourier():
            phase = None if part.phase is None else tuple(_chosen(end, index) for end in part.phase)
            return replace(part, amplitude=stretched(part.amplitude, 0), phase=phase)
        case Filter():
            return replace(part, gain=stretched(part.gain, 1, 0), phase=stretched(part.phase, 0))
        case AmplitudeMix():
            alpha = stretched(part.alpha, 0, most=1)
            return replace(part, others=_chosen(part.others, index), alpha=alpha)
        case Kernel():
            return replace(part, strength=stretched(part.strength, 0))
        case Rotate() | Shear() | GaussianBlur():
            lo, hi = stretched((part.lo, part.hi), 0)
            return replace(part, lo=lo, hi=hi)
        case Scale():
            return Scale(*stretched((part.lo, part.hi), 1, SMALLEST_SCALE))
        case Translate():
            return Translate(stretched(part.x, 0), stretched(part.y, 0))
        case Light():
            return Light(stretched(part.contrast, 1, 0), stretched(part.brightness, 0))
    raise SpecError(f"there is no rule by which {type(part).__name__} grows")


def _chosen(value: Any, index: Tensor | slice) -> Tensor:
    """An array for the chosen inputs. Only one of four axes can run along the inputs."""
    tensor = checks.finite("value", value)
    return tensor[index] if tensor.ndim == 4 and len(tensor) > 1 else tensor


def _chosen_property(wanted: Property, index: Tensor, count: int) -> Property:
    match wanted:
        case Target():
            return Target(checks.classes("target", wanted.target).expand(count)[index])
        case Within():
            return Within(*(_rows(x, index, count) for x in (wanted.values, wanted.tolerance)))
        case TopK() | Linear():
            return wanted
    raise SpecError(f"there is no rule by which {type(wanted).__name__} is split by input")


def _rows(value: Any, index: Tensor, count: int) -> Tensor:
    tensor = checks.finite("value", value)
    if tensor.ndim == 1 and len(tensor) == count > 1:
        raise SpecError(
            f"a list of {count} values for {count} inputs is ambiguous: make it N x outputs"
        )
    return tensor[index] if tensor.ndim == 2 and len(tensor) > 1 else tensor
