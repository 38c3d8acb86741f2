"""Coefficient rows for back-substitution, dense or as local windows.

Rows come in G groups of K. The rows of a group belong to one subproblem and, while they are
windows, lie at one place, so whatever is looked up for one of them serves all K.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.fusion import fused
from boundprop.layers import Add, Affine, Conv, Scale, Shape
from boundprop.rounding import spread

Pair = tuple[int, int]

# Looking up a group's relaxations costs about as much as this many rows.
_GROUP_COST = 0.7
# Windows that cover this share of their map are no cheaper than dense rows.
_DENSE_FROM = 0.8


@dataclass(frozen=True, eq=False)
class Window:
    """Group g's window starts at anchors[g] * stride - offset, and may overhang the map.

    `anchors` is G x 2 and lies within `grid`, the height and width of the map that they came from.
    """

    anchors: Tensor
    grid: Pair
    stride: Pair = (1, 1)
    offset: Pair = (0, 0)


@dataclass(frozen=True, eq=False)
class Rows:
    """Linear functions of a node of shape `shape`.

    Attributes:
        values: G x K x *shape, or G x K x h x w x C with a `window`.
        owner: Each group's subproblem, or None when group g belongs to subproblem g.
    """

    values: Tensor
    shape: Shape
    owner: Tensor | None = None
    window: Window | None = None

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, part: slice) -> "Rows":
        window = self.window and replace(self.window, anchors=self.window.anchors[part])
        return Rows(self.values[part], self.shape, self.owners[part], window)

    @property
    def owners(self) -> Tensor:
        return (
            torch.arange(len(self), device=self.values.device) if self.owner is None else self.owner
        )

    def take(self, data: Tensor) -> Tensor:
        """What each group sees of B x *shape data (or 1 x *shape, shared), with zeros outside.

        A map may have any number of channels. The result lines up with one row of `values`.
        """
        if self.window is None:
            return (
                data if self.owner is None or len(data) == 1 else data.index_select(0, self.owner)
            )
        (top, left, bottom, right), (h, w) = self._overhang, self.values.shape[2:4]
        channels = data.shape[3]
        padded = F.pad(data, (0, 0, left, right, top, bottom))
        runs = padded.reshape(-1).unfold(0, w * channels, channels)
        starts = self._starts if len(data) > 1 else self._starts % math.prod(padded.shape[1:3])
        return runs.index_select(0, starts).view(len(self), h, w, channels)

    def reach(self, radius: Tensor) -> Tensor:
        """The inner product of each row's magnitudes with its subproblem's `radius`: G x K."""
        return spread(self.values.flatten(2), self._beside(radius), 2)

    def relaxed(self, lines: Sequence[Tensor]) -> tuple["Rows", Tensor]:
        """The rows over an activation's input, and their G x K offsets, by its `Lines`."""
        values, offset = _relaxed(self.values.flatten(2), *map(self._beside, lines))
        return replace(self, values=values.view(self.values.shape)), offset

    def _beside(self, data: Tensor) -> Tensor:
        return self.take(data).flatten(1)[:, None]

    def project(self, generators: Tensor) -> Tensor:
        """Each row's inner product with d generators (B or 1 x d x *shape): G x K x d."""
        d = generators.shape[1]
        if self._projects_locally(d):
            seen = self.take(generators.movedim(1, -1).flatten(3))
            return self.values.flatten(2) @ seen.view(len(self), -1, d)
        dense = self.dense()
        seen = dense.take(generators).flatten(2).mT
        return dense.values.flatten(2) @ (seen[0] if len(seen) == 1 else seen)

    def entries_after_projection(self, d: int) -> int:
        """How many numbers one group will hold while it is projected on d generators."""
        local = self._projects_locally(d)
        area = math.prod(self.values.shape[2:] if local else self.shape)
        return area * (max(d, 1) if local else self.values.shape[1])

    def _projects_locally(self, d: int) -> bool:
        area = math.prod(self.values.shape[2:])
        return self.window is not None and d * area < 2 * self.values.shape[1] * math.prod(
            self.shape
        )

    def dense(self) -> "Rows":
        if self.window is None:
            return self
        (top, left, bottom, right), (height, width, channels) = self._overhang, self.shape
        groups, count, h, w = self.values.shape[:4]
        tall, wide = top + height + bottom, left + width + right
        device = self.values.device
        corners = (self._starts % (tall * wide)).view(groups, 1, h, 1)
        pages = torch.arange(groups * count, device=device).view(groups, count, 1, 1) * (
            tall * wide
        )
        places = pages + corners + torch.arange(w, device=device)
        canvas = self.values.new_zeros(groups * count * tall * wide, channels)
        canvas.index_copy_(0, places.flatten(), self.values.reshape(-1, channels))
        canvas = canvas.view(groups, count, tall, wide, channels)
        values = canvas[:, :, top : top + height, left : left + width].contiguous()
        return Rows(values, self.shape, self.owner)

    def inside(self) -> "Rows":
        """The rows with the overhang of their windows set to zero, as zero padding demands."""
        if self.window is None or not any(self._overhang):
            return self
        mask = self.take(self.values.new_ones(1, *self.shape[:2], 1))
        return replace(self, values=self.values * mask[:, None])

    def entries_after(self, layer: Affine, shapes: list[Shape]) -> int:
        """How many numbers one group will hold after `transposed`."""
        field = self._field(layer, shapes)
        if field is None:
            return self.values.shape[1] * max(math.prod(self.shape), sum(map(math.prod, shapes)))
        return self.values.shape[1] * math.prod(field) * shapes[0][2]

    def transposed(self, layer: Affine, shapes: list[Shape]) -> list["Rows"]:
        """The same functions, but for the bias, as rows over each of the layer's inputs."""
        groups = self.values.shape[:2]
        if self.window is None or self._field(layer, shapes) is None:
            parts = layer.transpose(self.dense().values.flatten(0, 1))
            return [Rows(x.unflatten(0, groups), tuple(x.shape[1:]), self.owner) for x in parts]
        if isinstance(layer, Scale):
            weight = layer.weight.like(self.values).expand(1, *self.shape)
            return [replace(self, values=self.values * self.take(weight)[:, None])]
        if not isinstance(layer, Conv):
            return [replace(self, values=x) for x in layer.transpose(self.values)]
        (sy, sx), (oy, ox), (ty, tx) = self.window.stride, self.window.offset, layer.stride
        offset = oy * ty + layer.padding[0], ox * tx + layer.padding[1]
        window = replace(self.window, stride=(sy * ty, sx * tx), offset=offset)
        values = layer.spread(self.values.flatten(0, 1)).unflatten(0, groups)
        return [Rows(values, shapes[0], self.owner, window)]

    def __add__(self, other: "Rows") -> "Rows":
        a, b = self.window, other.window
        if a is None or b is None or a.stride != b.stride:
            return Rows(self.dense().values + other.dense().values, self.shape, self.owner)
        top, left = map(max, a.offset, b.offset)
        starts = [(top - window.offset[0], left - window.offset[1]) for window in (a, b)]
        ends = [
            (y + rows.values.shape[2], x + rows.values.shape[3])
            for (y, x), rows in zip(starts, (self, other), strict=True)
        ]
        h, w = map(max, *ends)
        first, second = (
            F.pad(rows.values, (0, 0, x, w - right, y, h - bottom))
            for rows, (y, x), (bottom, right) in zip((self, other), starts, ends, strict=True)
        )
        return Rows(first + second, self.shape, self.owner, replace(a, offset=(top, left)))

    def _field(self, layer: Affine, shapes: list[Shape]) -> Pair | None:
        """The windows' height and width after the layer, or None if the rows turn dense."""
        if self.window is None or not isinstance(layer, Conv | Scale | Add):
            return None
        h, w = self.values.shape[2:4]
        if isinstance(layer, Conv):
            h, w = layer.field(h, w)
        return (h, w) if h * w < _DENSE_FROM * math.prod(shapes[0][:2]) else None

    @cached_property
    def _overhang(self) -> tuple[int, int, int, int]:
        """How far windows can pass the map: top, left, bottom, right."""
        assert self.window is not None
        grid, stride, offset = self.window.grid, self.window.stride, self.window.offset
        bottom, right = (
            max((grid[i] - 1) * stride[i] - offset[i] + self.values.shape[2 + i] - self.shape[i], 0)
            for i in (0, 1)
        )
        return *offset, bottom, right

    @cached_property
    def _starts(self) -> Tensor:
        """The pixel of the padded batch at which each line of each window starts."""
        assert self.window is not None
        top, left, bottom, right = self._overhang
        tall, wide = top + self.shape[0] + bottom, left + self.shape[1] + right
        (y, x), (sy, sx) = self.window.anchors.unbind(1), self.window.stride
        corner = (self.owners * tall + y * sy) * wide + x * sx
        lines = torch.arange(0, self.values.shape[2] * wide, wide, device=corner.device)
        return (corner[:, None] + lines).flatten()


@fused
def _relaxed(
    rows: Tensor, slope: Tensor, slope_gap: Tensor, offset: Tensor, offset_gap: Tensor
) -> tuple[Tensor, Tensor]:
    size = rows.abs()
    return rows * slope - size * slope_gap, (rows * offset - size * offset_gap).sum(2)


@dataclass(frozen=True, eq=False)
class Packing:
    """The true entries of a places x items mask, laid out in groups of K that share a place.

    Attributes:
        place, item: Where each entry is in the mask.
        slot: Where each entry is among the G x K, which are padded.
        places: Each group's place.
    """

    place: Tensor
    item: Tensor
    slot: Tensor
    places: Tensor
    width: int

    @classmethod
    def of(cls, mask: Tensor, one_group: bool = False) -> "Packing":
        """The cheapest packing or, with `one_group`, one with a single group for each place."""
        place, item = mask.nonzero().unbind(1)
        used, which, counts = place.unique_consecutive(return_inverse=True, return_counts=True)
        width = int(counts.max()) if one_group else _cheapest_width(counts)
        groups = (counts + (width - 1)) // width
        shift = (groups.cumsum(0) - groups) * width - (counts.cumsum(0) - counts)
        slot = torch.arange(len(place), device=mask.device) + shift[which]
        return cls(place, item, slot, used.repeat_interleave(groups), width)

    def pack(self, entries: Tensor) -> Tensor:
        """One value for each entry, as G x K x ..., padded with zeros."""
        packed = entries.new_zeros(len(self.places) * self.width, *entries.shape[1:])
        return packed.index_copy(0, self.slot, entries).unflatten(0, (-1, self.width))

    def unpack(self, packed: Tensor) -> Tensor:
        return packed.flatten(0, 1)[self.slot]


def _cheapest_width(counts: Tensor) -> int:
    histogram = [(n, places) for n, places in enumerate(counts.bincount().tolist()) if places]
    most = histogram[-1][0]

    def cost(width: int) -> float:
        return sum(-(-n // width) * places for n, places in histogram) * (width + _GROUP_COST)

    return min({min(most, width) for width in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)}, key=cost)
