"""Convex combinations of a clause's rows.

A clause holds where any of its rows is positive, and different rows may serve in different parts of
a subproblem. The largest row is at least any convex combination, so one positive combination proves
the clause even though no row does.
"""

import torch
from torch import Tensor

from boundprop.rounding import floor, gamma

# Weights are multiples of this, so that they sum to exactly 1.
_GRID = 2.0**-22
_ROUNDS = 16


def mixed(base: Tensor, rows: Tensor, weights: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    """One function below the largest of K functions base + rows dy, wherever |dy| <= deviation.

    `base` and `weights` are B x K, `rows` is B x K x outputs, and `deviation` is B x outputs.
    The weights are only a hint.
    """
    size = base.shape[1]
    if size == 1:
        return base[:, 0], rows[:, 0]
    weights = weights.double().nan_to_num(0.0, 0.0, 0.0).relu()
    weights = (weights / weights.sum(1, keepdim=True) / _GRID).nan_to_num(0.0).floor() * _GRID
    weights.scatter_add_(1, weights.argmax(1, keepdim=True), 1 - weights.sum(1, keepdim=True))
    reach = ((rows.double().abs() + floor(rows.dtype)) * deviation[:, None]).sum(2)
    room = gamma(size + 4, rows.dtype) * reach + gamma(size + 4, base.dtype) * base.abs()
    row = (weights[:, None] @ rows.double())[:, 0].to(rows.dtype)
    return (weights * (base - room)).sum(1) - floor(rows.dtype), row


def best_weights(offset: Tensor, coefficients: Tensor) -> Tensor:
    """B x K weights for functions offset + coefficients x, that make their least value large.

    x lies in the unit box. Against weights that follow the largest functions, x moves downhill, and
    the weights' average approaches the game's equilibrium.
    """
    scale = coefficients.abs().sum(2).amin(1, keepdim=True) + floor(offset.dtype)
    x, weights = torch.zeros_like(coefficients[:, 0]), torch.zeros_like(offset)
    for k in range(_ROUNDS):
        values = offset + (coefficients @ x[..., None])[..., 0]
        weights.lerp_((values * (2 * k + 4) / scale).softmax(1), 2 / (k + 2))
        x.lerp_(-(weights[:, None] @ coefficients)[:, 0].sign(), 2 / (k + 3))
    return weights
