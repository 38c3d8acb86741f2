"""Splits of neurons (beta-CROWN).

A root's forward pass and intermediate bounds are computed once. Its subproblems share that record,
each prove one clause, and differ only in the ranges of the root's unstable neurons. A split cuts one
range in two, and reaches the bound through that neuron's lines and its multiplier.
"""

import math
import os
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.domains import Bound, Boxes, Crown, Graph, Request, State
from boundprop.domains.domain import Margins
from boundprop.domains.dual import Core, Objective, ascend, certify
from boundprop.search.branching import divided, next_cuts
from boundprop.search.evidence import Evidence
from boundprop.search.frontier import Subproblems
from boundprop.search.leaves import solved
from boundprop.search.plan import Splitter
from boundprop.rounding import Precision
from boundprop.specs.properties import Clauses

E = lambda n, d: float(os.environ.get(n, d))
# Steps of ascent for a clause's first subproblem, and for one that starts from its parent's dual.
_FIRST_STEPS, _STEPS = 40, int(E("STEPS", 10))
# The most subproblems in a chunk, and the most multiply-adds in one pass over them.
_CHUNK, _CHUNK_COST = int(E("CHUNK", 128)), 2**28
# Only this many points of a chunk are tried as counterexamples.
_PROBES = 4
# What a state holds beside the dual: the ranges, and the next cut.
_OWN = "lower", "upper", "neuron", "point"


class Root:
    """What the subproblems of one root share. It keys their state, and lives as long as they do."""

    def __init__(self, core: Core, ranges: State) -> None:
        self.core, self._ranges, self._cores = core, ranges, dict[torch.dtype, Core]()

    def checker(self, boxes: Boxes, clauses: Clauses, request: Request) -> Core:
        """The core in whose arithmetic bounds are certified."""
        dtype, sweep = request.precision.dtype, self.core.sweep
        if not self._cores:
            self.core.condense()
            self._cores[sweep.dtype] = self.core
        if dtype not in self._cores:
            again = replace(request, state=self._ranges, goal=None)
            wider = Crown().bound(sweep.graph, boxes, clauses, again).sweep
            self._cores[dtype] = Core(wider, 0, self.core)
        sweep.deadline = self._cores[dtype].sweep.deadline = request.deadline
        return self._cores[dtype]


@dataclass(frozen=True)
class Rooting(Crown):
    """Bounds one root at a time, and hands down its record."""

    def chunk(self, graph: Graph, precision: Precision) -> int:
        return 1

    def state(self, bound: Bound) -> State:
        core = bound.core or Core(bound.sweep, 0)
        root = Root(core, super().state(bound))
        return {("lower", root): core.lower, ("upper", root): core.upper}


@dataclass(frozen=True, eq=False)
class _Bound(Bound):
    state: State | None = None


@dataclass(frozen=True)
class Multipliers(Crown):
    """Bounds the one open clause of each subproblem of a root, and chooses its next split."""

    def chunk(self, graph: Graph, precision: Precision) -> int:
        return min(_CHUNK, 4 * Crown("interval", memory=self.memory).chunk(graph, precision))

    def bound(self, graph: Graph, boxes: Boxes, clauses: Clauses, request: Request) -> Bound:
        if not request.state or request.goal is None:
            return super().bound(graph, boxes, clauses, request)
        root = next(key for _, key in request.state)
        assert isinstance(root, Root)
        state = {name: value for (name, _), value in request.state.items()}
        core, checker = root.core, root.checker(boxes[:1], clauses[:1], request)
        goal, clause = request.goal.max(1)

        def objective(core: Core) -> tuple[Objective, Tensor]:
            margins, shape = Margins(core.sweep, clauses[:1]), clauses.bias.shape[1:]
            base, rows = (x[0].unflatten(0, shape)[clause] for x in (margins.base, margins.rows))
            return Objective(state["lower"], state["upper"], base, rows), margins.centre

        problem, centre = objective(core)
        start = {name: x for name, x in state.items() if name not in _OWN}
        solution = ascend(core, problem, _STEPS if start else _FIRST_STEPS, goal, start)
        neuron, point = next_cuts(core, problem, solution, goal)
        t = solution.found.t.double()
        checked = problem if checker is core else objective(checker)[0]
        leaves = neuron < 0
        certified = certify(checker, checked, solution.proposal)
        for b in (leaves & (certified.lower <= goal)).nonzero()[:, 0].tolist():
            one = checked[b : b + 1]
            if (leaf := solved(checker, one)) is not None:
                again, t[b] = certify(checker, one, leaf.proposal), leaf.t
                for x, better in zip(certified, again, strict=True):
                    x[b] = better[0]

        # Each row of the open clause stands for the clause, whose margin is all that a search reads.
        def spread(x: Tensor) -> Tensor:
            return torch.where(
                request.goal == goal[:, None], x[:, None], -math.inf
            ).repeat_interleave(clauses.bias.shape[2], 1)

        rank = certified.lower.argsort().argsort()
        points = torch.cat([cell.centre for cell in core.cells], 1) + t
        points = points.masked_fill(((rank >= _PROBES) & ~leaves)[:, None], math.nan)
        state |= solution.dual | {"neuron": neuron, "point": point}
        rows = centre.shape[1]
        return _Bound(
            spread(certified.lower),
            spread(certified.offset),
            certified.coefficients[:, None].expand(-1, rows, -1),
            centre.expand(len(boxes), -1),
            checker.sweep,
            points=points,
            state={(name, root): value for name, value in state.items()},
        )

    def state(self, bound: Bound) -> State:
        assert isinstance(bound, _Bound) and bound.state
        return bound.state


class NeuronSplits(Splitter):
    """Makes the cuts that `Multipliers` chose."""

    def entering(self, roots: Subproblems) -> Subproblems:
        root, clause = roots.open.nonzero().unbind(1)
        return replace(roots[root], open=F.one_hot(clause, roots.open.shape[1]).bool())

    def divisible(self, evidence: Evidence) -> Tensor:
        return next(x for (name, _), x in evidence.parents.state.items() if name == "neuron") >= 0

    def children(self, evidence: Evidence, parents: Subproblems) -> Subproblems:
        root = next(key for _, key in parents.state)
        twice = torch.arange(len(parents), device=parents.index.device).repeat_interleave(2)
        children = parents[twice]
        lower, upper, neuron, point = (
            parents.state[name, root] for name in ("lower", "upper", "neuron", "point")
        )
        lower, upper = divided(lower, upper, neuron, point)
        return replace(
            children, state=children.state | {("lower", root): lower, ("upper", root): upper}
        )
