"""The linear program of a subproblem in which every neuron is linear.

    minimise s + penalty sum(excess)
    subject to  row_k(t) <= s  for each row of the clause,
                side_i (z_i(t) - wall_i) <= excess_i  for each cut of a neuron's range,
                t in the box, excess >= 0.

The penalty keeps it feasible, and makes an empty subproblem's optimum large. The solver's answer
is only a hint: its duals go to `certify` as multipliers, and its point to a replay.
"""

from typing import NamedTuple

import highspy
import numpy as np
import torch
from torch import Tensor

from boundprop import clock
from boundprop.domains.dual import Core, Objective, Proposal

_PENALTY = 1e4
# How many times a round region's outline is refined by a plane.
_PLANES = 50


class Leaf(NamedTuple):
    """The LP's duals, and its minimiser's P offsets from the centre."""

    proposal: Proposal
    t: Tensor


def solved(core: Core, objective: Objective) -> Leaf | None:
    """The LP of one objective, unless a number overflowed or the solver gave up."""
    assert objective.rows is not None
    clock.check()
    lower, upper = objective.lower[0].to(core.lower), objective.upper[0].to(core.lower)
    rows, depth = objective.rows[0], len(core.groups)
    slope, offset = torch.empty_like(lower), torch.empty_like(lower)
    for _, _, _, span, layer in core.groups:
        slope[span], offset[span], _ = layer.band(lower[span], upper[span])
    (ends,) = torch.cat([lower > core.lower[0], upper < core.upper[0]]).nonzero().unbind(1)
    neuron, side = ends % max(core.size, 1), torch.where(ends < core.size, -1.0, 1.0).to(lower)

    # The constraints' left sides, as constants + coefficients (t - t0).
    count = len(rows) + len(ends)
    nu, z = lower.new_zeros(count, core.size), torch.empty_like(lower)
    nu[len(rows) :].scatter_(1, neuron[:, None], side[:, None])
    padded = torch.cat([rows, rows.new_zeros(len(ends), rows.shape[1])])
    coefficients = core.passes.backward(
        count, padded, depth, lambda span, a: nu[:, span].addcmul_(a, slope[span])
    )

    def cross(span: slice, seen: Tensor) -> Tensor:
        z[span] = seen[0]
        return torch.addcmul(offset[span], slope[span], seen)

    output = core.passes.forward(torch.zeros_like(coefficients[:1]), True, depth, cross)
    excess = side * (z[neuron] - torch.cat([lower, upper])[ends])
    constants = torch.cat([objective.base[0] + rows @ output[0], excess])
    answer = _minimax(core, coefficients.double(), constants, len(rows))
    if answer is None:
        return None
    t, duals = answer
    return Leaf(Proposal(duals[None] @ nu.double(), duals[None, : len(rows)]), t)


def _minimax(
    core: Core, coefficients: Tensor, constants: Tensor, rows: int
) -> tuple[Tensor, Tensor] | None:
    """The minimiser, and each constraint's dual. The solver sees parameters in [-1, 1]."""
    centre, radius = (x[core.part.start].double() for x in (core.sweep.centres, core.sweep.radii))
    coefficients, parameters, cuts = coefficients * radius, len(radius), len(constants) - rows
    scale = torch.maximum(coefficients.abs().sum(1), constants.abs())
    scale[:rows] = scale[:rows].max()
    scale = scale.masked_fill(scale == 0, 1.0)
    if not scale.isfinite().all():
        return None
    slacks = torch.block_diag(scale.new_ones(rows, 1), scale.new_ones(cuts).diag())

    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("time_limit", clock.remaining())
    low = np.r_[np.full(parameters, -1.0), -np.inf, np.zeros(cuts)]
    solver.addVars(len(low), low, np.r_[np.ones(parameters), np.full(1 + cuts, np.inf)])
    costs = np.r_[np.zeros(parameters), 1.0, np.full(cuts, _PENALTY)]
    solver.changeColsCost(len(costs), np.arange(len(costs), dtype=np.int32), costs)
    _at_most(solver, torch.cat([coefficients / scale[:, None], -slacks], 1), -constants / scale)

    for _ in range(_PLANES):
        solver.run()
        if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            clock.check()
            return None
        solution = solver.getSolution()
        t = radius.new_tensor(solution.col_value[:parameters]) * radius
        parts = zip(
            core.cells, (centre + t).split([c.region.size for c in core.cells]), strict=True
        )
        outward = torch.cat(
            [x * 0 if c.is_box else x - c.region.project(x[None])[0] for c, x in parts]
        )
        if (outward.abs() <= 1e-7 * radius).all():
            break
        normal = outward / (outward * radius).abs().sum()
        _at_most(solver, (normal * radius)[None], (normal @ (t - outward))[None])
    duals = -radius.new_tensor(solution.row_dual[: len(scale)])
    return t, duals.relu() * scale[0] / scale


def _at_most(solver: highspy.Highs, matrix: Tensor, limits: Tensor) -> None:
    from scipy.sparse import csr_array  # slow to import, and most searches reach no leaf

    sparse, upper = csr_array(matrix.cpu().numpy()), limits.cpu().numpy()
    lower = np.full_like(upper, -np.inf)
    solver.addRows(len(upper), lower, upper, sparse.nnz, sparse.indptr, sparse.indices, sparse.data)
