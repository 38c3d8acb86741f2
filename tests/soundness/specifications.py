"""Random images, and random perturbations of every kind, from points to wide ranges."""

import math

import torch

import boundprop as bp
from boundprop.specs.properties import Clauses

PADDINGS = ["circular", "zeros", "replicate"]


def pictures(random, count, dtype):
    """Noise with black and white patches, where the clip bites."""
    shape = random.choice([(1, 5, 7), (1, 9, 10), (2, 8, 8), (3, 6, 5), (2, 11, 9)])
    return (torch.rand(count, *shape, dtype=torch.float64) * 1.5 - 0.3).clamp(0, 1).to(dtype)


def size(random, most):
    """Up to `most`: usually within a hundredth of it, and sometimes tiny or zero."""
    return most * 10 ** -random.choice(
        [random.uniform(0, 2)] * 8 + [random.uniform(2, 8), math.inf]
    )


def span(random, usual, most):
    """A range within 2 `most` of `usual`, which it need not hold."""
    middle, half = usual + random.choice([0, random.uniform(-most, most)]), size(random, most)
    return middle - half, middle + half


def radius(random, images, most):
    shape = random.choice([(), (), (len(images), 1, 1, 1), images.shape])
    return size(random, most) * (0.1 + torch.rand(shape, dtype=torch.float64))


def box(random, images):
    """A box in which a few pixels vary, or all."""
    varies = torch.rand(images.shape[1:]) < random.choice([0.04, 1])
    below, above = torch.rand(2, *images.shape, dtype=torch.float64) * size(random, 0.5) * varies
    return bp.Box(images - below, images + above)


def band(random):
    narrow = [bp.lowpass(1), bp.lowpass(2), bp.lowpass(2), bp.bandpass(1, 2)]
    return random.choice([*narrow, bp.highpass(2), bp.highpass(0)])


def field(kind, random, **options):
    options.setdefault("mode", "add")
    if "amplitude" not in options:
        options[random.choice(["eps", "pixel_eps"])] = size(random, 0.2)
        options["norm"] = random.choice(["amplitude", "box", "l2"])
    if kind is bp.Fourier:
        options["resolution"] = random.choice([1, 1, 2])
    return kind(band(random), channels=random.choice(["shared", "independent"]), **options)


def sectors(random, images):
    most = size(random, 0.1)
    amplitude, phase = (most * random.choice([0, 0.5, 1]), most), span(random, 0, math.pi)
    return field(bp.Fourier, random, amplitude=amplitude, phase=phase)


def kernel(random, images):
    matrix = random.choice([bp.box_blur(), bp.motion_blur(), bp.sharpen(), torch.randn(1, 3)])
    return bp.Kernel(matrix, span(random, 0.5, 0.25), random.choice(PADDINGS))


def mix(random, images):
    return bp.AmplitudeMix(torch.rand_like(images), band(random), span(random, 0.5, 0.25))


def blur(random, images):
    least = random.choice([0, random.random()])
    return bp.GaussianBlur(least, least + size(random, 1), random.choice(PADDINGS))


PERTURBATIONS = {
    "linf": lambda r, x: bp.Linf(radius(r, x, 0.3)),
    "l2": lambda r, x: bp.L2(radius(r, x, 1)),
    "l1": lambda r, x: bp.L1(radius(r, x, 3)),
    "box": box,
    "rotate": lambda r, x: bp.Rotate(*span(r, r.choice([0, 0, 90, -180]), 40)),
    "translate": lambda r, x: bp.Translate(span(r, 0, 2), span(r, 0, 2)),
    "scale": lambda r, x: bp.Scale(*span(r, 1, 0.3)),
    "shear": lambda r, x: bp.Shear(*span(r, 0, 0.5)),
    "light": lambda r, x: bp.Light(span(r, 1, 0.7), span(r, 0, 0.3)),
    "fourier": lambda r, x: field(bp.Fourier, r),
    "cosine": lambda r, x: field(bp.Cosine, r),
    "shading": lambda r, x: field(r.choice([bp.Fourier, bp.Cosine]), r, mode="multiply"),
    "sectors": sectors,
    "filter": lambda r, x: bp.Filter(band(r), span(r, 1, 0.4), span(r, 0, math.pi)),
    "mix": mix,
    "kernel": kernel,
    "blur": blur,
}


def perturbations(random, names, images):
    """The named perturbations. Of those that must come first, only the last one named is kept."""
    made = [PERTURBATIONS[name](random, images) for name in names]
    return [p for p in made if p.leading][-1:] + [p for p in made if not p.leading]


class Rows(bp.Property):
    """A property given in normal form, so that each input can have thresholds of its own."""

    def __init__(self, weight, bias):
        self.given = Clauses(weight, bias)

    def clauses(self, labels, count, outputs):
        return self.given
