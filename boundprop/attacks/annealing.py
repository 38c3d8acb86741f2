"""Simulated annealing in parameter space: the low-frequency attack LFBA, kept inside the set."""

from dataclasses import dataclass

import torch

from boundprop.attacks.attack import Attack, Objective
from boundprop.specs import checks


@dataclass(frozen=True)
class Annealing(Attack):
    """A random walk that needs no gradient.

    Each move changes a few parameters and is projected back onto the set. One that raises the
    margin by r is still taken with probability exp(-r / T), and T falls to 0 over the run.

    Attributes:
        steps: How many moves are tried.
        step_size: The longest move, as a share of the set's radius.
        temperature: The first T, as a share of the mean change that a move makes to the margin.
    """

    steps: int = 300
    step_size: float = 2.0
    temperature: float = 0.3

    def __post_init__(self) -> None:
        checks.whole("steps", self.steps, 0)
        checks.non_negative("temperature", checks.number("temperature", self.temperature))
        checks.positive("step_size", self.step_size)

    @torch.no_grad()
    def descend(self, objective: Objective, generator: torch.Generator) -> None:
        region, points = objective.region, objective.points
        count, size = points.shape
        margin = objective(points).amin(1).nan_to_num(torch.inf)
        changes = torch.zeros_like(margin)

        def uniform(columns: int) -> torch.Tensor:
            return torch.rand(count, columns, generator=generator, device="cpu").to(points)

        for step in range(self.steps):
            if objective.finished:
                return
            remaining = 1 - step / self.steps
            moved = uniform(size).topk(1 + int(remaining * size / 4)).indices
            direction = torch.zeros_like(points).scatter(1, moved, uniform(moved.shape[1]) - 0.5)
            tried = region.project(points + self.step_size * uniform(1) * region.ascent(direction))
            found = objective(tried).amin(1)

            changes += (found - margin).abs().nan_to_num(0.0, 0.0)
            temperature = self.temperature * remaining**2 * changes / (step + 1)
            taken = found <= margin - temperature * (1 - uniform(1)[:, 0]).log()
            points = torch.where(taken[:, None], tried, points)
            margin = torch.where(taken, found, margin)
