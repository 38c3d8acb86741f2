"""The choice of a plan, from the shapes of the specification and the network alone."""

from dataclasses import dataclass

from boundprop.domains import Crown, Domain, Graph
from boundprop.layers import Activation
from boundprop.search.attribution import AttributedSplits, LeadingSplits
from boundprop.search.clauses import Mixing
from boundprop.search.neurons import Multipliers, NeuronSplits, Rooting
from boundprop.search.parameters import ParameterSplits
from boundprop.search.plan import Splitter, Stage
from boundprop.specs import checks

# Up to this many parameters, many cheap bounds beat fewer tight ones.
_FEW = 3
# Up to this many, halving boxes beats splitting neurons. On a small network it does so for longer.
_SEVERAL, _SEVERAL_IF_SMALL, _SMALL = 6, 12, 1000
_STEPS = 20
# A warp's box that seems to need more cheap bounds than this gets CROWN. The estimate is a low one.
_PATIENCE = 10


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
    pipeline, narrow = graph.pipeline, graph.pipeline.carried
    splits = ParameterSplits(pipeline) if branch and narrow else None
    if isinstance(domain, Crown) and branch and not narrow:
        return [Stage(Rooting(**vars(domain))), Stage(Multipliers(), NeuronSplits())]
    if domain is not None:
        return [Stage(domain, splits)]
    warps = any(step.grain() is not None for step in pipeline.steps)
    if splits and all(step.narrow for step in pipeline.steps) and warps:
        cheap = ParameterSplits(pipeline, patience=_PATIENCE)
        return [Stage(Crown("forward"), cheap), Stage(Crown(), AttributedSplits(pipeline))]
    if warps:
        return [Stage(Crown(), splits)]
    return _unwarped(graph, narrow, splits, bool(branch))


def _unwarped(graph: Graph, narrow: int, splits: Splitter | None, branches: bool) -> list[Stage]:
    pipeline, optimized = graph.pipeline, Stage(Crown(steps=_STEPS))
    forward, crown = Stage(Crown("forward")), Stage(Crown())
    neurons = [Stage(Rooting(steps=_STEPS)), Stage(Multipliers(), NeuronSplits())]
    if not branches:
        return [forward, crown, optimized]
    if narrow < sum(pipeline.region.sizes):
        leading = LeadingSplits(pipeline) if 0 < narrow <= _SEVERAL else None
        return [forward, Stage(Crown(), leading), *neurons]
    if narrow <= _FEW:
        return [Stage(Mixing("forward"), splits)]

    exact = graph.head <= pipeline.steps[0].exact
    halving = Stage(Mixing(), AttributedSplits(pipeline) if exact else splits)
    small = sum(graph.nodes[k].size for k in graph.activations) <= _SMALL
    if narrow <= (_SEVERAL_IF_SMALL if small else _SEVERAL):
        return [forward, halving]
    # Only then does splitting every neuron leave an exact problem.
    if exact and _piecewise_linear(graph):
        return [forward, crown, *neurons]
    return [forward, crown, optimized, halving]


def _piecewise_linear(graph: Graph) -> bool:
    layers = (graph.nodes[k].layer for k in graph.activations)
    return all(isinstance(layer, Activation) and layer.piecewise_linear for layer in layers)
