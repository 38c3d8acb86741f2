"""Sound bounds on a property's rows over batches of subproblems."""

from boundprop.domains.chunks import in_chunks, out_of_memory
from boundprop.domains.domain import (
    Crown,
    DeepPoly,
    Domain,
    Forward,
    Interval,
    Request,
    State,
    named,
)
from boundprop.domains.graph import Graph
from boundprop.domains.margins import Bound
from boundprop.domains.sweep import Boxes

__all__ = [
    "Bound",
    "Boxes",
    "Crown",
    "DeepPoly",
    "Domain",
    "Forward",
    "Graph",
    "Interval",
    "Request",
    "State",
    "in_chunks",
    "named",
    "out_of_memory",
]
