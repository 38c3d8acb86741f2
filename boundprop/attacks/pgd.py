"""Projected gradient descent on the margin, in parameter space."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from boundprop.attacks.attack import Attack, Objective
from boundprop.regions import Product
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
        closest, (count, size) = objective(objective.points).argsort(1), objective.points.shape
        for shares in self._grid(size).to(objective.points).split(objective.breadth):
            if len(shares) and not objective.finished:
                region = objective.regions(len(shares))
                points = torch.lerp(region.lower, region.upper, shares.repeat_interleave(count, 0))
                objective(region.project(points))

        # The clause at which each start aims. The first has none, and takes the worst at each step.
        ranks = torch.arange(self.restarts - 1, device=closest.device) % closest.shape[1]
        aims = torch.cat([torch.full_like(closest.T[:1], -1), closest.T[ranks]])
        for k, clauses in enumerate(aims.split(objective.breadth)):
            region = objective.regions(len(clauses))
            points = region.sample(generator)
            if not k:
                points[:count] = objective.points
            self._follow(objective, region, points, clauses.flatten())

    def _grid(self, size: int) -> Tensor:
        """G x P shares of the way across the set's box."""
        side = int(self.grid ** (1 / size) + 1e-9)
        ticks = list(itertools.product(range(side), repeat=size)) if side > 1 else []
        return torch.tensor(ticks, dtype=torch.float64, device="cpu").view(-1, size) / (side - 1)

    def _follow(
        self, objective: Objective, region: Product, points: Tensor, clause: Tensor
    ) -> None:
        size, aimless, clause = self.step_size, clause < 0, clause.clamp_min(0)[:, None]
        for step in range(self.steps):
            if objective.finished:
                return
            with torch.enable_grad():
                points = points.detach().requires_grad_()
                margins = objective(points)
                aimed = torch.where(aimless, margins.amin(1), margins.gather(1, clause)[:, 0])
                (gradient,) = torch.autograd.grad(aimed.sum(), points)
            size *= 0.5 if 4 * step >= 3 * self.steps else 1
            points = region.project(points.detach() - size * region.ascent(gradient.nan_to_num()))
        objective(points)
