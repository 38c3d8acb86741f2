"""An exact reference for small piecewise-linear networks: the MILP, and its relaxation.

A neuron whose input z lies in [l, u] has knots l = p_0 <= ... <= p_m = u at its breakpoints. Then

    z = l + sum of s_j (p_j - p_(j-1)),    f(z) = f(l) + sum of s_j (f(p_j) - f(p_(j-1))),

where the shares s_j in [0, 1] fill in order: s_j >= b_j >= s_(j+1) with b_j in {0, 1}. Letting b_j
be fractional gives the neuron's convex hull, which for a ReLU is the triangle.

The answers are HiGHS's, within its tolerances. They measure bounds, and are not proofs.
"""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import cvxpy
import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from boundprop.domains import Boxes, Domain, Graph, Request, named
from boundprop.errors import BoundpropError, SpecError, UnsupportedError
from boundprop.io.models import Model, load
from boundprop.layers import Activation, Affine
from boundprop.network import Node
from boundprop.regions import Hyperbox
from boundprop.rounding import Precision, standard_arithmetic
from boundprop.specs import checks
from boundprop.specs.linear import affine_form, check_linear
from boundprop.specs.spec import Spec, check_spec
from boundprop.specs.task import Task

MAX_WIDTH = 2**13
_PROBES = 256
_TOLERANCES = {"mip_rel_gap": 0.0, "mip_abs_gap": 1e-9, "mip_feasibility_tolerance": 1e-8}


@dataclass(frozen=True, eq=False)
class Minima:
    """For N inputs, the least margin of each of the property's C clauses over the set.

    Attributes:
        clauses: N x C. By default, the margin over each other class, in class order.
        margin: N. The least of them.
        inputs: N x *shape. Where the solver found it. Only the MILP's input attains it.
    """

    clauses: Tensor
    margin: Tensor
    inputs: Tensor


def minima(
    net: Model,
    spec: Spec,
    method: str = "milp",
    *,
    domain: str | Domain = "crown",
    timeout: float = 60.0,
) -> Minima:
    """The true least margins ("milp"), or the best that single-neuron relaxations prove ("lp").

    Args:
        net: A piecewise-linear network, in any form that `verify` takes.
        spec: Its encoder must be linear, and its parameters must lie in a box.
        domain: What bounds each neuron's input. The LP's value depends on it, the MILP's does not.
        timeout: Seconds for each clause of each input.
    """
    check_spec(spec)
    checks.one_of("method", method, ("milp", "lp"))
    checks.non_negative("timeout", timeout)
    chosen = named(domain)
    with standard_arithmetic(), torch.no_grad():
        task = Task(load(net, spec.images.shape[1:]), spec, "cpu")
        graph, region, found = Graph(task), task.pipeline.region, []
        _check(graph)
        boxes = Boxes(torch.arange(len(spec), device="cpu"), region.lower, region.upper)
        request = Request(Precision(torch.float64, torch.float64))
        matrices = [_matrices(node) for node in graph.nodes]
        for n in range(len(spec)):
            bound = chosen.bound(graph, boxes[n : n + 1], task.clauses[n : n + 1], request)
            program = _Program(graph, matrices, n, bound.sweep.ranges, method == "milp")
            rows = zip(task.clauses.weight[n], task.clauses.bias[n], strict=True)
            found.append([program.minimum(weight, bias, timeout) for weight, bias in rows])

        values = region.lower.new_tensor([[value for value, _ in row] for row in found])
        points = torch.stack([min(row, key=lambda pair: pair[0])[1] for row in found])
        inputs = task.pipeline.apply(region.project(points), boxes.index)
    return Minima(values, values.amin(1), inputs)


def _check(graph: Graph) -> None:
    check_linear(graph.pipeline, "the exact reference")
    if not all(isinstance(step.region, Hyperbox) for step in graph.pipeline.steps):
        raise SpecError('the exact reference needs a box of parameters, such as norm="box" gives')
    layers = [node.layer for node in graph.nodes if isinstance(node.layer, Activation)]
    if curved := sorted({type(f).__name__ for f in layers if not f.piecewise_linear}):
        raise UnsupportedError(f"the exact reference cannot encode {', '.join(curved)}")
    if (width := max(node.size for node in graph.nodes)) > MAX_WIDTH:
        raise UnsupportedError(
            f"a layer of {width:,} values is past the exact reference's limit of {MAX_WIDTH:,}"
        )


def _matrices(node: Node) -> list[Any]:
    """An affine layer's sparse matrix for each of its inputs, read off its transpose."""
    if not isinstance(node.layer, Affine):
        return []
    blocks = []
    for places in torch.arange(node.size, device="cpu").split(_PROBES):
        rows = torch.nn.functional.one_hot(places, node.size).double().view(-1, *node.shape)
        blocks.append([sparse.csr_array(x.flatten(1).numpy()) for x in node.layer.transpose(rows)])
    return [sparse.vstack(column) for column in zip(*blocks, strict=True)]


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.detach().flatten().numpy()


class _Program:
    """One input's constraints. Every node's value is a flat expression."""

    def __init__(
        self,
        graph: Graph,
        matrices: list[list[Any]],
        n: int,
        ranges: dict[int, tuple[Tensor, Tensor]],
        integral: bool,
    ) -> None:
        region, self.integral = graph.pipeline.region, integral
        ends = [_flat(region.lower[n]), _flat(region.upper[n])]
        self.parameters = cvxpy.Variable(len(ends[0]))
        self.constraints = [self.parameters >= ends[0], self.parameters <= ends[1]]
        spans = itertools.pairwise(itertools.accumulate(region.sizes, initial=0))
        parts = [self.parameters[start:stop] for start, stop in spans]

        values: list[Any] = []
        for k, node in enumerate(graph.nodes):
            inputs = [values[i] for i in node.inputs]
            if isinstance(node.layer, Activation):
                values.append(self._activated(node.layer, inputs[0], *ranges[k]))
            elif node.layer is not None:
                zeros = [region.lower.new_zeros(1, *graph.nodes[i].shape) for i in node.inputs]
                products = (w @ x for w, x in zip(matrices[k], inputs, strict=True))
                values.append(sum(products, cvxpy.Constant(_flat(node.layer(*zeros)))))
            elif (step := graph.sources[k]) is not None:
                values.append(parts[step])
            elif graph.head:
                offset, columns = map(graph.arranged, affine_form(graph.pipeline, 0, n))
                values.append(_flat(offset) + columns.flatten(1).T.numpy() @ parts[0])
            else:
                values.append(cvxpy.Constant(_flat(graph.arranged(graph.pipeline.images[n, None]))))
        self.outputs = values[-1]

    def _activated(self, f: Activation, z: Any, lower: Tensor, upper: Tensor) -> Any:
        if not (upper - lower).isfinite().all():
            raise BoundpropError("a neuron's bounds overflow, so the solver cannot be given them")
        y, start = cvxpy.Variable(lower.numel()), _flat(f(lower))
        unstable = _flat(f.unstable(lower, upper))
        if (stable := np.flatnonzero(~unstable)).size:
            line = start + cvxpy.multiply(_flat(f.chord(lower, upper)), z - _flat(lower))
            self.constraints.append(y[stable] == line[stable])
        if not unstable.any():
            return y

        at = np.flatnonzero(unstable)
        knots = [lower, *(lower.clamp_min(p).minimum(upper) for p in sorted(f.breakpoints)), upper]
        shares = cvxpy.Variable((len(knots) - 1, len(at)), nonneg=True)
        full = cvxpy.Variable((len(knots) - 2, len(at)), boolean=self.integral)
        self.constraints += [shares <= 1, shares[:-1] >= full, full >= shares[1:]]
        for value, points in ((z, knots), (y, list(map(f, knots)))):
            table = np.stack([_flat(point)[at] for point in points])
            steps = cvxpy.multiply(np.diff(table, axis=0), shares)
            self.constraints.append(value[at] == table[0] + cvxpy.sum(steps, axis=0))
        return y

    def minimum(self, weight: Tensor, bias: Tensor, timeout: float) -> tuple[float, Tensor]:
        """The least value of the largest of some rows, and the parameters that give it."""
        level = cvxpy.Variable()
        rows = weight.numpy() @ self.outputs + bias.numpy()
        problem = cvxpy.Problem(cvxpy.Minimize(level), [*self.constraints, rows <= level])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                problem.solve(cvxpy.HIGHS, time_limit=float(timeout), **_TOLERANCES)
        except cvxpy.SolverError as error:
            raise BoundpropError(f"HiGHS failed: {error}") from error
        if problem.status != cvxpy.OPTIMAL:
            raise BoundpropError(
                f"HiGHS stopped at {problem.status!r}, with a timeout of {timeout} s: "
                "raise that, or take a smaller network or set"
            )
        return np.array(level.value).item(), torch.from_numpy(np.array(self.parameters.value))
