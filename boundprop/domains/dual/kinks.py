"""A joint relaxation of all the kinks that a bound meets from their hollow side.

A chord charges each neuron its worst case, as if the parameters could drive every neuron to an end of
its range at once. With few parameters they cannot. Write x for the parameters, scaled to the unit
box or ball, with a leading 1. Back-substitution gives affine forms L x <= z - kink <= H x. So with
k, l >= 0, and any tau > 0,

    max(k (z - kink), l (kink - z)) <= max(k H x, -l L x) = (k H - l L) x / 2 + |v x| / 2,
    |v x| <= tau / 2 + (v x)^2 / (2 tau),    where v = k H + l L.

The sum over neurons is one quadratic form x' Q x, of the size of x. For any diagonal D with D - Q
positive semidefinite it is at most the trace of D, which is Shor's relaxation. Its primal lets each
entry of x be a unit vector; those vectors are found by a power iteration, and give tau and D.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains.backward import Substitution
from boundprop.domains.dual.passes import Group
from boundprop.domains.sweep import Sweep, total
from boundprop.regions import Cell
from boundprop.rounding import floor, gamma

# The length of the vectors, and how much of its old direction each keeps in a power iteration.
_RANK, _INERTIA = 6, 0.3
_ROW_ENTRIES = 2**20


class Hinges(NamedTuple):
    """For B objectives: the slopes k and l of each neuron, B x W, and the vectors, B x rank x (1 + d)."""

    rising: Tensor
    falling: Tensor
    vectors: Tensor


@dataclass(frozen=True, eq=False)
class Kinks:
    """The U neurons of a core, where each has a single kink in its range.

    Attributes:
        point, value: U. Where the kink is, and f there.
        left, bend: U. The slope before it, and the change of slope. Other neurons have no bend.
        forms: (1 + d) x 2 x U, in float64: L and H.
        radius: d. The scale of x.
        same: (1 + d) x (1 + d). Which entries of x share a unit ball.
    """

    point: Tensor
    value: Tensor
    left: Tensor
    bend: Tensor
    forms: Tensor
    radius: Tensor
    same: Tensor

    @classmethod
    def of(cls, sweep: Sweep, b: int, groups: list[Group]) -> "Kinks":
        cells = [cell[b : b + 1] for cell in sweep.cells]
        radius = torch.cat([cell.radius[0] for cell in cells])
        columns = zip(*(_described(sweep, b, group, radius) for group in groups), strict=True)
        same = torch.block_diag(radius.new_ones(1, 1), *map(_sharing, cells))
        return cls(*(torch.cat(column, -1) for column in columns), radius, same)  # type: ignore[call-arg]

    def first(self, width: int) -> "Kinks":
        names = ("point", "value", "left", "bend", "forms")
        return replace(self, **{name: getattr(self, name)[..., :width] for name in names})

    def start(self, count: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        vectors = torch.randn(1, _RANK, len(self.same), generator=generator, device="cpu")
        return self.normalized(vectors.to(self.same)).expand(count, -1, -1)

    def normalized(self, vectors: Tensor) -> Tensor:
        lengths = (vectors * vectors).sum(1, keepdim=True) @ self.same
        return vectors * lengths.clamp_min_(floor(vectors.dtype)).rsqrt_()

    def turned(self, vectors: Tensor, gradient: Tensor) -> Tensor:
        """One step of the power iteration."""
        return self.normalized(self.normalized(gradient).add_(vectors, alpha=_INERTIA))

    def minimize(self, coefficients: Tensor, hinges: Hinges) -> Tensor:
        """A sound lower bound on coefficients (t - t0) - sum(max(k H x, -l L x)), for B x d of them."""
        rising, falling, vectors = (x.double() for x in hinges)
        low, high = self.forms.unbind(1)
        linear = F.pad(coefficients.double() * self.radius, (1, 0))
        size = linear.abs().sum(1) + rising @ high.abs().sum(0) + falling @ low.abs().sum(0)
        linear = linear - (rising @ high.mT - falling @ low.mT) / 2
        v = torch.addcmul(rising[:, None] * high, falling[:, None], low)

        # |v x| / 2 = c |u x| / 2 <= (u x)^2 + c^2 / 16, with u = v / c.
        seen = vectors @ v.detach()
        least = (rising + falling).detach() * self.forms.detach().abs().sum((0, 1)) * 1e-4
        c = 2 * torch.maximum((seen * seen).sum(1).sqrt(), least).sqrt() + floor(torch.float32)
        u = v / c[:, None]
        border = F.pad(linear[:, None, 1:] / 2, (1, 0, 0, len(self.radius)))
        form = u @ u.mT - border - border.mT
        parabolas = (c * c).sum(1) / 16
        size = size + parabolas + (u * u).sum((1, 2)) * len(self.same)
        room = gamma(2 * u.shape[2] + len(self.same) + 16, torch.float64) * size
        terms = [linear[:, 0], -parabolas, -self._most(form, vectors), -room - floor(torch.float32)]
        return total(terms)

    def _most(self, form: Tensor, vectors: Tensor) -> Tensor:
        """An upper bound on x' form x. A factor of D - form is only a hint: its residual is charged."""
        same, fixed = self.same.double(), form.detach()
        members, finite = same.sum(0), fixed.nan_to_num(0.0, 0.0, 0.0)
        diagonal = ((vectors @ finite * vectors).sum(1) @ same).nan_to_num(0.0, 0.0, 0.0).relu()
        values, basis = torch.linalg.eigh(diagonal.diag_embed() - finite)
        shift = (-values[:, :1]).relu()
        factor = basis * (values + shift).relu().sqrt()[:, None]
        # Each ball has one entry of D, which the largest of its members' stands for.
        diagonal = ((diagonal + shift)[:, None] * same).amax(2)
        residual = (diagonal.diag_embed() - fixed - factor @ factor.mT).abs().sum((1, 2))
        size = fixed.abs().sum((1, 2)) + factor.abs().sum(1).square().sum(1) + diagonal.sum(1)
        most = (diagonal / members).sum(1) + residual
        most = most + gamma(len(same) ** 2 + 8, torch.float64) * (size + residual)
        return most + (vectors @ (form - fixed) * vectors).sum((1, 2))  # zero, with the gradient


def _described(sweep: Sweep, b: int, group: Group, radius: Tensor) -> tuple[Tensor, ...]:
    """The columns of `Kinks` for one group."""
    layer, ranges = group.layer, sweep.ranges[group.node]
    lower, upper = (end[b].flatten()[group.index].detach() for end in ranges)
    point, crossed = torch.zeros_like(lower), torch.zeros_like(lower)
    for kink in layer.breakpoints if layer.piecewise_linear else ():
        inside = (lower < kink) & (kink < upper)
        point, crossed = point.masked_fill(inside, kink), crossed + inside
    left = layer.chord(lower, point).detach()
    bend = torch.where(crossed == 1, layer.chord(point, upper).detach() - left, 0.0)

    wanted = torch.zeros_like(ranges[0], dtype=torch.bool).flatten(1)
    wanted[b, group.index] = True
    back = Substitution(sweep, sweep.graph.stops, _ROW_ENTRIES, keep=True)
    centre = sweep.extents[group.source].centre[b].flatten()[group.index].double()
    forms = []
    for sign in (1, -1):
        _, found = back.neurons(group.source, sign, wanted)
        assert found.coefficients is not None
        linear = found.coefficients.double() * radius
        room = gamma(len(radius) + 2, torch.float64) * linear.abs().sum(1) + floor(torch.float64)
        constant = total([sign * centre, -sign * point.double(), found.offset.double(), -room])
        forms.append(sign * torch.cat([constant[None], linear.mT]))
    both = torch.stack(forms, 1)
    usable = both.isfinite().all(0).all(0) & bend.isfinite()
    value = layer(point).detach()
    return (
        point,
        value,
        left.nan_to_num(),
        torch.where(usable, bend, 0.0),
        torch.where(usable, both, 0.0),
    )


def _sharing(cell: Cell) -> Tensor:
    """Which of a cell's parameters share a ball: the region's own groups, if the cell is all of it."""
    region, identity = cell.region, torch.ones_like(cell.radius[0]).diag()
    if not region.inscribed or cell.centre.any() or (cell.radius < region.upper).any():
        return identity
    groups = region.grouped(identity)
    return groups @ groups.mT
