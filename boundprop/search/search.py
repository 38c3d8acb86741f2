"""Branch and bound over one batched frontier, for all inputs at once."""

import math
import os
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from boundprop.domains import Bound, Boxes, Graph, OutOfTime, Request, out_of_memory
from boundprop.search.atlas import Atlas
from boundprop.search.evidence import Evidence
from boundprop.search.falsifier import Falsifier
from boundprop.search.frontier import Frontier, Rung, Subproblems
from boundprop.search.ledger import Ledger
from boundprop.search.plan import Splitter, Stage
from boundprop.search.precision import Precisions

# A round should take about this long, so that time is shared out finely.
_ROUND_SECONDS = 0.2
# A box is shrunk to where its margin may be below this share of its input's unperturbed margin.
_SHRINK_LEVEL = 1e-4

TIMEOUT = "time ran out: raise the timeout, or narrow the set"
TOO_LOOSE = "one bound was too loose: allow branching, or choose a tighter domain"
EXHAUSTED = (
    "a part that cannot be split further stayed open: the margin there is within rounding of 0"
)
NEGATIVE = (
    "the bounds show a part where the property fails: turn the attack on for a counterexample"
)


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
        self.frontier, self.atlas = Frontier(), Atlas(graph.pipeline)
        self.goal = self.region.lower.new_zeros(len(self.region.lower))
        self.scale = torch.zeros_like(self.goal)
        self._sizes: dict[Rung, int] = {}
        self._limits: dict[Rung, int] = {}

    def run(self, index: Tensor, goal: Tensor, scale: Tensor) -> None:
        """Prove margins above `goal` for the inputs `index`, whose margins are of about `scale`."""
        self.goal[index], self.scale[index] = goal, scale
        clauses = self.graph.task.clauses.bias.shape[1]
        everything = index.new_ones((len(index), clauses), dtype=torch.bool)
        region = self.region[index]
        roots = Subproblems(
            index, region.lower, region.upper, everything, torch.full_like(goal, -math.inf)
        )
        self.frontier.push((0, 0), roots)
        self._clear_stopped()
        if (splitter := self.stages[0].splitter) and self.frontier.cheapest():
            self._open(splitter, self.frontier.pop((0, 0), len(index)))

        while (rung := self.frontier.cheapest()) is not None:
            self._round(rung)
            self._clear_stopped()

    def _open(self, splitter: Splitter, roots: Subproblems) -> None:
        with self.ledger.charging(roots.index) as deadline:
            first = splitter.opening(roots)
            levels = torch.zeros_like(first.index)
            if len(first) > len(roots):
                levels = self._levels(0, 0, first.index, self.scale[first.index], deadline)
            if len(first) > len(roots) and self.falsifier:
                self.falsifier.due[roots.index] = (
                    int(os.environ.get("DUE", 8)) * len(first) // len(roots)
                )
            self.ledger.count(first.index, 1)
            self.ledger.count(roots.index, -1)
            for level in levels.unique().tolist():
                self.frontier.push((0, level), first[levels == level])

    def _round(self, rung: Rung) -> None:
        """Bound one chunk, and deal with whatever stays open."""
        stage, precision = self.stages[rung[0]], self.precisions[rung[0]].levels[rung[1]]
        limit = self._limits.setdefault(rung, stage.domain.chunk(self.graph, precision))
        chunk = self.frontier.pop(rung, min(self._sizes.get(rung, 8), limit))
        with self.ledger.charging(chunk.index) as deadline:
            start = perf_counter()
            goal = torch.where(chunk.open, self.goal[chunk.index, None], -math.inf)
            hasty = bool(stage.splitter) and not stage.domain.refines
            relaxation = "closed" if self.branches else "lp"
            request = Request(
                precision, relaxation, goal, chunk.state, deadline, coefficients=True, hasty=hasty
            )
            try:
                clauses = self.graph.task.clauses[chunk.index]
                bound = stage.domain.bound(self.graph, chunk.boxes, clauses, request)
            except (OutOfTime, MemoryError, RuntimeError) as error:
                if not isinstance(error, OutOfTime) and (
                    len(chunk) == 1 or not out_of_memory(error)
                ):
                    raise
                (self._sizes if isinstance(error, OutOfTime) else self._limits)[rung] = -(
                    -len(chunk) // 2
                )
                self.frontier.push(rung, chunk)
                return
            self._sizes[rung] = math.ceil(len(chunk) * _ROUND_SECONDS / (perf_counter() - start))
            evidence = self._settle(chunk, bound)
            if len(evidence.parents):
                self._pursue(rung, evidence, deadline)
        if self.falsifier and len(evidence.parents):
            self.falsifier.attack_if_due(evidence.parents.index)

    def _settle(self, chunk: Subproblems, bound: Bound) -> Evidence:
        """Close the clauses that the bound proves."""
        ledger, goal = self.ledger, self.goal[chunk.index]
        ledger.boxes.index_add_(0, ledger.query[chunk.index], torch.ones_like(chunk.index))
        margins = bound.lower.unflatten(1, (chunk.open.shape[1], -1)).amax(2)
        margins = torch.maximum(margins, chunk.bound[:, None])
        closed = chunk.open & (margins > goal[:, None])
        remaining = chunk.open & ~closed
        ledger.lower(chunk.index, margins.masked_fill(~closed, math.inf).amin(1))

        position, proved = remaining.any(1).nonzero()[:, 0], (~remaining.any(1)).nonzero()[:, 0]
        ledger.count(chunk.index[proved], -1)
        self.atlas.record("proved", chunk.boxes[proved])
        least = margins.masked_fill(~remaining, math.inf).amin(1)
        parents = replace(chunk, open=remaining, bound=least, state={})[position]
        return Evidence(parents, goal[position], bound, position)

    def _pursue(self, rung: Rung, evidence: Evidence, deadline: float) -> None:
        """Probe, split or promote the open subproblems."""
        evidence = self._probe(evidence)
        k, level = rung
        stage, top = self.stages[k], len(self.precisions[k].levels) - 1
        state = stage.domain.state(evidence.bound)
        state = {key: value[evidence.position] for key, value in state.items()}
        evidence = replace(evidence, parents=replace(evidence.parents, state=state))

        if stage.splitter:
            divisible = stage.splitter.divisible(evidence)
            self._split(
                rung, stage.splitter, evidence if divisible.all() else evidence[divisible], deadline
            )
            evidence = evidence[~divisible]
        parents = evidence.parents
        if not len(parents):
            return
        if k + 1 < len(self.stages):
            if splitter := self.stages[k + 1].splitter:
                self.ledger.count(parents.index, -1)
                parents = splitter.entering(parents)
                self.ledger.count(parents.index, 1)
            self.frontier.push((k + 1, level), parents)
            return
        shortfall = (evidence.goal - parents.bound).nan_to_num(0.0, 0.0)
        levels = self._levels(k, level, parents.index, shortfall, deadline)
        if level < top and (levels > level).any():
            self.frontier.push((k, level + 1), parents[levels > level])
        self._abandon(parents[levels == level], EXHAUSTED if stage.splitter else TOO_LOOSE)

    def _probe(self, evidence: Evidence) -> Evidence:
        """Try the most suspicious corners. Returns the subproblems that are still worth work."""
        parents = evidence.parents
        if self.falsifier is None:
            failing = evidence.by_clause(evidence.bound.ceiling).amax(2) < 0
            self.ledger.stop(parents.index[failing.any(1)], NEGATIVE)
            return evidence
        suspicious = evidence.suspicious.nonzero()[:, 0]
        if not len(suspicious):
            return evidence
        broke = self.falsifier.probe(parents.index[suspicious], evidence.corner[suspicious])
        if not self.survey or not broke.any():
            return evidence
        fine = (self.region.upper - self.region.lower)[parents.index] / self.survey
        broken = torch.zeros_like(parents.open[:, 0]).index_put((suspicious,), broke)
        broken &= (parents.upper - parents.lower <= fine).all(1)
        self.ledger.abandon(parents[broken])
        self.atlas.record("broken", parents.boxes[broken])
        return evidence[~broken]

    def _split(self, rung: Rung, splitter: Splitter, evidence: Evidence, deadline: float) -> None:
        parents = evidence.parents
        if not len(parents):
            return
        level = evidence.goal + _SHRINK_LEVEL * self.scale[parents.index] + 1e-300
        lower, upper = splitter.narrowed(evidence, level)
        shrunk = ((lower > parents.lower) | (upper < parents.upper)).any(1)
        empty = (lower > upper).any(1)
        self.ledger.lower(parents.index[shrunk], level[shrunk])
        self.atlas.record("proved", parents.boxes[empty])
        inner = Boxes(parents.index, lower, upper)
        self.atlas.record_shrinking(parents.boxes[shrunk & ~empty], inner[shrunk & ~empty])

        narrowed = replace(parents, lower=lower, upper=upper)
        order = evidence.parents.bound.argsort()
        order = order[~empty[order]]
        evidence, narrowed = evidence[order], narrowed[order]
        scale = torch.maximum(evidence.room, evidence.gap / 16).nan_to_num(0.0, 0.0)
        levels = self._levels(*rung, narrowed.index, scale, deadline)
        self.ledger.count(parents.index, -1)
        for chosen in levels.unique().tolist():
            part = levels == chosen
            children = splitter.children(
                *((evidence, narrowed) if part.all() else (evidence[part], narrowed[part]))
            )
            outside = self.region[children.index].misses(children.lower, children.upper)
            children = children[~outside] if outside.any() else children
            self.ledger.count(children.index, 1)
            self.frontier.push((rung[0], chosen), children)

    def _levels(
        self, stage: int, least: int, index: Tensor, scale: Tensor, deadline: float
    ) -> Tensor:
        try:
            return self.precisions[stage].suitable(index, scale, least, deadline)
        except OutOfTime:
            return torch.full_like(index, least)

    def _abandon(self, subproblems: Subproblems, reason: str = "") -> None:
        self.ledger.abandon(subproblems, reason)
        self.atlas.record("open", subproblems.boxes)
        if self.falsifier is None and not self.survey:
            self.ledger.stop(subproblems.index)

    def _clear_stopped(self) -> None:
        ledger = self.ledger
        late = (ledger.seconds >= ledger.timeout) & ~ledger.stopped & (ledger.pending > 0)
        if late.any():
            ledger.stop(late[ledger.query].nonzero()[:, 0], TIMEOUT)
        if ledger.fresh_stops():
            for part in self.frontier.remove(ledger.stopped[ledger.query]):
                ledger.abandon(part)
                self.atlas.record("open", part.boxes)
