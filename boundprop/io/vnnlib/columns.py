"""What a query's rows are linear in: the outputs, some inputs, and some magnitudes.

A property sees only a network's outputs, so the other columns become further outputs.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from boundprop.errors import FormatError
from boundprop.io.vnnlib.formula import Row, to_float
from boundprop.layers import Concat, Gather, LeakyReLU
from boundprop.network import Network, Node


class Columns:
    """Numbers the columns.

    Attributes:
        values, magnitudes: The column of each variable that has one, and of its magnitude.
    """

    def __init__(self, rows: Sequence[Row], outputs: int) -> None:
        sized = sorted({v for row in rows for v, _ in row.slack})
        used = {v for row in rows for v, _ in row.terms}.union(sized)
        self._inputs = sorted(v for v in used if v >= 0)
        self.values = {v: ~v for v in used if v < 0}
        self.values |= {v: k for k, v in enumerate(self._inputs, outputs)}
        self.magnitudes = {v: k for k, v in enumerate(sized, outputs + len(self._inputs))}
        self.count = outputs + len(self._inputs) + len(sized)

    def table(self, rows: Sequence[Row]) -> np.ndarray:
        """Each row's weight on each column, and then its constant, to the nearest float64."""
        table = np.zeros((len(rows), self.count + 1))
        for line, row in zip(table, rows, strict=True):
            line[-1] = to_float(row.constant)
            weights = [(self.values[v], c) for v, c in row.terms]
            for column, weight in weights + [(self.magnitudes[v], -c) for v, c in row.slack]:
                line[column] = to_float(weight)
                if abs(line[column]) < sys.float_info.min:
                    raise FormatError("a coefficient is too small for float64")
        return table

    def appended_to(self, network: Network) -> Network:
        """The network with every column among its outputs."""
        if self.count == network.outputs:
            return network
        nodes, source = list(network.nodes), network.nodes[0]
        sized = [self.values[v] for v in self.magnitudes]

        def append(node: int, positions: Tensor, absolute: bool) -> None:
            last, shape = len(nodes) - 1, (len(positions),)
            nodes.append(Node(Gather(nodes[node].shape, positions), (node,), shape))
            if absolute:
                nodes.append(Node(LeakyReLU(-1.0), (len(nodes) - 1,), shape))
            joined = Concat((nodes[last].shape, shape))
            nodes.append(Node(joined, (last, len(nodes) - 1), (nodes[last].size + shape[0],)))

        def run(inputs: Tensor) -> Tensor:
            values = torch.cat([network.source(inputs), inputs.flatten(1)[:, self._inputs]], 1)
            return torch.cat([values, values[:, sized].abs()], 1)

        if self._inputs:
            order = torch.arange(source.size, device="cpu").view(1, *network.input_shape)
            append(0, network.stored(order).flatten().argsort()[self._inputs], absolute=False)
        if sized:
            append(len(nodes) - 1, torch.tensor(sized, device="cpu"), absolute=True)
        return replace(network, nodes=tuple(nodes), source=run)
