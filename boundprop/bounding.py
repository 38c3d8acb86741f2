"""`bounds`: one differentiable bound for each input, with no attack and no search."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from boundprop.domains import Bound, Boxes, Domain, Graph, Request, in_chunks, named
from boundprop.heap import retain_heap
from boundprop.io.models import Model, trace
from boundprop.rounding import Precision, gamma, proved, round_down, standard_arithmetic, total
from boundprop.specs.pipeline import unused
from boundprop.specs.spec import Spec, check_spec
from boundprop.specs.task import Task


@dataclass(frozen=True, eq=False)
class Bounds:
    """Bounds on the R rows of a property, for N inputs. By default the rows are the margins
    between the label and each other class, in class order.

    Attributes:
        lower: N x R.
        upper: N x R, or None if it was not asked for.
        margin: N. The lower bound on the whole property. Where it is positive, the property holds.
        layers: On request, (lower, upper) for each layer by name, laid out as in the user's model.
        coefficients, offset: On request, N x R x P and N x R in float64, such that each row is at
            least `coefficients @ t + offset` for every member t of the parameter set.
    """

    lower: Tensor
    upper: Tensor | None
    margin: Tensor
    layers: dict[str, tuple[Tensor, Tensor]] | None = None
    coefficients: Tensor | None = None
    offset: Tensor | None = None


def bounds(
    net: Model,
    spec: Spec,
    domain: str | Domain = "crown",
    *,
    upper: bool = True,
    layers: bool = False,
    coefficients: bool = False,
    device: str | torch.device | None = None,
) -> Bounds:
    """Bound the property over each input's whole set.

    Given a module with gradients enabled, the result is differentiable in its parameters.

    Args:
        net: A network from `load`, a module, or the path of an ONNX file.
        spec: The inputs, their perturbations and the property.
        domain: "interval", "forward", "deeppoly", "crown", or such an object.
        upper: Whether to bound the rows from above too, which doubles the final pass.
        layers: Whether to return every layer's bounds.
        coefficients: Whether to return the final linear lower bound.
        device: Where to work. By default, where the images are.
    """
    check_spec(spec)
    chosen = named(domain)
    with standard_arithmetic():
        network = trace(net, spec.images.shape[1:])
        retain_heap(network)
        task = Task(network, spec, device)
        graph, index = Graph(task), torch.arange(len(spec), device=task.device)
        # Forms are used on narrow sets, where the rounding of a float32 centre would show.
        precision = Precision(task.dtype, torch.float64 if chosen.carries else task.dtype)
        request = Request(precision, coefficients=coefficients, layers=layers)
        rows = task.clauses.bias[0].numel()

        def summary(part: slice) -> dict[Any, Tensor]:
            clauses = task.clauses[part].with_negations() if upper else task.clauses[part]
            region = task.pipeline.region[part]
            boxes = Boxes(index[part], region.lower, region.upper)
            bound = chosen.bound(graph, boxes, clauses, request)
            found: dict[Any, Tensor] = {"lower": round_down(bound.lower, task.dtype)}
            return found | (_linear(bound, rows) if coefficients else {}) | _layers(bound)

        parts = in_chunks(summary, len(spec), chosen.chunk(graph, request.precision))
        joined = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    lower = joined["lower"][:, :rows]
    names = [key[0] for key in joined if isinstance(key, tuple) and key[1] == 0]
    return Bounds(
        lower,
        -joined["lower"][:, rows:] if upper else None,
        lower.view(task.clauses.bias.shape).amax(2).amin(1),
        {name: (joined[name, 0], joined[name, 1]) for name in names} if layers else None,
        joined.get("coefficients"),
        joined.get("offset"),
    )


def _linear(bound: Bound, rows: int) -> dict[str, Tensor]:
    """The linear bound in terms of the parameters, rather than their distance from the centre."""
    assert bound.coefficients is not None
    coefficients, centre = bound.coefficients[:, :rows].double(), bound.centres[..., None]
    room = gamma(centre.shape[1] + 2, torch.float64) * (coefficients.abs() @ centre.abs())
    offset = proved(
        total([bound.offset[:, :rows], -(coefficients @ centre)[..., 0], -room[..., 0]])
    )
    return {"coefficients": coefficients.nan_to_num(0.0, 0.0, 0.0), "offset": offset}


def _layers(bound: Bound) -> dict[tuple[str, int], Tensor]:
    sweep, found = bound.sweep, {}
    if not sweep.everything:
        return {}
    graph, names = sweep.graph, dict[str, None]()
    tightened = {graph.nodes[k].inputs[0]: sweep.ranges[k] for k in graph.activations}
    for k, node in enumerate(graph.task.network.nodes, graph.entry):
        lower, upper = tightened.get(k, sweep.everything[k])
        name = unused(node.name or type(node.layer).__name__, names) if node.layer else "input"
        names[name] = None
        overflowed = (upper - lower).isnan()
        found[name, 0] = node.shown(lower.masked_fill(overflowed, -torch.inf))
        found[name, 1] = node.shown(upper.masked_fill(overflowed, torch.inf))
    return found
