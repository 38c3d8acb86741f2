"""The domains: policies over one forward pass and one back-substitution."""

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from boundprop.domains.backward import Substitution
from boundprop.domains.dual import Core
from boundprop.domains.dual.slopes import improved
from boundprop.domains.graph import Graph
from boundprop.domains.margins import Bound, Margins
from boundprop.domains.sweep import Boxes, Ends, Sweep
from boundprop.enclosure import Enclosure
from boundprop.rounding import Precision, round_down, round_up
from boundprop.specs import checks
from boundprop.specs.perturbation import Relaxation
from boundprop.specs.properties import Clauses

# Tensors that are stacked by subproblem, by name and node: "lower" and "upper" bound the input of
# each activation. A domain may key them by a record of its own instead.
State = dict[tuple[str, Hashable], Tensor]

# Substitution can only win back a neuron's error, so it is skipped where that is a smaller share of
# the neuron's width than this.
_LOOSE = 1 / 16
# On a processor, smaller chunks spend more in Python, and larger ones wait longer for memory.
_CPU_MEMORY = 2**27
# How many tensors a bound keeps of each node, and of the rows on their way back.
_NODE_COPIES, _ROW_COPIES = 8, 16


@dataclass(frozen=True, eq=False)
class Request:
    """What to bound, beyond the subproblems themselves.

    Attributes:
        goal: B x C. A clause whose bound exceeds its goal needs no more work. None has no goal.
        state: What a parent's bound handed down.
        coefficients, layers: Whether to return those.
        hasty: The subproblem will be split if any clause fails. So rows are substituted back in
            stages, and no further once they are proved or their subproblem looks lost.
    """

    precision: Precision = field(default_factory=Precision)
    relaxation: Relaxation = "lp"
    goal: Tensor | None = None
    state: State = field(default_factory=dict)
    coefficients: bool = False
    layers: bool = False
    hasty: bool = False


@dataclass(frozen=True)
class Domain:
    """Options that every domain has.

    Attributes:
        relaxation: How to enclose a warp: "lp", "closed" or "interval". By default, one bound over
            a range takes DeepG's LP and the search takes the closed form.
        memory: The bytes that one chunk should keep to, or None to suit the device.
    """

    _: KW_ONLY
    relaxation: Relaxation | None = None
    memory: int | None = None

    substitutes: ClassVar[bool] = False
    # Whether a state comes from a larger subproblem, so that its bounds are worth refining again.
    follows_splits: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.relaxation is not None:
            checks.one_of("relaxation", self.relaxation, get_args(Relaxation))
        if self.memory is not None:
            checks.whole("memory", self.memory, 1)

    @property
    def carries(self) -> bool:
        """Whether the forward pass carries generators, or else intervals."""
        return False

    @property
    def pairs(self) -> bool:
        """Whether it carries a lower and an upper form, or else one."""
        return False

    @property
    def refines(self) -> bool:
        """Whether unstable neurons are substituted back."""
        return False

    def chunk(self, graph: Graph, precision: Precision) -> int:
        """How many subproblems to bound at once."""
        d = graph.pipeline.carried * self.carries
        sizes = [node.size for node in graph.nodes]
        entries = _NODE_COPIES * sum(sizes) // 2 + 3 * d * (1 + self.pairs) * max(sizes)
        entries += _NODE_COPIES * graph.task.clauses.weight[0].numel()
        return max(self._memory(graph) // (entries * precision.dtype.itemsize), 1)

    def bound(self, graph: Graph, boxes: Boxes, clauses: Clauses, request: Request) -> Bound:
        """Bound the rows of B sets of clauses, each on its subproblem."""
        precision = request.precision
        if self.refines:  # beside that work, a float64 centre costs little
            precision = replace(precision, centre=torch.float64)
        sweep = Sweep(graph, boxes, precision, self.relaxation or request.relaxation)
        entries = self._memory(graph) // (_ROW_COPIES * sweep.dtype.itemsize)
        back = Substitution(sweep, graph.stops, entries)
        refines = self.refines and (self.follows_splits or not request.state)

        def tighten(k: int, z: Enclosure, bounds: Ends) -> Ends:
            if request.state:
                bounds = _meet(bounds, (request.state["lower", k], request.state["upper", k]))
            if not refines or graph.forward_is_exact(graph.nodes[k].inputs[0], self.carries):
                return bounds
            return back.tightened(k, bounds, ~(z.error < _LOOSE * z.deviation))

        tightens = self.refines or bool(request.state)
        waypoints = graph.waypoints if request.hasty and self.carries else []
        sweep.run(
            self.carries, tighten if tightens else None, request.layers, self.pairs, waypoints
        )

        back = replace(back, keep=request.coefficients)
        margins = Margins(sweep, clauses)
        bound = margins.bound(replace(back, stops={graph.last}))
        if not self.substitutes:
            return bound
        stops = graph.narrow_stops if request.coefficients else graph.stops
        stages = [*(replace(back, stops={k}) for k in waypoints), replace(back, stops=stops)]
        return margins.improve(bound, stages, request.goal)

    def state(self, bound: Bound) -> State:
        """What is worth handing down to the subproblems' children."""
        if not self.refines:
            return {}
        state: State = {}
        for k in bound.sweep.graph.activations:
            lower, upper = bound.sweep.ranges[k]
            unbounded = torch.full_like(lower, math.inf)
            state["lower", k], state["upper", k] = _meet((lower, upper), (-unbounded, unbounded))
        return state

    def _memory(self, graph: Graph) -> int:
        device = graph.task.device
        if self.memory is None and device.type == "cuda":
            return torch.cuda.get_device_properties(device).total_memory // 16
        return self.memory or _CPU_MEMORY


def _meet(bounds: Ends, known: Ends) -> Ends:
    lower, upper = bounds
    overflowed = (upper - lower).isnan()
    lower = torch.fmax(lower.masked_fill(overflowed, -math.inf), round_down(known[0], lower.dtype))
    upper = torch.fmin(upper.masked_fill(overflowed, math.inf), round_up(known[1], upper.dtype))
    return lower, upper


@dataclass(frozen=True)
class Interval(Domain):
    """Interval propagation, with the margin rows folded into the last layer."""


@dataclass(frozen=True)
class Forward(Domain):
    """Affine forms in the parameters, carried forward: d + 2 passes for d parameters."""

    @property
    def carries(self) -> bool:
        return True


@dataclass(frozen=True)
class DeepPoly(Domain):
    """Lines of least area. Every layer is substituted back to the input, and met with intervals."""

    substitutes = True

    @property
    def refines(self) -> bool:
        return True


@dataclass(frozen=True)
class Crown(Domain):
    """Back-substitution of the margins.

    Attributes:
        intermediate: Where the neurons' bounds come from: "interval" (CROWN-IBP), "forward"
            (forward + backward), "pair" (the same with a lower and an upper form), or "crown",
            which substitutes back those that the forward form leaves unstable.
        steps: Of gradient ascent on the lines' slopes (alpha-CROWN); 20 is usual. With "crown", the
            bounds of the neurons that matter most are optimised too.
    """

    intermediate: Literal["interval", "forward", "pair", "crown"] = "crown"
    steps: int = 0

    cheap_splits: ClassVar[int] = 0  # how many neurons a later stage can split cheaply
    substitutes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("intermediate", self.intermediate, ("interval", "forward", "pair", "crown"))
        checks.whole("steps", self.steps, 0)

    @property
    def carries(self) -> bool:
        return self.intermediate != "interval"

    @property
    def pairs(self) -> bool:
        return self.intermediate == "pair"

    @property
    def refines(self) -> bool:
        return self.intermediate == "crown"

    def chunk(self, graph: Graph, precision: Precision) -> int:
        return 1 if self.steps else super().chunk(graph, precision)

    def bound(self, graph: Graph, boxes: Boxes, clauses: Clauses, request: Request) -> Bound:
        if not self.steps:
            return super().bound(graph, boxes, clauses, request)
        # The rounding of a float32 centre would eat what the optimisation gains.
        precision = replace(request.precision, centre=torch.float64)
        bound = super().bound(graph, boxes, clauses, replace(request, precision=precision))
        margins, goal = Margins(bound.sweep, clauses), torch.full_like(bound.lower, math.inf)
        if request.goal is not None:
            goal = request.goal.repeat_interleave(margins.clause_size, 1)
        short = (bound.lower <= goal).unflatten(1, (-1, margins.clause_size)).all(2)
        short = short.repeat_interleave(margins.clause_size, 1) & (goal > -math.inf)
        for b in short.any(1).nonzero()[:, 0].tolist():
            core, rows = Core(bound.sweep, b), short[b].nonzero()[:, 0]
            at = torch.full_like(rows, b), rows
            problem = margins.rows[at], margins.base[at], goal[at]
            found = improved(core, *problem, self.steps, self.refines, self.cheap_splits)
            lower = bound.lower.index_put(at, torch.maximum(found.lower, bound.lower[at]))
            bound = replace(bound, lower=lower, core=core)
            if bound.coefficients is not None and not core.kinks:
                coefficients = bound.coefficients.index_put(at, found.coefficients)
                offset = bound.offset.index_put(at, found.offset)
                bound = replace(bound, offset=offset, coefficients=coefficients)
        return bound


_NAMED = {"interval": Interval, "forward": Forward, "deeppoly": DeepPoly, "crown": Crown}


def named(domain: str | Domain) -> Domain:
    if isinstance(domain, Domain):
        return domain
    checks.one_of("domain", domain, _NAMED)
    return _NAMED[domain]()
