"""The choice of a plan, from the shape of the specification alone."""

import math
import os
from dataclasses import dataclass

from boundprop.domains import Crown, Domain, Graph
from boundprop.layers import Activation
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
        return [Stage(Crown("forward"), splits)]
    if splits and few <= _SEVERAL:
        return [Stage(Crown("forward")), Stage(Crown(), splits)]
    bounds = [Stage(Crown("forward")), Stage(Crown())]
    if not branches:
        return [*bounds, Stage(Crown(steps=_STEPS))]
    if splits and not _piecewise_affine(graph):
        return [*bounds, Stage(Crown(steps=_STEPS)), Stage(Crown(), splits)]
    return [*bounds, Stage(Rooting(steps=_STEPS)), Stage(Multipliers(), NeuronSplits())]


def _piecewise_affine(graph: Graph) -> bool:
    """Whether a subproblem with no unstable neuron is bounded exactly."""
    layers = (graph.nodes[k].layer for k in graph.activations)
    exact = graph.head <= graph.pipeline.steps[0].exact
    return exact and all(isinstance(x, Activation) and x.piecewise_linear for x in layers)
