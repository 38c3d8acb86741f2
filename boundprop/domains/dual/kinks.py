"""A joint relaxation of all the kinks that a bound meets from their hollow side.

A chord charges each neuron its worst case, as if the parameters could drive every neuron to an end
of its range at once. They cannot. Write x for the parameters, scaled to the unit box or ball, with
a leading 1. Back-substitution gives affine forms L x <= z - kink <= H x. So with k, l >= 0, and any
tau > 0,

    max(k (z - kink), l (kink - z)) <= max(k H x, -l L x) = (k H - l L) x / 2 + |v x| / 2,
    |v x| <= tau / 2 + (v x)^2 / (2 tau),    where v = k H + l L.

The sum over neurons is one convex quadratic in x, whose maximum has a semidefinite bound.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains.backward import Substitution
from boundprop.domains.dual.passes import Group
from boundprop.domains.dual.quadratic import RANK, Balls
from boundprop.domains.sweep import Sweep
from boundprop.regions import Cell
from boundprop.rounding import floor, gamma, total

_ROW_ENTRIES = 2**20


class Hinges(NamedTuple):
    """The slopes k and l of each neuron, B x J, and the vectors for x, B x rank x (1 + P)."""

    rising: Tensor
    falling: Tensor
    vectors: Tensor


@dataclass(frozen=True, eq=False)
class Kinks:
    """The first J neurons of a core.

    Attributes:
        point, value: J. Where the kink is, and f there.
        left, bend: J. The slope before it, and the change of slope. A neuron has no bend unless its
            range holds exactly one kink.
        forms: 2 x J x (1 + P), in float64: L and H.
        radius: P. The scale of x.
    """

    point: Tensor
    value: Tensor
    left: Tensor
    bend: Tensor
    forms: Tensor
    radius: Tensor
    balls: Balls

    @classmethod
    def of(cls, sweep: Sweep, b: int, groups: list[Group]) -> "Kinks":
        cells, radius = [cell[b : b + 1] for cell in sweep.cells], sweep.radii[b]
        columns = zip(*(_described(sweep, b, group, radius) for group in groups), strict=True)
        point, value, left, bend, low, high = map(torch.cat, columns)
        numbers = [groups[0].neurons.new_zeros(1)]
        for cell in cells:
            numbers.append(numbers[-1].max() + 1 + _balls(cell))
        balls = Balls(torch.cat(numbers), int(numbers[-1].max()) + 1)
        return cls(point, value, left, bend, torch.stack([low, high]), radius, balls)

    def __len__(self) -> int:
        return len(self.point)

    def first(self, width: int) -> "Kinks":
        columns = {name: getattr(self, name)[:width] for name in ("point", "value", "left", "bend")}
        return replace(self, forms=self.forms[:, :width], **columns)

    def start(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        vectors = torch.randn(1, RANK, self.forms.shape[2], generator=generator, device="cpu")
        return self.balls.normalized(vectors.to(self.radius)).expand(count, -1, -1)

    def minimize(self, coefficients: Tensor, hinges: Hinges) -> Tensor:
        """B sound lower bounds on coefficients (t - t0) - sum(max(k H x, -l L x))."""
        rising, falling, vectors = (x.double() for x in hinges)
        low, high = self.forms
        linear = F.pad(coefficients.double() * self.radius, (1, 0))
        sizes = rising * high.abs().sum(1) + falling * low.abs().sum(1)
        size = linear.abs().sum(1) + sizes.sum(1)
        linear = (rising @ high - falling @ low) / 2 - linear
        v = torch.addcmul(rising[..., None] * high, falling[..., None], low)

        # |v x| / 2 = c |u x| / 2 <= (u x)^2 + c^2 / 16, with u = v / c and c^2 = 4 tau.
        with torch.no_grad():
            tau = torch.maximum((vectors @ v.mT).square().sum(1).sqrt(), 1e-4 * sizes)
            c = 2 * tau.sqrt() + floor(torch.float32)
        most = self.balls.maximize(v / c[..., None], linear, vectors)
        parabolas = (c * c).sum(1) / 16
        room = gamma(2 * len(self) + 16, torch.float64) * (2 * size + parabolas)
        return total([-most, -parabolas, -room - floor(torch.float32)])


def _described(sweep: Sweep, b: int, group: Group, radius: Tensor) -> tuple[Tensor, ...]:
    """The columns of `Kinks` for one group."""
    layer, ranges = group.layer, sweep.ranges[group.node]
    lower, upper = (end[b].flatten()[group.neurons].detach() for end in ranges)
    point, crossed = torch.zeros_like(lower), torch.zeros_like(lower)
    for kink in layer.breakpoints if layer.piecewise_linear else ():
        inside = (lower < kink) & (kink < upper)
        point, crossed = point.masked_fill(inside, kink), crossed + inside
    left = layer.chord(lower, point).detach()
    bend = torch.where(crossed == 1, layer.chord(point, upper).detach() - left, 0.0)

    wanted = torch.zeros_like(ranges[0], dtype=torch.bool).flatten(1)
    wanted[b, group.neurons] = True
    back = Substitution(sweep, sweep.graph.narrow_stops, _ROW_ENTRIES, keep=True)
    centre = sweep.extents[group.source].centre[b].flatten()[group.neurons].double()
    forms = []
    for sign in (1, -1):
        _, found = back.neurons(group.source, sign, wanted)
        assert found.coefficients is not None
        linear = found.coefficients.double() * radius
        room = gamma(len(radius) + 2, torch.float64) * linear.abs().sum(1) + floor(torch.float64)
        constant = total([sign * centre, -sign * point.double(), found.offset.double(), -room])
        forms.append(sign * torch.cat([constant[:, None], linear], 1))
    usable = torch.cat(forms, 1).isfinite().all(1) & bend.isfinite()
    low, high = (torch.where(usable[:, None], form, 0.0) for form in forms)
    bend = torch.where(usable, bend, 0.0)
    return point, layer(point).detach(), left.nan_to_num(), bend, low, high


def _balls(cell: Cell) -> Tensor:
    """The ball of each parameter: its group in the region, if the cell is all of a round one."""
    region, radius = cell.region, cell.radius[0]
    if not region.inscribed or cell.centre.any() or (radius < region.upper).any():
        return torch.arange(len(radius), device=radius.device)
    return region.groups()
