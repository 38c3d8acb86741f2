"""A sound bound from any multipliers.

Back-substitution stops at each unstable neuron with some coefficient a on its output y, and starts
again with the multiplier nu on its input z. What that leaves out is a y - nu z, with y = f(z): a
function of one variable, which is minimised over the neuron's range. With nu = a slope this is
CROWN; any other part of nu prices the ends of the range, which is how a split takes effect.
A neuron's hinge is added to that function, and taken off again by the joint relaxation.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains.backward import Substitution
from boundprop.domains.dual.core import Core, Objective
from boundprop.domains.dual.kinks import Hinges
from boundprop.domains.dual.lagrangian import Proposal
from boundprop.domains.dual.mixture import mixed
from boundprop.domains.dual.passes import Group
from boundprop.domains.rows import Rows
from boundprop.layers import Activation
from boundprop.rounding import floor, gamma, proved, total


class Certified(NamedTuple):
    """For B objectives: clause >= offset + coefficients (t - t0) >= lower, on their ranges."""

    lower: Tensor
    offset: Tensor
    coefficients: Tensor


def certify(core: Core, objective: Objective, proposal: Proposal) -> Certified:
    """The bounds that a proposal proves, whatever its numbers are."""
    sweep, graph, count = core.sweep, core.sweep.graph, len(objective)
    groups, nu = core.within(objective.width), proposal.nu.to(sweep.dtype)
    owner = torch.tensor([core.part.start], device=nu.device)
    base, rows = objective.base[:, 0], objective.rows
    if rows is not None:
        deviation = sweep.extents[graph.output].deviation[core.part]
        base, rows = mixed(objective.base, rows, proposal.weights, deviation)
    values = {} if rows is None else {graph.output: rows}
    for group in groups:
        before = values.get(group.source, nu.new_zeros(count, graph.nodes[group.source].size))
        values[group.source] = before.index_add(1, group.neurons, nu[:, group.span])
    start = {
        k: Rows(x.view(1, count, *graph.nodes[k].shape), graph.nodes[k].shape, owner)
        for k, x in values.items()
    }

    seen = {group.node: torch.zeros_like(nu[:, group.span]) for group in groups}
    indices = {group.node: group.neurons for group in groups}

    def watch(k: int, rows: Rows) -> None:
        if k in indices:
            seen[k] = rows.values.reshape(count, -1).gather(1, indices[k].expand(count, -1))

    stops, lines = graph.narrow_stops, core.lines.__getitem__
    found = Substitution(sweep, stops, 1, keep=True, lines=lines, watch=watch)(start)
    assert found.coefficients is not None
    hinges, kinks, coefficients = proposal.hinges, core.kinks, found.coefficients[0]
    lower, offset = found.lower[0].double(), found.offset[0].double()
    if hinges and kinks:
        kinks = kinks.first(objective.width)
        rising, falling = (torch.where(kinks.bend != 0, x.relu(), 0.0) for x in hinges[:2])
        hinges = Hinges(rising, falling, hinges.vectors)
        lower = offset = total([offset, kinks.minimize(coefficients, hinges)])
        coefficients = torch.zeros_like(coefficients)
    terms = [_left_out(core, objective, group, seen[group.node], nu, hinges) for group in groups]
    lower, offset = (proved(total([base, x, *terms])) for x in (lower, offset))
    empty = (objective.lower > objective.upper).any(1)
    return Certified(lower.masked_fill(empty, math.inf), offset, coefficients)


def _left_out(
    core: Core, objective: Objective, group: Group, a: Tensor, nu: Tensor, hinges: Hinges | None
) -> Tensor:
    """A lower bound on the group's sum of a (y - centre) - nu (z - centre) + push z + hinge."""
    sweep, span = core.sweep, group.span

    def own(x: Tensor) -> Tensor:
        return x[core.part].flatten()[group.neurons].double()

    a, nu = a.double(), nu[:, span].double()
    lower, upper = objective.lower[:, span].double(), objective.upper[:, span].double()
    pull = nu if objective.push is None else nu - objective.push[:, span]
    size = pull.abs()
    if hinges and core.kinks and span.stop <= len(core.kinks):
        rising, falling = hinges.rising[:, span].double(), hinges.falling[:, span].double()
        kink = core.kinks.point[span].double()
        middle = kink.clamp(lower, upper)
        # Each arm of the hinge is below it everywhere, so they may change over anywhere.
        before = _least(group.layer, a, pull + falling, lower, middle) + falling * kink
        after = _least(group.layer, a, pull - rising, middle, upper) - rising * kink
        least = torch.minimum(before, after)
        size = (size + rising + falling) * (torch.maximum(-lower, upper) + kink.abs())
    else:
        least = _least(group.layer, a, pull, lower, upper)
        size = size * torch.maximum(-lower, upper)

    z, y = sweep.extents[group.source], sweep.extents[group.node]
    sums = least.sum(1) + nu @ own(z.centre) - a @ own(y.centre)
    size = (least.abs() + 4 * size).sum(1) + nu.abs() @ own(z.centre).abs()
    size = size + a.abs() @ own(y.centre).abs()
    room = gamma(len(group.neurons) + 16, torch.float64) * size + floor(sweep.dtype)
    # Activations that share an input have their multipliers added up in the sweep's format.
    room = room + gamma(len(core.groups), sweep.dtype) * (nu.abs() @ own(z.deviation))
    if (stray := sweep.stray(group.node)) is not None:
        room = room + a.abs() @ own(stray) * (1 + gamma(len(group.neurons), torch.float64))
    return sums - room


def _least(f: Activation, a: Tensor, pull: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """The least a f(z) - pull z over a range, to a few roundings of itself and of pull z.

    That is a (f(z) - slope z) + rest z for any slope, and the best slope leaves no rest.
    """
    slope = (pull / a).detach().nan_to_num(0.0, 0.0, 0.0)
    least, most = f.offsets(lower, upper, slope)
    rest = a * slope - pull
    return torch.minimum(a * least, a * most) + torch.minimum(rest * lower, rest * upper)
