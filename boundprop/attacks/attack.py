"""The interface of an attack: a search in parameter space for a small margin."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from boundprop import clock
from boundprop.regions import Product
from boundprop.specs.task import Task

# The activations of one batch of points, in numbers.
_BATCH_ENTRIES = 2**22


class Objective:
    """The margins of B inputs as a function of their parameters. It remembers the worst points.

    Attributes:
        region: The B inputs' parameter sets.
        points: B x P. For each input, the member with the smallest margin so far.
        margin: B. That margin, as the IR computes it. Only a replay makes it a counterexample.
        breadth: How many members of each input fit in one call.
    """

    def __init__(self, task: Task, index: Tensor, start: Tensor) -> None:
        self.task, self.index = task, index
        self.region = task.pipeline.region[index]
        self.points, self.margin = start, start.new_full((len(index),), math.inf)
        self.breadth = max(_batch_size(task) // len(index), 1)

    def __call__(self, points: Tensor) -> Tensor:
        """Each clause's margin, differentiable, at one or more runs of B members: S B x C."""
        count = len(self.index)
        margins = self.task.margins(
            points.to(self.task.dtype), self.index.tile(len(points) // count)
        )
        least = margins.detach().amin(1).double()
        least, run = least.masked_fill(least.isnan(), math.inf).view(-1, count).min(0)
        worst = points.detach()[run * count + torch.arange(count, device=run.device)]
        self.points = torch.where((least < self.margin)[:, None], worst, self.points)
        self.margin = torch.minimum(least, self.margin)
        return margins

    def regions(self, runs: int) -> Product:
        """The sets of that many runs of the B inputs."""
        return self.task.pipeline.region[self.index.tile(runs)]

    @property
    def finished(self) -> bool:
        return not clock.remaining() or clock.all_seen(self.margin < 0)


class Attack(ABC):
    """An immutable object that owns its options."""

    @abstractmethod
    def descend(self, objective: Objective, generator: torch.Generator) -> None:
        """Evaluate promising members, from `objective.points` on, until `objective.finished`."""

    def run(
        self, task: Task, index: Tensor, start: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The worst member found for each of the inputs `index`, and its margin."""
        points, margins = [], []
        for part in batches(task, len(index)):
            objective = Objective(task, index[part], start[part])
            self.descend(objective, generator)
            points.append(objective.region.project(objective.points))
            margins.append(objective.margin)
        return torch.cat(points), torch.cat(margins)


def batches(task: Task, count: int) -> Iterator[slice]:
    """Slices of `count` points that are small enough to run through the network at once."""
    step = _batch_size(task)
    return (slice(first, first + step) for first in range(0, count, step))


def _batch_size(task: Task) -> int:
    entries = sum(node.size for node in task.network.nodes) + task.clauses.weight[0].numel()
    return max(_BATCH_ENTRIES // entries, 1)
