"""The graph that domains bound: the exact end of a specification, followed by the network.

The steps up to the last one that is not additive form the *head*, whose enclosure is a source of
the graph. Each later step is layers of the IR, fed by a source of its own parameters.
"""

import math
from collections import Counter
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from boundprop.enclosure import Enclosure
from boundprop.layers import Activation, Add, Affine, Gather, Layer, Reshape, Scale, Weighted
from boundprop.network import Node
from boundprop.regions import Ball, Hyperbox
from boundprop.specs.perturbation import Additive, Relaxation, Step
from boundprop.specs.pixel import Pixels
from boundprop.specs.task import Task

# A pass's cost for each entry of a node, beside its products, in multiply-adds of a large matrix.
_ENTRY_COST = 100
# A pass that costs less than this is mostly overhead, so it is not worth cutting short.
_WORTH_CUTTING = 2**20


class Graph:
    """Nodes in topological order, and what back-substitution needs to know about them.

    Attributes:
        head: How many steps the head has.
        sources: For each source node, the step whose parameters it holds; None for the head.
        entry: The node that is the network's input.
        stops: Nodes whose enclosure loses nothing, so substitution need not go past them.
        narrow_stops: Those of them that do not hide the coefficients of a wide step.
        balls: Those that are a ball of pixels, with its step. There the ball counts as well.
        last: The input of the final product, into which margin rows are folded.
    """

    def __init__(self, task: Task, rounds_input: bool = False) -> None:
        self.task, self.pipeline = task, task.pipeline
        self.nodes: list[Node] = []
        self.sources: dict[int, int | None] = {}
        self.stops: set[int] = set()
        self.narrow_stops: set[int] = set()
        self.balls: dict[int, int] = {}
        self._shape = task.network.nodes[0].shape
        self.entry = self._add_specification()
        if rounds_input:
            self.entry = self._add(Scale(self.pipeline.images.new_ones(())), self.entry)
        for node in task.network.nodes[1:]:
            self.nodes.append(replace(node, inputs=tuple(self.entry + i for i in node.inputs)))

        self.output = len(self.nodes) - 1
        self.last = self._before_last_product()
        self.last_use = {i: k for k, node in enumerate(self.nodes) for i in node.inputs}
        self.activations = [k for k, n in enumerate(self.nodes) if isinstance(n.layer, Activation)]
        uses = Counter(i for node in self.nodes for i in node.inputs)
        uses.subtract(self.nodes[k].inputs[0] for k in self.activations)
        self.only_activated = {i for i, others in uses.items() if not others}

    def arranged(self, images: Tensor) -> Tensor:
        """Images as the network's input node stores them."""
        return self.task.network.stored(self.task.inputs(images))

    def enclose(
        self, index: Tensor, parameters: list[Enclosure], relaxation: Relaxation
    ) -> dict[int, Enclosure]:
        """The enclosure of each source node."""
        enclosures = {k: parameters[step] for k, step in self.sources.items() if step is not None}
        if None in self.sources.values():
            head = self.pipeline.enclose(index, parameters, relaxation, self.head)
            enclosures[0] = head.rearranged(self.arranged)
        return enclosures

    def cost(self, k: int) -> int:
        """Roughly, the multiply-adds that take as long as one pass through node `k`."""
        node = self.nodes[k]
        terms = node.layer.terms if isinstance(node.layer, Weighted) else 0
        return node.size * (_ENTRY_COST + terms)

    @cached_property
    def waypoints(self) -> list[int]:
        """Activations that every path crosses, from the output back, at which a substitution may
        well end early. Each is at least twice as dear to reach as the one before.
        """
        whole = sum(map(self.cost, range(self.entry, self.output + 1)))
        if whole < _WORTH_CUTTING:
            return []
        found, spent, before, earliest = list[int](), 0, 0, self.output
        for k in range(self.output, self.entry, -1):
            crossed = k <= earliest and k < self.last and k in self.activations
            if crossed and 2 * before <= spent <= whole / 2:
                found, before = [*found, k], spent
            spent, earliest = spent + self.cost(k), min(earliest, *self.nodes[k].inputs)
        return found

    def forward_is_exact(self, k: int, carried: bool) -> bool:
        """Whether the forward pass leaves nothing for back-substitution to gain at node `k`."""
        products = 0
        while k not in self.stops:
            layer, inputs = self.nodes[k].layer, self.nodes[k].inputs
            if not isinstance(layer, Affine) or len(inputs) > 1:
                return False
            products += isinstance(layer, Weighted)
            k = inputs[0]
        return products <= (carried or k not in self.narrow_stops)

    def _add_specification(self) -> int:
        steps, clips = self.pipeline.steps, self.pipeline.clips
        enclosed = [not isinstance(step, Additive | Pixels) for step in steps]
        enclosed[0] |= steps[0].narrow
        self.head = max((k + 1 for k, needed in enumerate(enclosed) if needed), default=0)

        if not self.head and isinstance(steps[0], Pixels):
            image, done = self._add_parameters(0, steps[0]), 1
        else:
            image, done = self._add_source(self._shape, None), self.head
            self.stops.add(image)
            self.narrow_stops.add(image)
        for k, (step, clip) in enumerate(zip(steps, clips, strict=True)):
            if k >= done:
                image = self._add(Add(), image, self._add_parameters(k, step))
            if k >= done - 1 and clip is not None:
                image = self._add(clip, image)
        return image

    def _add_parameters(self, k: int, step: Step) -> int:
        """The nodes that turn a step's parameters into a stored image."""
        node = self._add_source((step.region.size,), k)
        encoder = step.encoder if isinstance(step, Additive) else ()
        for layer in encoder:
            node = self._add(layer, node)
        images = self.pipeline.images
        positions = torch.arange(math.prod(self._shape), device=images.device)
        order = self.arranged(positions.view(1, *images.shape[1:]))[0]
        source = self.nodes[node].shape
        in_order = torch.equal(order.flatten(), positions)
        node = self._add(Reshape(source, self._shape) if in_order else Gather(source, order), node)

        pixels = all(isinstance(layer, Reshape) for layer in encoder)
        if step.narrow:
            self.narrow_stops.add(node)
        elif pixels and isinstance(step.region, Ball):
            self.balls[node] = k
        elif not (pixels and isinstance(step.region, Hyperbox)):
            return node
        self.stops.add(node)
        return node

    def _add_source(self, shape: tuple[int, ...], step: int | None) -> int:
        self.sources[len(self.nodes)] = step
        self.nodes.append(Node(None, (), shape))
        return len(self.nodes) - 1

    def _add(self, layer: Layer, *inputs: int) -> int:
        probes = [self.pipeline.images.new_zeros(0, *self.nodes[i].shape) for i in inputs]
        self.nodes.append(Node(layer, inputs, tuple(layer(*probes).shape[1:])))
        return len(self.nodes) - 1

    def _before_last_product(self) -> int:
        k = self.output
        while k not in self.stops and isinstance(self.nodes[k].layer, Reshape | Scale | Gather):
            k = self.nodes[k].inputs[0]
        product = k not in self.stops and isinstance(self.nodes[k].layer, Weighted)
        return self.nodes[k].inputs[0] if product else k
