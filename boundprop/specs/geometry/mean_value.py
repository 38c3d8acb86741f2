"""The mean-value form: I(s + w) = I(s) + g w, for a g among the gradients between the two points.

In a cell, the slope along x is the difference of two columns, interpolated along y. The range of g
must cover every cell that the box touches, and it multiplies the whole distance from the centre.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from boundprop.enclosure import Enclosure
from boundprop.rounding import gamma
from boundprop.specs.geometry.coordinates import Sources
from boundprop.specs.geometry.interval import ball, extremes


def mean_value_form(images: Tensor, owner: Tensor, sources: Sources) -> Enclosure:
    """T x C x 1 values, for T sources in float64, one to a box, that read the images `owner`."""
    middle, (lower, upper) = sources.centre[..., 0], (end[..., 0] for end in sources.ends())
    centre, error = ball(*extremes(images, owner, middle, middle), images.dtype)
    slopes, count = [], sources.radius.shape[1]
    for axis, padding in enumerate(((1, 1, 0, 0), (0, 0, 1, 1))):
        differences = pad(images, padding).diff(dim=3 - axis)  # entry k is the cell that ends at k
        first, last = lower.clone(), upper.clone()
        first[axis], last[axis] = lower[axis].floor() + 1, upper[axis].floor() + 1
        gradient, spread = ball(*extremes(differences, owner, first, last), images.dtype)
        spread = spread + gamma(4, images.dtype) * gradient.abs()
        error = error + spread * sources.reach[axis] + gradient.abs() * sources.error[axis]
        slopes.append(gradient[:, None] * sources.slopes[axis])
    generators = torch.add(*slopes)
    error = error * (1 + gamma(count + 10, images.dtype))
    return Enclosure(centre[..., None], generators[..., None], error[..., None], sources.radius)
