"""Whole bounds on piecewise-linear networks, against the network run in exact fractions.

The sets are so narrow, and the layers cancel so heavily, that rounding is most of each bound.
"""

from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import boundprop as bp
from boundprop.domains import Boxes, Graph, Request
from boundprop.rounding import Precision
from boundprop.specs.task import Task
from soundness.checks import DOMAINS, F32, F64, Unsound
from soundness.exact import rational
from soundness.specifications import Rows

EXACT = {
    nn.Linear: lambda m, x: x @ rational(m.weight.T) + rational(m.bias),
    nn.ReLU: lambda m, x: np.maximum(x, 0),
    nn.LeakyReLU: lambda m, x: np.maximum(x, x * Fraction(m.negative_slope)),
    nn.Hardtanh: lambda m, x: np.minimum(np.maximum(x, Fraction(m.min_val)), Fraction(m.max_val)),
}


@torch.no_grad()
def cancelling(x, decades):
    """A float64 network in which half of the neurons are all but 0 at `x`."""
    parts = []
    for activation in (nn.ReLU(), nn.LeakyReLU(0.1), nn.Hardtanh(-0.3, 1e9), nn.Identity()):
        dense = nn.Linear(x.shape[1], 4).double()
        dense.weight.normal_().mul_(10 ** (decades * torch.randn(dense.weight.shape)))
        dense.bias.normal_().sub_(dense(x)[0] * torch.tensor([1, 1, 0, 0]))
        parts += [dense, activation]
        x = activation(dense(x))
    return nn.Sequential(*parts[:-1]).eval()


@pytest.mark.parametrize("inputs", [2, 66], ids=["narrow", "wide"])
@pytest.mark.parametrize("decades", [0, 1, 4])
def test_bounds_hold_in_exact_arithmetic(inputs, decades):
    x = torch.rand(1, inputs, dtype=F64)
    model, widths = cancelling(x, decades), torch.tensor([0, 1e-15, 1e-12, 1e-8, 1e-6, 1e-2])
    lower, upper = (
        x - widths[:, None] * torch.rand(inputs),
        x + widths[:, None] * torch.rand(inputs),
    )
    weight = torch.randn(1, 2, 1, 4, dtype=F64)
    weight = torch.cat([weight, -weight], 1).expand(len(widths), -1, -1, -1)
    rows = Rows(weight, torch.zeros(weight.shape[:3], dtype=F64))
    spec = bp.Spec(lower, None, bp.Box(lower, upper), rows, clip=None)
    task = Task(bp.load(model, (inputs,)), spec, x.device)

    # Each row's own worst corner, by its gradient.
    gradients = torch.autograd.functional.jacobian(lambda t: weight[0, :, 0] @ model(t), x[0])
    values = rational(torch.where(gradients > 0, lower[:, None], upper[:, None]))
    for part in model:
        values = EXACT[type(part)](part, values)
    least = (values @ rational(weight[0, :, 0].T)).min(1)

    boxes = Boxes(torch.arange(len(widths)), lower, upper)
    for precision in (Precision(F32, F32), Precision(F32, F64), Precision(F64, F64)):
        for domain in DOMAINS:
            bound = domain.bound(Graph(task), boxes, task.clauses, Request(precision))
            assert bound.lower.isfinite().all()
            if (rational(bound.lower) > least).any():
                raise Unsound(f"{domain}, {precision}: {bound.lower} exceeds {least.astype(float)}")
