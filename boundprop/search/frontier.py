"""Subproblems as stacked tensors, and the stacks in which they wait."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from boundprop.domains import Boxes, State


class Rung(NamedTuple):
    """Where subproblems wait. Lower rungs go first.

    So the whole opening grid is bounded, and probed, before any part of it is refined.
    """

    stage: int = 0
    past_opening: bool = False
    precision: int = 0


@dataclass(frozen=True, eq=False)
class Subproblems:
    """B parts of the inputs' sets that are still to be proved.

    Attributes:
        index: B. The input that each belongs to.
        lower, upper: B x P. Each is its input's region met with this box.
        open: B x C. The clauses not yet proved on it.
        bound: B. A proved lower bound on the margin of those clauses.
        state: What the domain hands down from the parent.
    """

    index: Tensor
    lower: Tensor
    upper: Tensor
    open: Tensor
    bound: Tensor
    state: State = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    @property
    def boxes(self) -> Boxes:
        return Boxes(self.index, self.lower, self.upper)

    def __getitem__(self, part: Tensor | slice) -> "Subproblems":
        if isinstance(part, Tensor) and part.dtype == torch.bool:
            part = part.nonzero()[:, 0]
            if len(part) == len(self):
                return self
        state = {key: value[part] for key, value in self.state.items()}
        index, lower, upper, open_, bound = (column[part] for column in self._columns)
        return Subproblems(index, lower, upper, open_, bound, state)

    @classmethod
    def joined(cls, parts: Sequence["Subproblems"]) -> "Subproblems":
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(part._columns for part in parts), strict=True)
        index, lower, upper, open_, bound = map(torch.cat, columns)
        state = {key: torch.cat([part.state[key] for part in parts]) for key in parts[0].state}
        return cls(index, lower, upper, open_, bound, state)

    @property
    def _columns(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.index, self.lower, self.upper, self.open, self.bound


class Frontier:
    """One stack for each rung. Taking the newest first keeps memory flat."""

    def __init__(self) -> None:
        self._stacks: dict[Rung, list[Subproblems]] = {}

    def push(self, rung: Rung, subproblems: Subproblems) -> None:
        if len(subproblems):
            self._stacks.setdefault(rung, []).append(subproblems)

    def lowest(self) -> Rung | None:
        return min((rung for rung, stack in self._stacks.items() if stack), default=None)

    def pop(self, rung: Rung, most: int) -> Subproblems:
        stack, taken = self._stacks[rung], list[Subproblems]()
        while stack and most and (not taken or stack[-1].state.keys() == taken[0].state.keys()):
            top = stack.pop()
            if len(top) > most:
                stack.append(top[most:])
                top = top[:most]
            taken.append(top)
            most -= len(top)
        return Subproblems.joined(taken)

    def remove(self, inputs: Tensor) -> list[Subproblems]:
        """Take out, and return, the subproblems of the inputs that a mask marks."""
        removed = []
        for stack in self._stacks.values():
            kept = []
            for part in stack:
                gone = inputs[part.index]
                if gone.any():
                    removed.append(part[gone])
                    part = part[~gone]
                kept += [part] if len(part) else []
            stack[:] = kept
        return removed
