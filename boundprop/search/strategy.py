"""The choice of a plan, from the shape of the specification alone."""

import os
from dataclasses import dataclass

from boundprop.domains import Crown, Domain
from boundprop.search.neurons import Multipliers, NeuronSplits, Rooting
from boundprop.search.parameters import ParameterSplits
from boundprop.search.plan import Stage
from boundprop.specs import checks
from boundprop.specs.pipeline import Pipeline

# Up to this many parameters, many cheap bounds beat fewer tight ones.
_FEW = int(os.environ.get("FEW", 3))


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


def plan(pipeline: Pipeline, domain: Domain | None, branch: Branch | None) -> list[Stage]:
    narrow = sum(step.region.size for step in pipeline.steps if step.narrow)
    splits = ParameterSplits(pipeline) if branch and narrow else None
    if domain is not None:
        return [Stage(domain, splits)]
    warps = any(step.grain() is not None for step in pipeline.steps)
    if splits and all(step.narrow for step in pipeline.steps) and (warps or narrow <= _FEW):
        return [Stage(Crown("forward"), splits)]
    if warps:
        return [Stage(Crown(), splits)]
    if os.environ.get("NEURONS") and branch:
        return [Stage(Crown("forward")), Stage(Crown()), Stage(Rooting(steps=20)), Stage(Multipliers(), NeuronSplits())]
    return [Stage(Crown("forward")), Stage(Crown(), splits)]
