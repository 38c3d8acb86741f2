"""The usual curved activations. Each declares its shape, and `Smooth` derives its bounds."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from boundprop.errors import ModelError
from boundprop.layers.smooth import Smooth


class Sigmoid(Smooth):
    """1 / (1 + exp(-z))."""

    knots = (0.0,)
    increasing = True

    def __call__(self, z: Tensor) -> Tensor:
        return z.sigmoid()

    def derivative(self, z: Tensor) -> Tensor:
        return _bell(z)

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        return _bell_inverse(slope) * (1 if piece else -1)


class Tanh(Smooth):
    """2 sigmoid(2 z) - 1."""

    knots = (0.0,)
    increasing = True

    def __call__(self, z: Tensor) -> Tensor:
        return z.tanh()

    def derivative(self, z: Tensor) -> Tensor:
        return 4 * _bell(2 * z)

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        return _bell_inverse(slope / 4) * (0.5 if piece else -0.5)


class ELU(Smooth):
    """z above 0, and alpha (exp(z) - 1) below, for an alpha of any sign."""

    knots = (0.0,)

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = alpha
        self.increasing = alpha >= 0
        self.cancelling = max(1.0, abs(alpha))

    def __call__(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, z, self.alpha * z.clamp_max(0).expm1())

    def derivative(self, z: Tensor) -> Tensor:
        return torch.where(z > 0, 1.0, self.alpha * z.clamp_max(0).exp())

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        return (slope / self.alpha).nan_to_num(0.0).clamp_min(0).log()


class Softplus(Smooth):
    """log(1 + exp(beta z)) / beta, and z itself where beta z > threshold, as in torch.

    The switch is a small jump down. An infinite threshold gives the function with no jump.
    """

    increasing = True

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        if not beta or not math.isfinite(beta) or not threshold > -math.inf:
            raise ModelError(f"Softplus is undefined with beta={beta} and threshold={threshold}")
        self.beta, self.threshold = beta, threshold
        self.knots = (threshold / beta,) if threshold < math.inf else ()
        self._jump = (max(-threshold, 0) + math.log1p(math.exp(-abs(threshold)))) / abs(beta)

    def __call__(self, z: Tensor) -> Tensor:
        scaled = self.beta * z
        return torch.where(scaled > self.threshold, z, F.logsigmoid(-scaled) / -self.beta)

    def derivative(self, z: Tensor) -> Tensor:
        scaled = self.beta * z
        return torch.where(scaled > self.threshold, 1.0, scaled.sigmoid())

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        return slope.clamp(0, 1).logit() / self.beta

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        least, most = super().interval(lower, upper)
        jump = self._jump_within(lower, upper, lower.dtype)
        return least - jump, most + jump

    def execution_error(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor:
        # exp(beta z) overflows in a library that does not switch to the identity in time.
        largest = torch.maximum(self.beta * lower, self.beta * upper).clamp_max(self.threshold)
        jump = self._jump_within(lower, upper, dtype)
        error = super().execution_error(lower, upper, dtype) + jump
        error = error + 4 * torch.finfo(dtype).eps / abs(self.beta)
        return error.masked_fill(largest > math.log(torch.finfo(dtype).max) - 1, math.inf)

    def _jump_within(self, lower: Tensor, upper: Tensor, dtype: torch.dtype) -> Tensor | float:
        """The jump, where the interval comes within a rounding in `dtype` of it."""
        if not self._jump:
            return 0.0
        eps = torch.finfo(dtype).eps
        knot, near = self.knots[0], 4 * eps * abs(self.knots[0]) + torch.finfo(dtype).tiny
        crossed = (lower <= knot + near) & (upper >= knot - near)
        return crossed.to(lower.dtype) * (self._jump * (1 + 8 * eps))


class GELU(Smooth):
    """z Phi(z), with the normal distribution function Phi or with its "tanh" approximation."""

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ModelError(f"GELU's approximation is 'none' or 'tanh', not {approximate!r}")
        self.approximate = approximate
        knot = math.sqrt(2) if approximate == "none" else 1.4185040087908283
        self.knots = (-knot, knot)

    def __call__(self, z: Tensor) -> Tensor:
        return z * self._distribution(_unsaturated(z))

    def derivative(self, z: Tensor) -> Tensor:
        z = _unsaturated(z)
        return self._distribution(z) + z * self._density(z)

    def _distribution(self, z: Tensor) -> Tensor:
        if self.approximate == "none":
            return 0.5 * torch.erfc(z * -math.sqrt(0.5))
        return _logit(z).sigmoid()

    def _density(self, z: Tensor) -> Tensor:
        if self.approximate == "none":
            return torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return _bell(_logit(z)) * math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * z * z)


class SiLU(Smooth):
    """z sigmoid(z). It changes curvature where z tanh(z / 2) = 2."""

    knots = (-2.3993572805154675, 2.3993572805154675)

    def __call__(self, z: Tensor) -> Tensor:
        return z * z.sigmoid()

    def derivative(self, z: Tensor) -> Tensor:
        return z.sigmoid() + z * _bell(z)


class Hardswish(Smooth):
    """0, then the parabola z (z + 3) / 6 on [-3, 3], then z."""

    knots = (-3.0, 3.0)

    def __call__(self, z: Tensor) -> Tensor:
        return z * ((z + 3).clamp(0, 6) / 6)

    def derivative(self, z: Tensor) -> Tensor:
        return torch.where(z.abs() < 3, z / 3 + 0.5, z.sign().relu())

    def stationary(self, slope: Tensor, piece: int) -> Tensor:
        return 3 * slope - 1.5


def _bell(z: Tensor) -> Tensor:
    """The derivative of the logistic function, with no cancellation in the tails."""
    tail = (-z.abs()).sigmoid()
    return tail * (1 - tail)


def _bell_inverse(slope: Tensor) -> Tensor:
    """The z >= 0 whose `_bell` is nearest to `slope`."""
    slope = slope.clamp(0, 0.25)
    return 2 * (1 - 4 * slope).sqrt().log1p() - (4 * slope).log()


def _logit(z: Tensor) -> Tensor:
    """The logit of the approximate Phi, since (1 + tanh(x)) / 2 = sigmoid(2 x)."""
    return math.sqrt(8 / math.pi) * z * (1 + 0.044715 * z * z)


def _unsaturated(z: Tensor) -> Tensor:
    """Beyond 40, Phi is 0 or 1 in every format, and powers of z could only overflow."""
    return z.clamp(-40, 40)
