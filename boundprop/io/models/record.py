"""From a model that can be run on torch tensors to a network."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from boundprop.errors import BoundpropError, ModelError, UnsupportedError, first_line
from boundprop.io.models.fold import fold
from boundprop.io.models.graph import Graph, Opaque, Value
from boundprop.io.models.reductions import SOFTMAXES
from boundprop.io.models.tracer import Tracer
from boundprop.layers import Reshape, Shape
from boundprop.network import Network, Node

Run = Callable[[Tracer, Tensor], Any]


class MissingShape(ModelError):
    """The model does not say what shape its input has, and nor did the caller."""


def record(
    run: Run,
    source: Callable[[Tensor], Tensor],
    sample: Tensor,
    input_shape: Shape,
    weights: Sequence[Tensor],
    batched: bool,
) -> Network:
    """Import the model that `run` evaluates on one sample, and that `source` evaluates on many."""
    given = tuple(range(len(input_shape)))
    for axes in [(1, 2, 0), given] if len(input_shape) == 3 else [given]:
        graph = Graph(sample, input_shape, axes, batched)
        output, refusals = _traced(run, graph, sample, weights)
        if not graph.channels_last:
            break
    softmax: Any = None
    if output is not None:
        last = graph.opaque.get(output.node)
        if last and last in SOFTMAXES.values() and output.whole:
            (logits,) = graph.nodes[output.node].inputs
            softmax, output = last.operation, Value(graph, logits, output.index)
    needed = list(graph.opaque) if output is None else graph.ancestors(output.node)
    refusals = [
        (graph.nodes[k].name, graph.opaque[k]) for k in needed if k in graph.opaque
    ] + refusals
    if refusals:
        raise UnsupportedError(_listed(refusals))
    if output is None:
        raise ModelError("the model's output does not depend on its input")
    return Network(_nodes(output), input_shape, axes, source, sample.dtype, softmax)


def _traced(
    run: Run, graph: Graph, sample: Tensor, weights: Sequence[Tensor]
) -> tuple[Value | None, list[tuple[str, Opaque]]]:
    tracer = Tracer(graph, sample, weights)
    try:
        output = run(tracer, tracer.sample)
    except BoundpropError:
        raise
    except Exception as error:
        if tracer.refusals:
            return None, tracer.refusals
        problem = f"{graph.name} fails on an input of shape {tuple(sample.shape)}"
        raise ModelError(f"{problem}: {first_line(error)}") from error
    if not isinstance(output, Tensor) and not tracer.refusals:
        raise ModelError(f"the model must return one tensor, not a {type(output).__name__}")
    graph.name = "output"
    return tracer.value(output) if isinstance(output, Tensor) else None, tracer.refusals


def _nodes(output: Value) -> tuple[Node, ...]:
    """The nodes that the output needs, ending in a flat one in the user's order."""
    graph = output.graph
    last = output.arranged(output.index.flatten())
    if last == 0:
        last = graph.append(Reshape(*[output.stored_shape] * 2), (0,), output.stored_shape)
    nodes = fold({k: graph.nodes[k] for k in graph.ancestors(last)})
    place = {k: position for position, k in enumerate(nodes)}
    return tuple(replace(n, inputs=tuple(place[i] for i in n.inputs)) for n in nodes.values())


def _listed(refusals: list[tuple[str, Opaque]]) -> str:
    lines = (
        f"\n  {what.operation} in {name}" + (what.reason and f": {what.reason}")
        for name, what in dict.fromkeys(refusals)
    )
    return "the model uses operations that cannot be bounded:" + "".join(lines)
