"""Affine layers: y = W x + b, for one or more inputs x.

Tensors have one leading batch axis. Feature maps are stored channels-last, as H x W x C.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.fusion import fused
from boundprop.rounding import floor, gamma

Shape = tuple[int, ...]

# From these many entries and multiply-adds on, a product pays for the set-up of a convolution.
_LARGE_MATRIX, _LARGE_PRODUCT = 2**18, 2**24
_LONG_BATCH = 100


class Constant:
    """A layer's tensor, cast once for each dtype and device that asks for it."""

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._cache: dict[tuple[Hashable, torch.dtype, torch.device], Tensor] = {}

    def like(self, x: Tensor) -> Tensor:
        return self.derive("value", x, lambda: self.value.to(x))

    def magnitude(self, x: Tensor) -> Tensor:
        """|value|, raised where it is so small that its cast may have underflowed."""

        layout = torch.channels_last if self.value.ndim == 4 else torch.contiguous_format

        def make() -> Tensor:
            return _magnitude(self.value.to(x.device), x.dtype).contiguous(memory_format=layout)

        return self.derive("magnitude", x, make)

    def derive(self, name: Hashable, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        """A tensor that `make` computes from the value, for the dtype and device of `x`."""
        if self.value.requires_grad and torch.is_grad_enabled():
            return make()
        key = (name, x.dtype, x.device)
        if key not in self._cache:
            self._cache[key] = make().detach()
        return self._cache[key]


@fused
def _magnitude(value: Tensor, dtype: torch.dtype) -> Tensor:
    size, info = value.abs(), torch.finfo(dtype)
    return torch.maximum(size.to(dtype), (size > 0).to(dtype) * (2 * info.tiny / info.eps))


class Affine(ABC):
    """An affine map, with what is needed to bound its rounding.

    Attributes:
        terms: The roundings in one entry of `linear`: the length of its sum. 0 means exact.
        fan_out: The same for `transpose`.
        bias: b, broadcastable to the output, or None.
        bias_size: The sum of the magnitudes of whatever was added up to make b.
        folded: How many float64 roundings went into making W and b from the model's own numbers.
            W is within gamma(folded) |W| of the true one, and b within gamma(folded) bias_size.
    """

    terms: int = 0
    fan_out: int = 0

    def __init__(
        self, bias: Tensor | None = None, bias_size: Tensor | None = None, folded: int = 0
    ) -> None:
        self.bias = None if bias is None else Constant(bias)
        self.bias_size = self.bias if bias_size is None else Constant(bias_size.detach())
        self.folded = folded

    @abstractmethod
    def linear(self, *inputs: Tensor) -> Tensor:
        """W x."""

    @abstractmethod
    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        """rows W: for each input, the rows that give the same inner product."""

    def magnitude(self, *radii: Tensor) -> Tensor:
        """At least |W| r. The default suits a layer with no negative weight."""
        return self.linear(*radii)

    def __call__(self, *inputs: Tensor) -> Tensor:
        y = self.linear(*inputs)
        return y if self.bias is None else y + self.bias.like(y)

    def error(self, relative: float, *radii: Tensor) -> Tensor:
        """|W| r, plus a `relative` error of the bias, plus what underflow can cost."""
        return self.magnitude(*radii) + self._bias_error(relative, radii[0])

    def roundoff(self, terms: int, dtype: torch.dtype) -> float:
        """The relative error of a sum of `terms` products with this layer's weights."""
        return gamma(terms + 6, dtype) + 2 * gamma(self.folded, torch.float64)

    def _bias_error(self, relative: float, like: Tensor) -> Tensor | float:
        if (size := self.bias_size) is None:
            return floor(like.dtype)
        return size.derive(
            relative, like, lambda: size.magnitude(like).detach() * relative + floor(like.dtype)
        )


class Weighted(Affine):
    """An affine layer of one input whose product is one kernel, run with W or with |W|."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        bias_size: Tensor | None = None,
        folded: int = 0,
    ) -> None:
        super().__init__(bias, bias_size, folded)
        self.weight = Constant(weight)

    @abstractmethod
    def product(self, x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        """The layer with these weights. `shift` has one number for each of their rows."""

    def linear(self, *inputs: Tensor) -> Tensor:
        return self.product(inputs[0], self.weight.like(inputs[0]))

    def magnitude(self, *radii: Tensor) -> Tensor:
        return self.product(radii[0], self.weight.magnitude(radii[0]))

    def __call__(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.bias is None:
            return self.linear(x)
        return self._shifted(x, self.weight.like(x), self.bias.like(x))

    def error(self, relative: float, *radii: Tensor) -> Tensor:
        (r,) = radii
        return self._shifted(r, self.weight.magnitude(r), self._bias_error(relative, r))

    def _shifted(self, x: Tensor, weight: Tensor, shift: Tensor | float) -> Tensor:
        """Inside the kernel where it can be, which saves a pass over the result."""
        if isinstance(shift, Tensor) and shift.ndim == 1 and shift.shape == weight.shape[:1]:
            return self.product(x, weight, shift)
        return self.product(x, weight).add_(shift)


class Dense(Weighted):
    """A matrix (outputs x inputs) applied to the last axis."""

    @cached_property
    def terms(self) -> int:  # type: ignore[override]
        return self.weight.value.shape[1]

    @property
    def fan_out(self) -> int:  # type: ignore[override]
        return self.weight.value.shape[0]

    def product(self, x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        if not _is_large(x, weight):
            return F.linear(x, weight, shift)
        y = _convolved(x, weight)
        return y if shift is None else y.add_(shift)

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        weight = self.weight.like(rows)
        if not _is_large(rows, weight) or weight.requires_grad:
            return (rows @ weight,)
        return (_convolved(rows, self.weight.derive("turned", rows, weight.T.contiguous)),)


def _is_large(x: Tensor, weight: Tensor) -> bool:
    size, suits = weight.numel(), x.ndim == 2 and x.dtype == torch.float32 and x.is_cpu
    return suits and size >= _LARGE_MATRIX and size * len(x) >= _LARGE_PRODUCT


def _convolved(x: Tensor, weight: Tensor) -> Tensor:
    """x W^T as a 1 x 1 convolution, which on some processors is twice as fast as a matrix product.

    A library repacks the kernel at each call, so a short batch plays the kernel, and W the image.
    """
    swapped = len(x) < _LONG_BATCH
    image, kernel = (weight, x) if swapped else (x, weight)
    y = F.conv2d(image[None, None].permute(0, 3, 1, 2), kernel[..., None, None])[0, :, 0]
    return (y if swapped else y.T).contiguous()


class Scale(Weighted):
    """An elementwise factor and shift, each broadcastable to the input's shape."""

    terms = fan_out = 1

    def product(self, x: Tensor, weight: Tensor, shift: Tensor | None = None) -> Tensor:
        return x * weight if shift is None else torch.addcmul(shift, x, weight)

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (self.linear(rows),)


class Add(Affine):
    """The sum of inputs of one shape, each with a sign of +1 or -1."""

    def __init__(self, signs: tuple[int, ...] = (1, 1)) -> None:
        super().__init__()
        self.signs = signs
        self.terms = len(signs)

    def linear(self, *inputs: Tensor) -> Tensor:
        total = inputs[0] if self.signs[0] > 0 else -inputs[0]
        for sign, x in zip(self.signs[1:], inputs[1:], strict=True):
            total = torch.add(total, x, alpha=sign)
        return total

    def magnitude(self, *radii: Tensor) -> Tensor:
        return sum(radii[1:], radii[0])

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        return tuple(rows if sign > 0 else -rows for sign in self.signs)


class Reshape(Affine):
    """The same entries in the same order, under another shape."""

    def __init__(self, source: Shape, shape: Shape) -> None:
        super().__init__()
        self.source, self.shape = source, shape

    def linear(self, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(len(inputs[0]), *self.shape)

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows.reshape(len(rows), *self.source),)


class Gather(Affine):
    """Any other rearrangement: `index` holds, for each output, a position in the flat input."""

    def __init__(self, source: Shape, index: Tensor) -> None:
        super().__init__()
        self.source, self.index = source, index.contiguous()
        self.fan_out = int(index.flatten().bincount().max()) - 1

    def linear(self, *inputs: Tensor) -> Tensor:
        flat = inputs[0].reshape(len(inputs[0]), math.prod(self.source))
        return flat.gather(1, self._positions(flat)).view(len(flat), *self.index.shape)

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        flat = rows.reshape(len(rows), self.index.numel())
        total = flat.new_zeros(len(rows), math.prod(self.source))
        return (total.scatter_add_(1, self._positions(flat), flat).view(len(rows), *self.source),)

    def _positions(self, batch: Tensor) -> Tensor:
        return self.index.to(batch.device).view(1, -1).expand(len(batch), -1)


class Concat(Affine):
    """The inputs, flattened and laid end to end."""

    def __init__(self, sources: tuple[Shape, ...]) -> None:
        super().__init__()
        self.sources = sources
        self._sizes = [math.prod(shape) for shape in sources]

    def linear(self, *inputs: Tensor) -> Tensor:
        return torch.cat(
            [x.reshape(len(x), n) for x, n in zip(inputs, self._sizes, strict=True)], 1
        )

    def transpose(self, rows: Tensor) -> tuple[Tensor, ...]:
        parts = zip(rows.split(self._sizes, 1), self.sources, strict=True)
        return tuple(part.reshape(len(rows), *shape) for part, shape in parts)
