"""Splits of neurons (beta-CROWN).

A root's forward pass and intermediate bounds are computed once. Its subproblems share that record,
each prove one clause, and differ only in the ranges of the root's unstable neurons. A split cuts
one range in two, and reaches the bound through that neuron's lines and its multiplier.
"""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains import Bound, Boxes, Crown, Graph, Request, State
from boundprop.domains.dual import Core, Objective, ascend, certify
from boundprop.domains.margins import Margins
from boundprop.rounding import Precision
from boundprop.search.branching import Cuts, next_cuts
from boundprop.search.evidence import Evidence
from boundprop.search.frontier import Subproblems
from boundprop.search.leaves import solved
from boundprop.search.plan import Splitter
from boundprop.specs.properties import Clauses

# A clause's first subproblem has no parent's dual to start from, so its steps are multiplied.
_FIRST_STEPS = 4
_CHUNK = 128
# Of a chunk's minimisers, only those of the leaves and of the lowest bounds are probed.
_PROBES = 4


class Root:
    """What the subproblems of one root share. It keys their state, and lives as long as they do."""

    def __init__(self, core: Core, ranges: State) -> None:
        self.core, self._ranges = core, ranges
        self._precise: Core | None = None

    def precise(self, boxes: Boxes, clauses: Clauses, request: Request) -> Core:
        """The same neurons in float64, for leaves: no split can make room for their rounding."""
        if self._precise is None:
            precision = replace(request.precision, dtype=torch.float64, centre=torch.float64)
            request = replace(request, precision=precision, state=self._ranges, goal=None)
            sweep = Crown("forward").bound(self.core.sweep.graph, boxes, clauses, request).sweep
            self._precise = Core(sweep, 0, like=self.core)
        return self._precise

    def keyed(self, named: dict[str, Tensor]) -> State:
        return {(name, self): value for name, value in named.items()}


def _opened(state: State) -> tuple[Root, dict[str, Tensor]]:
    """The root of some subproblems, and their "lower" and "upper" ranges, dual and next cuts."""
    _, root = next(iter(state))
    assert isinstance(root, Root)
    return root, {name: value for (name, _), value in state.items()}


@dataclass(frozen=True)
class Rooting(Crown):
    """Bounds one root at a time, and hands down its record."""

    cheap_splits = 5
    follows_splits = False

    def chunk(self, graph: Graph, precision: Precision) -> int:
        return 1

    def state(self, bound: Bound) -> State:
        core = bound.core or Core(bound.sweep, 0)
        root = Root(core, Crown().state(bound))
        return root.keyed({"lower": core.lower, "upper": core.upper})


@dataclass(frozen=True, eq=False)
class _Bound(Bound):
    """Every row of a subproblem's clause carries the bound of the clause, not one of its own."""

    state: State | None = None


@dataclass(frozen=True)
class Multipliers(Crown):
    """Bounds the one open clause of each subproblem of a root, and chooses its next cut."""

    steps: int = 10

    def chunk(self, graph: Graph, precision: Precision) -> int:
        return min(_CHUNK, 4 * Crown("interval", memory=self.memory).chunk(graph, precision))

    def bound(self, graph: Graph, boxes: Boxes, clauses: Clauses, request: Request) -> Bound:
        if request.goal is None:
            return super().bound(graph, boxes, clauses, request)
        (root, state), (goal, clause) = _opened(request.state), request.goal.max(1)
        core, ranges = root.core, {name: state.pop(name) for name in ("lower", "upper")}
        core.condense()

        objective = _objective(core, clauses, clause, ranges)
        start = {name: value for name, value in state.items() if name not in Cuts._fields}
        solution = ascend(core, objective, self.steps * (1 if start else _FIRST_STEPS), goal, start)
        lower, t = certify(core, objective, solution.proposal).lower, solution.found.t.double()
        cuts = next_cuts(core, objective, solution)

        leaves = (cuts.neuron < 0) & (lower <= goal)
        for b in leaves.nonzero()[:, 0].tolist():
            precise = root.precise(boxes[:1], clauses[:1], request)
            one = _objective(precise, clauses, clause, ranges)[b : b + 1]
            if (leaf := solved(precise, one)) is not None:
                lower[b], t[b] = certify(precise, one, leaf.proposal).lower[0], leaf.t

        points = core.sweep.centres[core.part] + t
        probed = leaves | (lower.argsort().argsort() < _PROBES)
        count, size = clauses.bias.shape[1:]
        rows = torch.where(F.one_hot(clause, count).bool(), lower[:, None], -math.inf)
        rows = rows.repeat_interleave(size, 1)
        return _Bound(
            lower=rows,
            offset=rows,
            coefficients=t.new_zeros(()).expand(*rows.shape, t.shape[1]),
            centre=goal[:, None].expand_as(rows),
            sweep=core.sweep,
            points=points.masked_fill(~probed[:, None], math.nan),
            state=root.keyed(ranges | solution.dual | cuts._asdict()),
        )

    def state(self, bound: Bound) -> State:
        assert isinstance(bound, _Bound) and bound.state
        return bound.state


def _objective(
    core: Core, clauses: Clauses, clause: Tensor, ranges: dict[str, Tensor]
) -> Objective:
    margins, shape = Margins(core.sweep, clauses[:1]), clauses.bias.shape[1:]
    base, rows = (x[0].unflatten(0, shape)[clause] for x in (margins.base, margins.rows))
    return Objective(ranges["lower"], ranges["upper"], base, rows)


class NeuronSplits(Splitter):
    """Makes the cuts that `Multipliers` chose."""

    def entering(self, roots: Subproblems) -> Subproblems:
        root, clause = roots.open.nonzero().unbind(1)
        return replace(roots[root], open=F.one_hot(clause, roots.open.shape[1]).bool())

    def divisible(self, evidence: Evidence) -> Tensor:
        return _opened(evidence.parents.state)[1]["neuron"] >= 0

    def children(self, evidence: Evidence, parents: Subproblems) -> Subproblems:
        twice = torch.arange(2 * len(parents), device=parents.index.device) // 2
        (root, state), children = _opened(parents.state), parents[twice]
        lower, upper = Cuts(state["neuron"], state["point"]).divide(state["lower"], state["upper"])
        return replace(
            children, state=children.state | root.keyed({"lower": lower, "upper": upper})
        )
