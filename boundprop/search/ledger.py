"""The accounts of a search: time, proved margins, counterexamples and what stays open."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch
from torch import Tensor

from boundprop.results import Counterexample
from boundprop.search.frontier import Subproblems
from boundprop.specs.task import Task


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
        self._fresh = False
        self.reasons: dict[int, str] = {}
        self.counterexamples: dict[int, Counterexample] = {}

    @contextmanager
    def charging(self, index: Tensor) -> Iterator[float]:
        """Share out the time that a block takes. Yields when the first of its queries runs out."""
        queries, counts = self.query[index].unique(return_counts=True)
        shares, start = counts / len(index), perf_counter()
        try:
            yield start + float(((self.timeout - self.seconds[queries]) / shares).min())
        finally:
            self.seconds[queries] += shares * (perf_counter() - start)

    def count(self, index: Tensor, change: int) -> None:
        """Record that subproblems came into being (+1), or were proved or replaced (-1)."""
        self.pending.index_add_(0, self.query[index], torch.full_like(index, change))

    def lower(self, index: Tensor, bounds: Tensor) -> None:
        """Record bounds that the queries' margins cannot be shown to exceed."""
        self.margin.scatter_reduce_(0, self.query[index], bounds, "amin")

    def abandon(self, subproblems: Subproblems, reason: str = "") -> None:
        """Leave subproblems open for good. They stay pending."""
        self.lower(subproblems.index, subproblems.bound)
        if reason:
            for query in self.query[subproblems.index].unique().tolist():
                self.reasons.setdefault(query, reason)

    def stop(self, index: Tensor, reason: str = "") -> None:
        """Do no more work on these inputs' queries."""
        queries = self.query[index].unique()
        self.stopped[queries] = True
        self._fresh |= len(queries) > 0
        if reason:
            for query in queries.tolist():
                self.reasons.setdefault(query, reason)

    def fresh_stops(self) -> bool:
        """Whether any query was stopped since the last call."""
        fresh, self._fresh = self._fresh, False
        return fresh
