"""Gaussian blur, as a true family in the one parameter sigma.

The kernel K at offset p is exp(-z / 2) over the sum of all taps, where z = |p|^2 / sigma^2. With
means and variances taken under K itself,

    sigma^2 K'' = K ((z - E z)^2 - Var z - 3 (z - E z)),

so the 1-norm of K'' is at most (2 Var z + 3 sqrt(Var z)) / sigma^2. The image is blurred at a few
knots, and a line in sigma is fitted to each pixel. Between knots that are h apart, a pixel strays
from its chord by at most h^2 / 8 times its second derivative. So the remainder is quadratic in the
width of the range. Sigma = 0 is the image itself.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.errors import SpecError
from boundprop.layers import Dense
from boundprop.rounding import floor, gamma
from boundprop.specs import checks
from boundprop.specs.kernels.padding import LARGEST, PADDINGS, check_side, sources
from boundprop.specs.mapping import common_box, per_image
from boundprop.specs.perturbation import Context, Perturbation, Relaxation, Step

# Below this sigma, all taps but the middle one, and their derivatives, are 0 in float64.
FLAT = 0.02
SIGMAS = 4  # how far a kernel reaches by default
PIECES = 16  # between the knots


class Blurring(Step):
    """A blur along each axis, with taps for the distances 0 to `reach`."""

    def __init__(
        self, sigma: tuple[float, float], reach: int, padding: str, images: Tensor
    ) -> None:
        self.region, self.reach, self.padding = common_box([sigma], images), reach, padding
        self.distance = torch.arange(reach + 1, device=images.device).double()
        self.matrices = [self._matrix(length, images) for length in images.shape[2:]]

    def apply(self, images: Tensor, parameters: Tensor, index: Tensor) -> Tensor:
        return self._blurred(images, self._taps(parameters, parameters))

    def enclose(
        self, images: Enclosure, parameters: Enclosure, index: Tensor, relaxation: Relaxation
    ) -> Enclosure:
        """The blur of the centre is fitted, and the rest goes through the middle kernel."""
        dtype, (lo, hi) = images.dtype, (end.double().clamp_min(0) for end in parameters.bounds())
        knots = torch.lerp(lo, hi, torch.linspace(0, 1, PIECES + 1, device=lo.device).double())
        taps = self._taps(knots[..., None], knots[..., None])
        values = self._blurred(images.centre[:, None], taps)
        slope = (values[:, -1] - values[:, 0]) / per_image(hi - lo + floor(dtype)).to(dtype)
        offsets = per_image((knots - parameters.centre)[..., None]).to(dtype)
        residuals = torch.addcmul(values, slope[:, None], offsets, value=-1)
        low, high = residuals.amin(1), residuals.amax(1)
        error = (high - low) / 2 + slope.abs() * per_image(parameters.error)
        error = error + per_image(self._sag(knots)).to(dtype) * self._spread(images.centre)

        middle = taps[:, PIECES // 2]
        widest = torch.maximum(self._taps(hi, lo), 2 * middle - self._taps(lo, hi))
        generators = self._blurred(images.generators, middle[:, None])
        generators = torch.addcmul(generators, slope[:, None], per_image(parameters.generators))
        error = error + self._blurred(images.deviation, widest)
        carried = self._blurred(images.deviation - images.error, middle)

        side = 2 * self.reach + 1
        relative = gamma(4 * side + 2 * images.parameters + 32, dtype)
        relative += gamma(32 * side, torch.float64)  # the taps' own error
        size = (images.size + images.deviation).amax((2, 3), keepdim=True)
        error = error - carried + relative * (error + size) + images.underflow()
        return Enclosure((low + high) / 2, generators, error, images.radius)

    def describe(self, parameters: Tensor, index: int) -> dict[str, Any]:
        return {"sigma": parameters.item()}

    def _matrix(self, length: int, like: Tensor) -> Dense:
        """The layer from taps to the flat length x length matrix that blurs along one axis."""
        read = sources(length, self.reach, self.padding, like.device)
        read = read.unfold(0, 2 * self.reach + 1, 1)
        output, tap = ((read >= 0) & (read < length)).nonzero().T
        counts = like.new_zeros(length, length, self.reach + 1)
        entries = output, read[output, tap], (tap - self.reach).abs()
        return Dense(counts.index_put_(entries, like.new_ones(()), accumulate=True).flatten(0, 1))

    def _taps(self, sigma: Tensor, norm: Tensor) -> Tensor:
        """The weights at `sigma` over their sum at `norm`, both ... x 1.

        Every weight rises with sigma, so the ends of a range give bounds on its taps.
        """
        weights, summed = (
            (-0.5 * (self.distance.to(s) / s.clamp_min(FLAT)).square()).exp() for s in (sigma, norm)
        )
        return weights / (2 * summed.sum(-1, keepdim=True) - 1)

    def _blurred(self, images: Tensor, taps: Tensor) -> Tensor:
        """... x C x H x W images under ... x taps, whose leading axes broadcast."""
        taps = taps.to(images) * (taps > floor(images.dtype))  # subnormal products are slow
        down, along = (
            matrix(taps).unflatten(-1, (1, length, length))
            for matrix, length in zip(self.matrices, images.shape[-2:], strict=True)
        )
        return down @ images @ along.mT

    def _sag(self, knots: Tensor) -> Tensor:
        """B x 1 bounds on the 1-norm of the kernel minus its chord between neighbouring knots."""
        lo, hi = knots[:, :-1, None], knots[:, 1:, None]
        least = lo.clamp_min(FLAT)
        variance = 4 * (self._taps(hi, lo) * (self.distance / least) ** 4).sum(-1, keepdim=True)
        curvature = (2 * variance + 3 * variance.sqrt()) / least.square()
        return (curvature * (hi - lo).square() / 8).amax(1).clamp_max(2)

    def _spread(self, images: Tensor) -> Tensor:
        """Half the range of each plane: the most that a kernel of sum 0 and 1-norm 1 can give."""
        least, most = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
        if self.padding == "zeros":
            least, most = least.clamp_max(0), most.clamp_min(0)
        return (most - least) / 2


def default_size(sigma: float) -> int:
    return 2 * math.ceil(SIGMAS * sigma) + 1


@dataclass(frozen=True)
class GaussianBlur(Perturbation):
    """Each channel is blurred with one sigma between `lo` and `hi`, in pixels. 0 is no blur.

    Args:
        padding: "circular", "zeros" or "replicate".
        size: The side of the kernel, which samples the Gaussian at whole pixels and sums to 1. The
            default, 2 ceil(4 hi) + 1, serves every sigma in the range.
    """

    lo: float
    hi: float
    padding: str = "circular"
    size: int | None = None

    def __post_init__(self) -> None:
        checks.non_negative("sigma", checks.span("sigma", (self.lo, self.hi)))
        checks.one_of("padding", self.padding, PADDINGS)
        if self.size is not None:
            check_side("size", self.size)
        elif SIGMAS * self.hi > LARGEST // 2:
            raise SpecError(f"sigma = {self.hi!r} needs a kernel of over {LARGEST} taps: give size")

    def bind(self, context: Context) -> Step:
        checks.picture("GaussianBlur", context.images)
        sigma = checks.span("sigma", (self.lo, self.hi))
        reach = (self.size or default_size(sigma[1])) // 2
        return Blurring(sigma, reach, self.padding, context.images)
