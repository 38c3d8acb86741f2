"""Convolution, and its transpose over local windows."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.layers.affine import Weighted

_SMALL_MATRIX = 2**17  # entries
# A library computes this many channels at once, however few there are.
_FEW_CHANNELS = 16
# In float64, torch copies out every window of a batch first. This many entries stay in cache.
_UNFOLDED = 2**19


class Conv(Weighted):
    """A zero-padded 2-D convolution of an H x W x C map, with torch's weight layout.

    `size` is the input's (H, W), and `padding` is (top, left, bottom, right).
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        bias_size: Tensor | None = None,
        folded: int = 0,
        *,
        size: tuple[int, int],
        stride: tuple[int, int] = (1, 1),
        padding: tuple[int, int, int, int] = (0, 0, 0, 0),
        dilation: tuple[int, int] = (1, 1),
        groups: int = 1,
    ) -> None:
        weight = weight.contiguous(memory_format=torch.channels_last)
        super().__init__(weight, bias, bias_size, folded)
        self.size, self.stride, self.padding = size, stride, padding
        self.dilation, self.groups = dilation, groups
        self._channels = weight.shape[1] * groups
        self.terms = math.prod(weight.shape[1:])
        self.fan_out = weight.shape[0] // groups * math.prod(weight.shape[2:])
        self._block = self._best_block()
        # With AVX-512, oneDNN gives wrong sums or crashes on some of these. It has no float64.
        one_column = padding[1] + size[1] + padding[3] < self.field(1, 2)[1]
        self._distrusted = stride[1] > 1 and (one_column or tuple(dilation) != (1, 1))
        unfolded = self.terms * groups * math.prod(size) // math.prod(stride)
        self._unfolded_batch = max(_UNFOLDED // max(unfolded, 1), 4)

    def product(self, x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        if self._distrusted and x.dtype != torch.float64 and x.is_cpu:
            shift = None if shift is None else shift.double()
            return self.product(x.double(), weight.double(), shift).to(x.dtype)
        if x.dtype == torch.float64 and x.is_cpu and len(x) > 1.5 * self._unfolded_batch:
            parts = x.split(self._unfolded_batch)
            return torch.cat([self.product(part, weight, shift) for part in parts])
        top, left, bottom, right = self.padding
        if (top, left) != (bottom, right):
            x, top, left = F.pad(x, (0, 0, left, right, top, bottom)), 0, 0
        # Only its strides tell torch that a map of one channel is channels-last.
        maps = (x if self._channels > 1 else x.reshape(-1).view(x.shape)).permute(0, 3, 1, 2)
        maps = F.conv2d(maps, weight, shift, self.stride, (top, left), self.dilation, self.groups)
        return maps.permute(0, 2, 3, 1).contiguous()

    def field(self, h: int, w: int) -> tuple[int, int]:
        """The size of the receptive field of an h x w window of the output."""
        kh, kw = self.weight.value.shape[2:]
        (sy, sx), (dy, dx) = self.stride, self.dilation
        return (h - 1) * sy + (kh - 1) * dy + 1, (w - 1) * sx + (kw - 1) * dx + 1

    def spread(self, windows: Tensor) -> Tensor:
        """Rows over a window of the output, as rows over its whole receptive field.

        A library's transposed convolution is slow on tiny windows, on strides and on few channels.
        The same sums are then a matrix product, or a plain convolution whose channels are a block
        of pixels.
        """
        count, h, w, outputs = windows.shape
        field = (*self.field(h, w), self._channels)
        if h * w * outputs * math.prod(field) <= _SMALL_MATRIX:
            matrix = self.weight.derive(("matrix", h, w), windows, lambda: self._matrix(windows))
            return (windows.flatten(1) @ matrix).view(count, *field)
        if self._block is None:
            return self._transposed(windows)
        (by, bx), step = self._block, self._block[0] // self.stride[0]
        if field[0] % step or field[1] % step:
            windows = F.pad(windows, (0, 0, 0, 1, 0, 1))
        kernel = self.weight.derive("blocks", windows, lambda: self._blocks(windows, step))
        padding = kernel.shape[2] - step, kernel.shape[3] - step
        maps = F.conv2d(windows.permute(0, 3, 1, 2), kernel, None, step, padding)
        maps = maps.permute(0, 2, 3, 1)
        shape = count, maps.shape[1] * by, maps.shape[2] * bx, field[2]
        return maps.unflatten(3, (by, -1)).transpose(2, 3).reshape(shape)[:, : field[0], : field[1]]

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        (top, left), (h, w) = self.padding[:2], self.field(*rows.shape[1:3])
        native = self._block is None or self._channels > _FEW_CHANNELS
        if native and (h - 2 * top, w - 2 * left) == tuple(self.size):
            return (self._transposed(rows, (top, left)).contiguous(),)
        if top >= h or left >= w:  # the layer reads only padding
            return (rows.new_zeros(len(rows), *self.size, self._channels),)
        sides = 0, 0, -left, self.size[1] + left - w, -top, self.size[0] + top - h
        return (F.pad(self.spread(rows), sides).contiguous(),)

    def _best_block(self) -> tuple[int, int] | None:
        """The pixels that `spread` makes at once, unless the library does better."""
        if self.stride == (1, 1):
            return (2, 2) if 4 * self._channels <= _FEW_CHANNELS else None
        (kh, kw), (sy, sx) = self.weight.value.shape[2:], self.stride
        has_no_zeros = kh % sy == kw % sx == 0 and self.groups == 1 and self.dilation == (1, 1)
        return self.stride if has_no_zeros or self._channels < _FEW_CHANNELS else None

    def _transposed(self, windows: Tensor, crop: tuple[int, int] = (0, 0)) -> Tensor:
        maps, weight = windows.permute(0, 3, 1, 2), self.weight.like(windows)
        maps = F.conv_transpose2d(
            maps, weight, None, self.stride, crop, 0, self.groups, self.dilation
        )
        return maps.permute(0, 2, 3, 1)

    def _matrix(self, windows: Tensor) -> Tensor:
        """What `spread` makes of each entry of such a window."""
        return self._transposed(_units(windows)).flatten(1)

    def _blocks(self, windows: Tensor, step: int) -> Tensor:
        """A kernel with a channel for each entry of a block, which is `step` strides square."""
        (sy, sx), (kh, kw) = self.stride, self.field(1, 1)
        kernel = self._transposed(_units(windows[:, :1, :1]))
        kernel = F.pad(kernel, (0, 0, 0, -kw % sx, 0, -kh % sy))
        taps = kernel.unflatten(2, (-1, sx)).unflatten(1, (-1, sy)).flip(1, 3)
        taps = taps.permute(2, 4, 5, 0, 1, 3).flatten(0, 2)
        places = itertools.product(range(step), repeat=2)
        moved = [F.pad(taps, (x, step - 1 - x, y, step - 1 - y)) for y, x in places]
        return torch.cat(moved).contiguous(memory_format=torch.channels_last)


def _units(windows: Tensor) -> Tensor:
    """For each entry of such a window, the window that is 1 there and 0 elsewhere."""
    shape = windows.shape[1:]
    return torch.eye(shape.numel(), dtype=windows.dtype, device=windows.device).view(-1, *shape)
