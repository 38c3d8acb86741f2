"""The choice of number formats: the cheapest whose rounding is small beside the margin."""

import math
from contextlib import suppress

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains import Boxes, Domain, Graph, Request, in_chunks
from boundprop.rounding import Precision

# Rounding may take this share of a margin before a wider format is worth its cost.
_TOLERATED = 0.15


class Precisions:
    """Float32, then float32 around a float64 centre, then float64.

    What rounding costs at each level is measured, when first needed, by bounding a single point.
    """

    def __init__(self, graph: Graph, domain: Domain, execution: torch.dtype | None) -> None:
        self.graph, self.domain = graph, domain
        single, double = torch.float32, torch.float64
        formats = ((single, single), (single, double), (double, double))
        self.levels = [Precision(dtype, centre, execution) for dtype, centre in formats]
        images = graph.pipeline.images
        self._cost = images.new_full((len(self.levels), len(images)), math.nan)

    def suitable(self, index: Tensor, scale: Tensor, least: int) -> Tensor:
        """For subproblems of the inputs `index`, the level that resolves margins of `scale`."""
        chosen = torch.full_like(index, least)
        for level in range(least, len(self.levels) - 1):
            here = (chosen == level).nonzero()[:, 0]
            cost = self._measured(level, index[here])
            coarse = (cost > _TOLERATED * scale[here]) | cost.isinf()
            chosen[here[coarse]] += 1
        return chosen

    def _measured(self, level: int, index: Tensor) -> Tensor:
        cost, graph = self._cost[level], self.graph
        missing = index[cost[index].isnan()].unique()
        request = Request(self.levels[level], "closed")

        def measure(part: slice) -> None:
            inputs = missing[part]
            point, clauses = graph.pipeline.mildest(inputs), graph.task.clauses[inputs]
            bound = self.domain.bound(graph, Boxes(inputs, point, point), clauses[:, :1], request)
            cost[inputs] = (bound.centre - bound.lower).amax(1).nan_to_num(math.inf, math.inf)

        with suppress(clock.OutOfTime):  # what stays unmeasured stays at its level
            in_chunks(measure, len(missing), self.domain.chunk(graph, request.precision))
        return cost[index]
