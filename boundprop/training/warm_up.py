"""What makes certified training start well: a growing radius, and the advice of Shi et al. (2021).

An interval's width grows by the sum of |W| along a row, at each layer. The usual initialisations
make that sum grow as the square root of the fan-in n. With weights of deviation sqrt(2 pi) / n it
is 2, which a ReLU then halves. Two regularisers keep things so while the radius grows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from boundprop.domains.sweep import Ends, Sweep
from boundprop.errors import SpecError
from boundprop.layers import Activation, ReLU
from boundprop.specs import checks

# A ratio that ought to be 1 is penalised once it is below this.
TOLERANCE = 0.5
# The regularisers compare widths, which at a smaller share of the radius are mostly rounding.
LEAST_RADIUS = 0.01


@dataclass(frozen=True)
class Schedule:
    """The share of the radius: e^beta / (e^beta + (1 - e)^beta), as e runs from 0 to 1.

    Attributes:
        start, end: When e leaves 0 and when it reaches 1, as shares of the whole training.
            `Schedule(0, 0)` trains at the full radius throughout.
    """

    start: float = 0.07
    end: float = 0.8
    beta: float = 1.5

    def __post_init__(self) -> None:
        start, end = checks.span("the schedule", (self.start, self.end))
        if start < 0 or end > 1:
            raise SpecError(f"the schedule's start and end are shares of 1, not {start:g}, {end:g}")
        checks.positive("beta", self.beta)

    def __call__(self, done: float) -> float:
        """The share of the radius, once the share `done` of the training is over."""
        if done >= self.end:
            return 1.0
        if done <= self.start:
            return 0.0
        e = (done - self.start) / (self.end - self.start)
        return e**self.beta / (e**self.beta + (1 - e) ** self.beta)


def initialise(model: nn.Module) -> nn.Module:
    """Redraw the weights of every convolution and linear layer but the last. Returns `model`."""
    layers = [m for m in model.modules() if isinstance(m, nn.Conv1d | nn.Conv2d | nn.Linear)]
    for layer in layers[:-1]:
        nn.init.normal_(layer.weight, std=math.sqrt(2 * math.pi) / layer.weight[0].numel())
    return model


def tightness(sweep: Sweep) -> Tensor:
    """Penalises each layer whose intervals are, on average, much wider than the input's."""
    first = 2 * sweep.extents[sweep.graph.entry].deviation.mean()
    ratios = [first / (upper - lower).mean() for lower, upper in _ranges(sweep, Activation)]
    return sum(map(_shortfall, ratios), first.new_zeros(())) / max(len(ratios), 1)


def balance(sweep: Sweep) -> Tensor:
    """Penalises each ReLU layer whose active and inactive neurons differ in mass or variance."""
    layers = list(_ranges(sweep, ReLU))
    total = sweep.extents[sweep.graph.entry].deviation.new_zeros(())
    for lower, upper in layers:
        centre, active, inactive = (lower + upper) / 2, lower > 0, upper < 0
        if active.any() and inactive.any():
            for measure in (centre.abs(), (centre - centre.mean()).square()):
                on, off = (measure * active).sum(), (measure * inactive).sum()
                total = total + _shortfall(torch.minimum(on, off) / torch.maximum(on, off))
    return total / max(len(layers), 1)


def _ranges(sweep: Sweep, kind: type) -> Iterator[Ends]:
    """The bounds before each activation of that kind in the network itself."""
    for k in sweep.graph.activations:
        if k > sweep.graph.entry and isinstance(sweep.graph.nodes[k].layer, kind):
            yield sweep.ranges[k]


def _shortfall(ratio: Tensor) -> Tensor:
    return (1 - ratio / TOLERANCE).relu()
