"""The accounts of a search: time, proved margins, counterexamples and what stays open."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor

from boundprop import clock
from boundprop.results import Counterexample, Guarantee, Ranges, Result, Results, Status
from boundprop.search.atlas import Atlas, Kind
from boundprop.search.frontier import Subproblems
from boundprop.specs.task import Task

_TIMEOUT = "time ran out: raise the timeout, or narrow the set"
_BROKEN = "the model breaks the property on a member of the set"


class Ledger:
    """Accounts for each of Q queries. Methods take the inputs `index`, which belong to queries.

    A query is verified only when `pending`, its count of subproblems not yet proved, falls to zero.
    """

    def __init__(self, task: Task, timeout: float) -> None:
        self.query, self.timeout = task.spec.queries.to(task.device), timeout
        self.pending = self.query.bincount()
        self.boxes = torch.zeros_like(self.pending)
        self.seconds = torch.zeros_like(self.pending, dtype=torch.float64)
        self.margin = torch.full_like(self.seconds, math.inf)
        self.stopped = torch.zeros_like(self.pending, dtype=torch.bool)
        self.atlas, self._fresh = Atlas(task.pipeline), False
        self.misclassified = torch.zeros_like(self.stopped)
        self.ranges: dict[int, Ranges] = {}
        self.reasons: dict[int, str] = {}
        self.counterexamples: dict[int, Counterexample] = {}

    @contextmanager
    def charging(self, index: Tensor) -> Iterator[None]:
        """Share out a block's time. Its deadline is when the first of its queries runs out."""
        queries, counts = self.query[index].unique(return_counts=True)
        shares, start = counts / len(index), perf_counter()
        try:
            with clock.limit(float(((self.timeout - self.seconds[queries]) / shares).min())):
                yield
        finally:
            self.seconds[queries] += shares * (perf_counter() - start)

    def replace(self, parents: Subproblems, children: Subproblems) -> None:
        """Record that `children` cover whatever of `parents` is not proved."""
        self._count(children.index, 1)
        self._count(parents.index, -1)

    def prove(self, subproblems: Subproblems) -> None:
        self._count(subproblems.index, -1)
        self.atlas.record("proved", subproblems.boxes)

    def _count(self, index: Tensor, change: int) -> None:
        self.pending.index_add_(0, self.query[index], torch.full_like(index, change))

    def lower(self, index: Tensor, bounds: Tensor) -> None:
        """Record bounds that the queries' margins cannot be shown to exceed."""
        self.margin.scatter_reduce_(0, self.query[index], bounds, "amin")

    def abandon(self, subproblems: Subproblems, kind: Kind = "open") -> None:
        """Leave subproblems unproved for good. They stay pending."""
        self.lower(subproblems.index, subproblems.bound)
        self.atlas.record(kind, subproblems.boxes)

    def explain(self, index: Tensor, reason: str) -> None:
        """Say why these inputs' queries would be unknown. The first reason stands."""
        for query in self.query[index].unique().tolist():
            self.reasons.setdefault(query, reason)

    def stop(self, index: Tensor) -> None:
        """Do no more work on these inputs' queries."""
        self.stopped[self.query[index]] = True
        self._fresh |= len(index) > 0

    def stop_the_late(self) -> Tensor | None:
        """Stop the queries whose time is up.

        If any query has stopped since the last call, this returns a mask of all stopped inputs.
        """
        late = (self.seconds >= self.timeout) & ~self.stopped & (self.pending > 0)
        if late.any():
            index = late[self.query].nonzero()[:, 0]
            self.explain(index, _TIMEOUT)
            self.stop(index)
        fresh, self._fresh = self._fresh, False
        return self.stopped[self.query] if fresh else None

    def chart(self, index: Tensor) -> None:
        """After a wave, keep the ranges of each unproved query that is one input."""
        query = self.query[index]
        wanted = index[(self.pending[query] > 0) & (query.bincount()[query] == 1)]
        for n, ranges in self.atlas.close(wanted.tolist()).items():
            self.ranges[int(self.query[n])] = ranges

    def results(self, guarantee: Guarantee) -> Results:
        columns = self.pending, self.margin, self.seconds, self.misclassified, self.boxes
        results = []
        for query, row in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
            pending, margin, seconds, misclassified, boxes = row
            if (found := self.counterexamples.get(query)) is not None:
                status, reason = Status.FALSIFIED, _BROKEN
            elif pending == 0 and margin > 0:
                status, reason = Status.VERIFIED, f"proved on {boxes} subproblem{'s' * (boxes > 1)}"
            else:
                status, reason = Status.UNKNOWN, self.reasons[query]
            details = misclassified, boxes, guarantee, self.ranges.get(query)
            results.append(Result(status, margin, found, reason, seconds, *details))
        return Results(results)
