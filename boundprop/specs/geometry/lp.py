"""The slopes of the tightest planes through samples of a function on [-1, 1]^d.

A lower plane b + w z has the most volume under it when b, its value at the centre, is largest:

    maximise b    subject to    b + w z_i <= f_i for every sample i.

The dual has d + 1 rows and a column for each sample,

    minimise sum of f_i y_i    subject to    sum of y_i (1, z_i) = (1, 0), y >= 0,

and its multipliers are (b, w). Only the costs depend on the pixel, so one warm model serves all,
and an optimal basis is optimal for every other pixel whose samples its plane also passes under.
Whatever the solver returns is only a hint: `violation` finds the offset that makes a slope sound.
"""

import itertools
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from boundprop import clock

# Past this many parameters the corners outnumber any sensible sample.
MOST_CORNERS = 10
# With several parameters the extremes tend to lie on faces, so samples spill onto them.
SPILL = 1.5
# A basis that has been optimal this often is tried on all the other pixels, to HiGHS's tolerance.
COMMON, TOLERANCE = 3, 1e-7


def sample_points(dimension: int, count: int) -> Tensor:
    """The centre, the corners and `count` seeded points in mirrored pairs: S x d, on the CPU."""
    sobol = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0)
    half = sobol.draw((count + 1) // 2, dtype=torch.float64).cpu() * 2 - 1
    half = (half * SPILL).clamp(-1, 1) if dimension > 1 else half
    corners = itertools.product((-1, 1), repeat=dimension) if dimension <= MOST_CORNERS else ()
    return torch.cat([half.new_tensor([(0,) * dimension, *corners]), half, -half]).unique(dim=0)


def lower_slopes(points: Tensor, values: Tensor) -> Tensor:
    """The slopes of the highest plane under each of K x S values: K x d."""
    return _multipliers(_homogeneous(points), values)[:, 1:]


def parallel_slopes(points: Tensor, values: Tensor) -> Tensor:
    """The slopes of the closest parallel planes around each of K x S values: K x d.

    This maximises h subject to h + (b + w z_i) <= f_i and h - (b + w z_i) <= -f_i.
    """
    rows = _homogeneous(points)
    return _multipliers(_homogeneous(torch.cat([rows, -rows])), torch.cat([values, -values], 1))[
        :, 2:
    ]


def _homogeneous(points: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(points[:, :1]), points], 1)


def _multipliers(columns: Tensor, costs: Tensor) -> Tensor:
    """For each row of `costs`, an x that maximises x[0] subject to columns x <= costs."""
    import highspy

    (count, rows), matrix = columns.shape, columns.cpu().numpy()
    model = highspy.Highs()
    model.silent()
    for option, value in ("presolve", "off"), ("solver", "simplex"), ("simplex_scale_strategy", 0):
        model.setOptionValue(option, value)
    first, every = np.eye(rows)[0], np.arange(count, dtype=np.int32)
    model.addRows(rows, first, first, 0, every[:0], every[:0], first[:0])
    entries = (
        every * rows,
        np.tile(np.arange(rows, dtype=np.int32), count),
        matrix.ravel(),
    )
    zeros = np.zeros(count)
    model.addCols(count, zeros, zeros, zeros + np.inf, count * rows, *entries)

    # The solver's tolerances are absolute, so each problem is brought to the same scale.
    scale = costs.abs().amax(1, keepdim=True).clamp_min(torch.finfo(costs.dtype).tiny)
    scaled = (costs / scale).nan_to_num(0.0).contiguous().cpu().numpy()
    found, solved = np.zeros((len(costs), rows)), np.zeros(len(costs), dtype=bool)
    bases = Counter[tuple[int, ...]]()
    for k in (k for k in range(len(costs)) if not solved[k]):
        clock.check()
        model.changeColsCost(count, every, scaled[k])
        model.run()
        found[k], solved[k] = model.getSolution().row_dual or 0, True
        basis = sorted(model.getBasicVariables()[1].tolist())  # type: ignore[attr-defined]
        bases[*basis] += 1
        if bases[*basis] == COMMON and min(basis, default=-1) >= 0:
            rest = np.flatnonzero(~solved)
            x = scaled[rest[:, None], basis] @ np.linalg.pinv(matrix[basis]).T
            fits = (x @ matrix.T - scaled[rest]).max(1) <= TOLERANCE
            found[rest[fits]], solved[rest[fits]] = x[fits], True
    return (costs.new_tensor(found) * scale).nan_to_num(0.0, 0.0, 0.0)
