"""Splits of the parameter box that follow each neuron's loss back to the parameters.

A neuron's relaxation costs the bound its gap times its coefficient. That cost is shared among the
parameters as they share the neuron's range. Both come from the network with every activation
replaced by its chord, at the price of d + 1 passes. That is cheap beside back-substitution.
"""

import torch
from torch import Tensor

from boundprop.layers import Activation
from boundprop.rounding import floor
from boundprop.search.evidence import Evidence
from boundprop.search.parameters import ParameterSplits, normalized

# A few parameters lead while they account for this share of the linear bound's fall.
_LEADING = 0.2


class AttributedSplits(ParameterSplits):
    """For specifications whose steps are all narrow. It does not see an enclosure's own error."""

    def _suspicion(self, evidence: Evidence, width: Tensor) -> Tensor:
        return normalized(_losses(evidence, width))


class LeadingSplits(ParameterSplits):
    """For a few parameters beside a wide step: splits them only while they matter beside it."""

    def divisible(self, evidence: Evidence) -> Tensor:
        own = evidence.fall[:, self.axes].sum(1)
        return super().divisible(evidence) & (own > _LEADING * evidence.fall.sum(1))


def _losses(evidence: Evidence, width: Tensor) -> Tensor:
    """B x d: each parameter's share in what the relaxations cost the deciding row."""
    sweep, at, (count, d) = evidence.bound.sweep, evidence.position, width.shape
    graph, bands, moves, shares = sweep.graph, {}, dict[int, Tensor](), {}
    for k, node in enumerate(graph.nodes):
        if k in graph.stops:
            generators = sweep.forms[k].generators.expand(len(sweep), d, *node.shape)
            moves[k] = generators[at] * width.to(sweep.dtype).view(count, d, *[1] * len(node.shape))
        elif node.layer is None or node.inputs[0] not in moves:
            continue
        elif isinstance(node.layer, Activation):
            bands[k] = node.layer.band(*(end[at] for end in sweep.ranges[k]))
            size = moves[node.inputs[0]].abs().flatten(2)
            shares[k] = size / (size.sum(1, keepdim=True) + floor(sweep.dtype))
            moves[k] = moves[node.inputs[0]] * bands[k].slope[:, None]
        else:
            moved = node.layer.linear(*(moves[i].flatten(0, 1) for i in node.inputs))
            moves[k] = moved.unflatten(0, (count, d))

    row = graph.task.clauses.weight.flatten(1, 2)[evidence.parents.index, evidence.row]
    waiting, losses = {graph.output: row.to(sweep.dtype)}, torch.zeros_like(width)
    while waiting:
        k = max(waiting)
        a, node = waiting.pop(k), graph.nodes[k]
        if node.layer is None or k in graph.stops:
            continue
        if isinstance(node.layer, Activation):
            losses += (shares[k] @ (a.abs() * bands[k].half).reshape(count, -1, 1))[..., 0]
            parts: tuple[Tensor, ...] = (a * bands[k].slope,)
        else:
            parts = node.layer.transpose(a)
        for i, part in zip(node.inputs, parts, strict=True):
            waiting[i] = waiting[i] + part if i in waiting else part
    return losses
