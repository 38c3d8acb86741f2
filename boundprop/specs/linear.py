"""Specifications with a linear encoder: between two clips, the image is affine in the parameters.

That holds when the first step is exact on a known image, and every later one only adds to it.
"""

import torch
from torch import Tensor

from boundprop.errors import SpecError
from boundprop.specs.perturbation import Additive
from boundprop.specs.pipeline import Pipeline

MAX_ENTRIES = 2**26


def check_linear(pipeline: Pipeline, purpose: str) -> None:
    first, *later = pipeline.steps
    if not first.exact or not all(isinstance(step, Additive) for step in later):
        raise SpecError(
            f"{purpose} needs a linear encoder: a pixel set, frequency set, fixed kernel or light, "
            "followed only by additive noise or fields. Warps and Gaussian blur have none"
        )


def affine_form(pipeline: Pipeline, k: int, n: int) -> tuple[Tensor, Tensor]:
    """Step k of input n as `offset + parameters @ columns`: 1 x *shape and P x *shape.

    A later step's form leaves out the incoming image.
    """
    step, image = pipeline.steps[k], pipeline.images[n, None] * (k == 0)
    size = step.region.size
    if size * image.numel() > MAX_ENTRIES:
        raise SpecError(
            f"an encoder from {size:,} parameters to {image.numel():,} pixels is past the limit "
            f"of {MAX_ENTRIES:,} entries"
        )
    probes = torch.eye(size + 1, size, dtype=image.dtype, device=image.device)
    index = torch.full((size + 1,), n, device=image.device)
    values = step.apply(image.expand(size + 1, *image.shape[1:]), probes, index)
    return values[-1:], values[:-1] - values[-1:]
