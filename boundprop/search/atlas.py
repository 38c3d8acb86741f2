"""A map of which parts of each input's parameter range were proved, broken or left open."""

from typing import Literal, get_args

import torch
from torch import Tensor

from boundprop.domains import Boxes
from boundprop.results import Ranges
from boundprop.specs.pipeline import Pipeline

_MOST_PARAMETERS = 8

Kind = Literal["proved", "broken", "open", "outer", "inner"]


class Atlas:
    """Collects boxes, if the parameters are a few named numbers."""

    def __init__(self, pipeline: Pipeline) -> None:
        point = pipeline.region[:1].lower[0]
        named = pipeline.describe(point, 0) if len(point) <= _MOST_PARAMETERS else {}
        plain = len(named) == len(point) and all(isinstance(v, float) for v in named.values())
        self.names = tuple(named) if plain else ()
        self._none = Boxes(point.new_zeros(0, dtype=torch.long), *[point[None][:0]] * 2)
        self._boxes: dict[str, list[Boxes]] = {}

    def record(self, kind: Kind, boxes: Boxes) -> None:
        if self.names and len(boxes):
            self._boxes.setdefault(kind, []).append(boxes)

    def record_shrinking(self, outer: Boxes, inner: Boxes) -> None:
        """What lies between the two boxes is proved."""
        self.record("outer", outer)
        self.record("inner", inner)

    def close(self, wanted: list[int]) -> dict[int, Ranges]:
        """The maps of some inputs. Everything recorded so far is dropped."""
        kinds, self._boxes = self._boxes, {}
        if not self.names or not wanted:
            return {}
        joined = {kind: Boxes.joined(kinds.get(kind, [self._none])) for kind in get_args(Kind)}

        def of(n: int, kind: str) -> Tensor:
            boxes = joined[kind][(joined[kind].index == n).nonzero()[:, 0]]
            return torch.stack([boxes.lower, boxes.upper], 2).cpu()

        def ranges(n: int) -> Ranges:
            proved = torch.cat([of(n, "proved"), *_shell(of(n, "outer"), of(n, "inner"))])
            return Ranges(self.names, *map(_merged, (proved, of(n, "broken"), of(n, "open"))))

        return {n: ranges(n) for n in wanted}


def _shell(outer: Tensor, inner: Tensor) -> list[Tensor]:
    """Slabs that fill the space between pairs of nested boxes, each boxes x P x 2."""
    slabs, rest = [], outer.clone()
    for axis in range(outer.shape[1]):
        for end in (0, 1):
            slab = rest.clone()
            slab[:, axis, 1 - end] = rest[:, axis, end] = inner[:, axis, end]
            slabs.append(slab[slab[:, axis, 0] < slab[:, axis, 1]])
    return slabs


def _merged(boxes: Tensor) -> Tensor:
    """Boxes of one parameter as sorted, maximal intervals."""
    if boxes.shape[1] > 1 or not len(boxes):
        return boxes
    lower, upper = boxes[boxes[:, 0, 0].argsort(), 0].unbind(1)
    reached = upper.cummax(0).values
    breaks = lower[1:] > reached[:-1]
    starts, ends = (
        torch.cat([lower[:1], lower[1:][breaks]]),
        torch.cat([reached[:-1][breaks], reached[-1:]]),
    )
    return torch.stack([starts, ends], 1)[:, None]
