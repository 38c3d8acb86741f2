"""Branch and bound over one batched frontier, for all inputs at once."""

import math
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains import Bound, Boxes, Graph, Request, out_of_memory
from boundprop.rounding import floor
from boundprop.search.evidence import Evidence
from boundprop.search.falsifier import Falsifier
from boundprop.search.frontier import Frontier, Rung, Subproblems
from boundprop.search.ledger import Ledger
from boundprop.search.pace import Pace
from boundprop.search.plan import Splitter, Stage
from boundprop.search.precision import Precisions

# A box is shrunk to where its margin may be below this share of its input's unperturbed margin.
_SHRINK_LEVEL = 1e-4
# Probes of boxes find nearly all that an attack would: on a grid, or with a few parameters.
_GRID_RESPITE, _FEW_RESPITE, _FEW = 3.0, 0.25, 6

_TOO_LOOSE = "one bound was too loose: allow branching, or choose a tighter domain"
_EXHAUSTED = "a part that cannot be split stayed open: its margin may be within rounding of 0"
_NEGATIVE = "the property fails on a part of the set: turn the attack on for a counterexample"


class Search:
    """Decides the queries of one task, a wave of inputs at a time."""

    def __init__(
        self,
        graph: Graph,
        stages: list[Stage],
        ledger: Ledger,
        falsifier: Falsifier | None,
        execution: torch.dtype | None,
        survey: int,
    ) -> None:
        self.graph, self.stages, self.ledger, self.falsifier = graph, stages, ledger, falsifier
        self.survey, self.region = survey, graph.pipeline.region
        self.branches = any(stage.splitter for stage in stages)
        self.precisions = [Precisions(graph, stage.domain, execution) for stage in stages]
        self.frontier, self.paces = Frontier(), dict[tuple[int, int], Pace]()
        self.goal = graph.pipeline.images.new_zeros(len(graph.pipeline.images))
        self.scale = torch.zeros_like(self.goal)

    def run(self, index: Tensor, goal: Tensor, scale: Tensor) -> None:
        """Prove margins above `goal` for the inputs `index`, whose margins are of about `scale`."""
        self.goal[index], self.scale[index] = goal, scale
        clauses, region = self.graph.task.clauses.bias.shape[1], self.region[index]
        everything = index.new_ones((len(index), clauses), dtype=torch.bool)
        unbounded = torch.full_like(goal, -math.inf)
        roots = Subproblems(index, region.lower, region.upper, everything, unbounded)
        self.frontier.push(Rung(), roots)
        if self.falsifier and self.branches and sum(region.sizes) <= _FEW:
            self.falsifier.postpone(index, _FEW_RESPITE)
        self._clear_stopped()
        if (splitter := self.stages[0].splitter) and self.frontier.lowest():
            self._open(splitter, self.frontier.pop(Rung(), len(index)))

        while (rung := self.frontier.lowest()) is not None:
            self._round(rung)
            self._clear_stopped()

    def _open(self, splitter: Splitter, roots: Subproblems) -> None:
        """Start from a grid, made finer for the inputs on which even its mildest box fails."""
        with self.ledger.charging(roots.index):
            grid = splitter.opening(roots, torch.zeros_like(roots.open[:, 0]))
            if len(grid) == len(roots):
                self.frontier.push(Rung(), roots)
                return
            levels = self.precisions[0].suitable(roots.index, self.scale[roots.index], 0)
            grid = splitter.opening(roots, self._pilot(grid, roots.index, levels))
            self.ledger.replace(roots, grid)
            if self.falsifier:
                self.falsifier.postpone(roots.index, _GRID_RESPITE)
            for level in levels.unique().tolist():
                members = torch.isin(grid.index, roots.index[levels == level])
                self.frontier.push(Rung(precision=level), grid[members])

    def _pilot(self, grid: Subproblems, index: Tensor, levels: Tensor) -> Tensor:
        """For each of these inputs, whether the box that holds its mildest member stays open."""
        mildest = self.graph.pipeline.mildest(grid.index)
        holds = ((grid.lower <= mildest) & (mildest <= grid.upper)).all(1)
        pilots = grid[((grid.index == index[:, None]) & holds).byte().argmax(1)]
        rung, failing = Rung(precision=int(levels.max())), torch.zeros_like(pilots.open[:, 0])
        step = self._pace(rung).limit
        for part in (slice(first, first + step) for first in range(0, len(pilots), step)):
            if (bound := self._bound(rung, pilots[part])) is not None:
                margins = bound.of_clauses(pilots.open.shape[1]).amin(1)
                failing[part] = margins <= self.goal[index[part]]
        return failing

    def _pace(self, rung: Rung) -> Pace:
        if (key := (rung.stage, rung.precision)) not in self.paces:
            precision = self.precisions[rung.stage].levels[rung.precision]
            self.paces[key] = Pace(self.stages[rung.stage].domain.chunk(self.graph, precision))
        return self.paces[key]

    def _round(self, rung: Rung) -> None:
        """Bound one chunk, and deal with whatever stays open."""
        chunk = self.frontier.pop(rung, self._pace(rung).size)
        with self.ledger.charging(chunk.index):
            bound = self._bound(rung, chunk)
            if bound is None:
                self.frontier.push(rung, chunk)
                return
            evidence = self._settle(chunk, bound)
            if not len(evidence.parents):
                return
            self._pursue(rung._replace(past_opening=True), self._probe(evidence))
        if self.falsifier:
            self.falsifier.attack_if_due(evidence.parents.index)

    def _bound(self, rung: Rung, chunk: Subproblems) -> Bound | None:
        """The chunk's bound, or None if time or memory ran out."""
        stage, pace, start = self.stages[rung.stage], self._pace(rung), perf_counter()
        request = Request(
            precision=self.precisions[rung.stage].levels[rung.precision],
            relaxation="closed" if self.branches else "lp",
            goal=torch.where(chunk.open, self.goal[chunk.index, None], -math.inf),
            state=chunk.state,
            coefficients=True,
            hasty=bool(stage.splitter) and not stage.domain.refines,
        )
        try:
            clauses = self.graph.task.clauses[chunk.index]
            bound = stage.domain.bound(self.graph, chunk.boxes, clauses, request)
        except clock.OutOfTime:
            pace.ran_out_of_time(len(chunk))
        except (MemoryError, RuntimeError) as error:
            if len(chunk) == 1 or not out_of_memory(error):
                raise
            pace.ran_out_of_memory(len(chunk))
        else:
            pace.took(len(chunk), perf_counter() - start)
            return bound
        return None

    def _settle(self, chunk: Subproblems, bound: Bound) -> Evidence:
        """Close the clauses that the bound proves."""
        ledger, goal = self.ledger, self.goal[chunk.index]
        ledger.boxes.index_add_(0, ledger.query[chunk.index], torch.ones_like(chunk.index))
        margins = torch.maximum(bound.of_clauses(chunk.open.shape[1]), chunk.bound[:, None])
        closed = chunk.open & (margins > goal[:, None])
        ledger.lower(chunk.index, margins.masked_fill(~closed, math.inf).amin(1))

        remaining = chunk.open & ~closed
        least = margins.masked_fill(~remaining, math.inf).amin(1)
        chunk = replace(chunk, open=remaining, bound=least, state={})
        ledger.prove(chunk[~remaining.any(1)])
        position = remaining.any(1).nonzero()[:, 0]
        return Evidence(chunk[position], goal[position], bound, position)

    def _probe(self, evidence: Evidence) -> Evidence:
        """Try the most suspicious points. Returns the subproblems that are still worth work."""
        parents = evidence.parents
        if self.falsifier is None:
            failing = (evidence.by_clause(evidence.bound.ceiling).amax(2) < 0).any(1)
            self.ledger.explain(parents.index[failing], _NEGATIVE)
            self.ledger.stop(parents.index[failing])
            return evidence
        suspicious = evidence.suspicious.nonzero()[:, 0]
        if not len(suspicious):
            return evidence
        broke = self.falsifier.probe(parents.index[suspicious], evidence.corner[suspicious])
        if not self.survey or not broke.any():
            return evidence
        region = self.region[parents.index]
        fine = (parents.upper - parents.lower <= (region.upper - region.lower) / self.survey).all(1)
        broken = fine & torch.zeros_like(fine).index_put((suspicious,), broke)
        self.ledger.abandon(parents[broken], "broken")
        return evidence[~broken]

    def _pursue(self, rung: Rung, evidence: Evidence) -> None:
        """Split the open subproblems. Those that cannot be split climb a rung, or are given up."""
        stage = self.stages[rung.stage]
        state = {key: x[evidence.position] for key, x in stage.domain.state(evidence.bound).items()}
        evidence = replace(evidence, parents=replace(evidence.parents, state=state))
        if stage.splitter and len(evidence.parents):
            divisible = stage.splitter.divisible(evidence)
            if divisible.any():
                self._split(rung, stage.splitter, evidence[divisible])
            evidence = evidence[~divisible]
        parents = evidence.parents
        if not len(parents):
            return

        if rung.stage + 1 < len(self.stages):
            splitter = self.stages[rung.stage + 1].splitter
            entrants = splitter.entering(parents) if splitter else parents
            self.ledger.replace(parents, entrants)
            self.frontier.push(rung._replace(stage=rung.stage + 1), entrants)
            return
        shortfall = (evidence.goal - parents.bound).nan_to_num(0.0, 0.0)
        precisions = self.precisions[rung.stage]
        finer = precisions.suitable(parents.index, shortfall, rung.precision) > rung.precision
        self.frontier.push(rung._replace(precision=rung.precision + 1), parents[finer])
        lost = parents[~finer]
        self.ledger.abandon(lost)
        self.ledger.explain(lost.index, _EXHAUSTED if stage.splitter else _TOO_LOOSE)
        if self.falsifier is None and not self.survey:
            self.ledger.stop(lost.index)

    def _split(self, rung: Rung, splitter: Splitter, evidence: Evidence) -> None:
        evidence = evidence[evidence.parents.bound.argsort()]
        parents, ledger = evidence.parents, self.ledger
        level = evidence.goal + _SHRINK_LEVEL * self.scale[parents.index] + floor(torch.float64)
        lower, upper = splitter.narrowed(evidence, level)
        shrunk = ((lower > parents.lower) | (upper < parents.upper)).any(1)
        empty = (lower > upper).any(1)
        ledger.lower(parents.index[shrunk], level[shrunk])
        ledger.prove(parents[empty])
        inner = Boxes(parents.index, lower, upper)
        ledger.atlas.record_shrinking(parents.boxes[shrunk & ~empty], inner[shrunk & ~empty])

        narrowed = replace(parents, lower=lower, upper=upper)
        scale = torch.maximum(evidence.room, evidence.gap / 16).nan_to_num(0.0, 0.0)
        levels = self.precisions[rung.stage].suitable(parents.index, scale, rung.precision)
        for precision in levels[~empty].unique().tolist():
            part = (levels == precision) & ~empty
            children = splitter.children(evidence[part], narrowed[part])
            children = children[~self.region[children.index].misses(children.lower, children.upper)]
            ledger.replace(parents[part], children)
            self.frontier.push(rung._replace(precision=precision), children)

    def _clear_stopped(self) -> None:
        if (stopped := self.ledger.stop_the_late()) is not None:
            for part in self.frontier.remove(stopped):
                self.ledger.abandon(part)
