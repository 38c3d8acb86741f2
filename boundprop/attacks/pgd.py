"""Projected gradient descent on the margin, in parameter space."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from boundprop.attacks.attack import Attack, Objective
from boundprop.specs import checks


@dataclass(frozen=True)
class PGD(Attack):
    """A grid, and then steps of steepest descent, each projected back onto the set.

    Attributes:
        steps: For each start. The last quarter of them shrink, to settle into a minimum.
        step_size: As a share of the set's radius.
        restarts: The first start is the worst point known. Later ones are random, and each aims at
            one clause, the closest first.
        grid: The most points of a regular grid to try first, for sets with few parameters.
    """

    steps: int = 20
    step_size: float = 0.2
    restarts: int = 3
    grid: int = 32

    def __post_init__(self) -> None:
        checks.whole("steps", self.steps, 0)
        checks.whole("restarts", self.restarts, 1)
        checks.whole("grid", self.grid, 0)
        checks.positive("step_size", self.step_size)

    def descend(self, objective: Objective, generator: torch.Generator) -> None:
        region = objective.region
        closest = objective(objective.points).argsort(1)
        for point in self._grid(region.lower, region.upper):
            if objective.finished:
                return
            objective(region.project(point))
        self._follow(objective, objective.points, None)
        for restart in range(self.restarts - 1):
            clause = closest[:, restart % closest.shape[1], None]
            self._follow(objective, region.sample(generator), clause)

    def _grid(self, lower: Tensor, upper: Tensor) -> Iterator[Tensor]:
        side = int(self.grid ** (1 / lower.shape[1]) + 1e-9)
        if side > 1:
            for ticks in itertools.product(range(side), repeat=lower.shape[1]):
                yield torch.lerp(lower, upper, lower.new_tensor(ticks) / (side - 1))

    def _follow(self, objective: Objective, points: Tensor, clause: Tensor | None) -> None:
        region, size = objective.region, self.step_size
        for step in range(self.steps):
            if objective.finished:
                return
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                margins = objective(points)
                aimed = margins.amin(1) if clause is None else margins.gather(1, clause)
                (gradient,) = torch.autograd.grad(aimed.sum(), points)
            size *= 0.5 if 4 * step >= 3 * self.steps else 1
            points = region.project(points.detach() - size * region.ascent(gradient.nan_to_num()))
        objective(points)
