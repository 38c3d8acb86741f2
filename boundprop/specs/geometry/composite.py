"""One image under a whole list of geometric and light steps, as DeepG fits it.

A warp followed by light acts on each pixel alone, so each pixel can have pieces of its own. In any
other list a pixel depends on its neighbours' earlier values, and every piece costs a whole image.
"""

import math

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure, of_parameters
from boundprop.rounding import Precision
from boundprop.specs.geometry.light import Lighting
from boundprop.specs.geometry.violation import Family
from boundprop.specs.geometry.warp import Warp, Warped, shared
from boundprop.specs.perturbation import Relaxation
from boundprop.specs.pipeline import Pipeline

# The width of a light parameter that changes an image about as much as one grain of a warp.
LIGHT_GRAIN = 0.1
# Where pixels cannot be bounded one by one, a level of pieces holds about this many values.
DENSE_VALUES = 1 << 20


class Composite(Family):
    """The pixels of input `image` after every step and clip, over the whole ranges."""

    def __init__(self, pipeline: Pipeline, image: int) -> None:
        self.pipeline, steps = pipeline, pipeline.steps
        self.index = torch.tensor([image], device=pipeline.images.device)
        box = pipeline.region.lower[:1], pipeline.region.upper[:1]
        cells = pipeline.cells(self.index, *box, Precision(torch.float64, torch.float64))
        self.centre = torch.cat([cell.centre[0] for cell in cells])
        self.radius = torch.cat([cell.radius[0] for cell in cells])
        light = self.centre.new_full((2,), LIGHT_GRAIN)
        self.grain = torch.cat([s.grain() if isinstance(s, Warp) else light for s in steps])
        self.warped = None
        if isinstance(steps[0], Warp) and all(isinstance(step, Lighting) for step in steps[1:]):
            own = cells[0].centre[0], cells[0].radius[0]
            self.warped = Warped(steps[0], pipeline.images[image], *own)
        else:
            self.depth = max(2, int(math.log2(DENSE_VALUES / pipeline.images[0].numel())))

    def images(self, parameters: Tensor) -> Tensor:
        return self.pipeline.apply(parameters, self.index.expand(len(parameters)))

    def whole(self, centres: Tensor, radii: Tensor, relaxation: Relaxation) -> Enclosure:
        """The whole image over each of M x P boxes."""
        index, parameters = self.index.expand(len(centres)), self._parameters(centres, radii)
        if relaxation == "interval":
            flat = [Enclosure.within(t.centre, t.deviation, radii[:, :0]) for t in parameters]
            box = self._clipped(self.pipeline.enclose(index, flat, relaxation), -1)
            return Enclosure.within(box.centre, box.error, radii)
        return self._clipped(self.pipeline.enclose(index, parameters, relaxation), -1)

    def forms(
        self, centres: Tensor, radii: Tensor, piece: Tensor, pixel: Tensor
    ) -> list[Enclosure]:
        if self.warped is None:
            form = self.whole(centres, radii, "closed")
            generators = form.generators.flatten(2)[piece, :, pixel]
            centre, error = (part.flatten(1)[piece, pixel] for part in (form.centre, form.error))
            return [Enclosure(centre, generators, error, radii[piece])]

        own, index = len(self.warped.centre), self.index.expand(len(piece))
        parameters = self._parameters(centres[piece], radii[piece])
        forms = self.warped.forms(centres[:, :own], radii[:, :own], piece, pixel)
        forms = [self._clipped(shared(form, parameters[0]), 0) for form in forms]
        for k, step in enumerate(self.pipeline.steps[1:], 1):
            lit = [step.enclose(form, parameters[k], index, "closed") for form in forms]
            forms = [self._clipped(form, k) for form in lit]
        return forms

    def _parameters(self, centres: Tensor, radii: Tensor) -> list[Enclosure]:
        sizes = self.pipeline.region.sizes
        parts = enumerate(centres.split(sizes, 1))
        return [of_parameters(part, sum(sizes[:k]), radii) for k, part in parts]

    def _clipped(self, form: Enclosure, step: int) -> Enclosure:
        clip = self.pipeline.clips[step]
        return form if clip is None else form.through(clip)
