"""The choice of a plan, from the shape of the specification alone."""

import math
import os
from dataclasses import dataclass

from boundprop.domains import Crown, Domain, Graph
from boundprop.layers import Activation
from boundprop.search.attribution import AttributedSplits
from boundprop.search.clauses import Mixing
from boundprop.search.neurons import Multipliers, NeuronSplits, Rooting
from boundprop.search.parameters import ParameterSplits
from boundprop.search.plan import Splitter, Stage
from boundprop.specs import checks

# Up to this many parameters, many cheap bounds beat fewer tight ones.
_FEW = int(os.environ.get("FEW", 3))
# Up to this many, halving boxes beats splitting neurons.
_SEVERAL = 6
_STEPS = 20


@dataclass(frozen=True)
class Branch:
    """Options of the search.

    Attributes:
        survey: Go on after a counterexample, until each parameter's range is mapped into proved
            and broken parts to within 1 / survey of its width. 0 stops at the first.
    """

    survey: int = 0

    def __post_init__(self) -> None:
        checks.whole("survey", self.survey, 0)


def plan(graph: Graph, domain: Domain | None, branch: Branch | None) -> list[Stage]:
    pipeline = graph.pipeline
    narrow = sum(step.region.size for step in pipeline.steps if step.narrow)
    splits = ParameterSplits(pipeline) if branch and narrow else None
    neurons = Stage(Multipliers(), NeuronSplits())
    if isinstance(domain, Crown) and branch and not narrow:
        return [Stage(Rooting(**vars(domain))), neurons]
    if domain is not None:
        return [Stage(domain, splits)]
    warps = any(step.grain() is not None for step in pipeline.steps)
    if splits and all(step.narrow for step in pipeline.steps) and warps:
        cheap = ParameterSplits(pipeline, patience=float(os.environ.get("PAT", 40)))
        return [Stage(Crown("forward"), cheap), Stage(Crown(), splits)]
    if warps:
        return [Stage(Crown(), splits)]
    return _unwarped(graph, narrow, splits, bool(branch))


def _unwarped(graph: Graph, narrow: int, splits: Splitter | None, branches: bool) -> list[Stage]:
    few = narrow if narrow == sum(graph.pipeline.region.sizes) else math.inf
    if splits and few <= _FEW:
        return [Stage(Mixing("forward"), splits)]
    if splits and few <= _SEVERAL:
        return [
            Stage(Crown("forward")),
            Stage(Mixing(), AttributedSplits(graph.pipeline) if _exact(graph) else splits),
        ]
    bounds = [Stage(Crown("forward")), Stage(Crown())]
    if not branches:
        return [*bounds, Stage(Crown(steps=_STEPS))]
    if splits and not (_exact(graph) and _piecewise_linear(graph)):
        return [*bounds, Stage(Crown(steps=_STEPS)), Stage(Crown(), splits)]
    return [*bounds, Stage(Rooting(steps=_STEPS)), Stage(Multipliers(), NeuronSplits())]


def _exact(graph: Graph) -> bool:
    """Whether the input's enclosure loses nothing but rounding."""
    return graph.head <= graph.pipeline.steps[0].exact


def _piecewise_linear(graph: Graph) -> bool:
    layers = (graph.nodes[k].layer for k in graph.activations)
    return all(isinstance(layer, Activation) and layer.piecewise_linear for layer in layers)
