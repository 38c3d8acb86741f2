"""One trial: a random network and specification, and every claim about them put to witnesses.

Witnesses run in float64, and comparisons have no tolerance: a bound allows for the worst case of
its own rounding, which is far more than a witness's.
"""

import copy
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from random import Random
from unittest.mock import patch

import torch

import boundprop as bp
from boundprop.domains import Crown, DeepPoly, Forward, Graph, Interval, Request
from boundprop.rounding import Precision, standard_arithmetic
from boundprop.specs.task import Task
from soundness import networks, specifications
from soundness.witnesses import Witnesses, trace

F32, F64 = torch.float32, torch.float64
INPUTS = 5
DOMAINS = (
    Interval(),
    Forward(),
    DeepPoly(),
    Crown("interval"),
    Crown("forward"),
    Crown("pair"),
    Crown(),
)
PRECISIONS = [Precision(F32, F32)] * 3 + [Precision(F32, F64), Precision(F64, F64)]
# A case is one network, one input's set and one domain. A trial ends with one public call.
CASES = INPUTS * (len(DOMAINS) + 1)
# Half the trials set these to 0, so that small networks take the paths of large ones.
THRESHOLDS = (
    "domains.graph._WORTH_CUTTING",
    "layers.affine._LARGE_MATRIX",
    "layers.affine._LARGE_PRODUCT",
    "layers.conv._SMALL_MATRIX",
    "layers.conv._UNFOLDED",
)

counts = Counter()


class Unsound(AssertionError):
    """A witness contradicts a claim. Any other error is a crash."""


@dataclass(frozen=True)
class Trial:
    """All that is needed to repeat a trial. The seed chooses every option and every number."""

    layers: tuple[str, ...]
    perturbations: tuple[str, ...]
    magnitudes: str
    seed: int

    def run(self):
        with ExitStack() as patches:
            for name in THRESHOLDS if self.seed % 2 else ():
                patches.enter_context(patch(f"boundprop.{name}", 0))
            self._check()

    def _check(self):
        with standard_arithmetic():
            setting = Setting(self)
            for domain in DOMAINS:
                setting.check_domain(setting.perhaps_optimised(domain))
        if setting.random.random() < 0.5:
            setting.check_bounds()
        else:
            setting.check_search(timeout=setting.random.choice([0.02] * 7 + [0.15]))
        counts["networks"] += 1


def require_below(claim, lower, values):
    """No value is below its bound. NaN claims nothing."""
    lower, values = torch.broadcast_tensors(lower.double(), values.double())
    if (wrong := lower > values).any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Unsound(f"{claim}: {lower[at].item()!r} exceeds {values[at].item()!r} at {at}")


class Setting:
    """A trial's model, specification and witnesses."""

    def __init__(self, trial):
        self.random = random = Random(trial.seed)
        torch.manual_seed(trial.seed)
        self.dtype = random.choice([F32] * 4 + [F64])
        images = specifications.pictures(random, INPUTS, self.dtype)
        self.module = networks.build(random, trial.layers, trial.magnitudes, images)
        self.network = bp.load(self.module, images.shape[1:])

        self.perturbations = specifications.perturbations(random, trial.perturbations, images)
        self.images, self.clip = images, random.choice([(0.0, 1.0)] * 3 + [None])
        shape = (INPUTS, *random.choice([(1, 1), (4, 1), (2, 2)]))
        self.weight = torch.randn(*shape, networks.OUTPUTS, dtype=F64)
        spec = self.spec(torch.zeros(shape, dtype=F64))
        self.task = Task(self.network, spec, images.device)

        self.witnesses = Witnesses(self.task, random)
        seen = self.witnesses.images
        self.values = [self.grouped(x) for x in trace(self.task, seen)]
        self.rows = self.rows_of(copy.deepcopy(self.module).double()(seen))
        self.executed = self.rows_of(self.module(seen.to(self.dtype)))
        self.executed = self.executed.masked_fill(self.executed.isnan(), -torch.inf)
        self.states = {False: {}, True: {}}

    def spec(self, bias):
        rows = specifications.Rows(self.weight, bias)
        return bp.Spec(self.images, None, self.perturbations, rows, clip=self.clip)

    def grouped(self, flat):
        return flat.unflatten(0, self.witnesses.points.shape[:2])

    def rows_of(self, outputs):
        """Subproblems x witnesses x rows."""
        weight = self.weight[self.witnesses.boxes.index].flatten(1, 2)
        return self.grouped(outputs.double()) @ weight.mT

    def perhaps_optimised(self, domain):
        """Optimised slopes are slow, so only small piecewise-linear networks get them."""
        small = sum(node.size for node in self.network.nodes[1:]) < 600
        optimises = small and isinstance(domain, Crown) and self.random.random() < 0.25
        curved = any(isinstance(node.layer, bp.Smooth) for node in self.network.nodes)
        return replace(domain, steps=2) if optimises and not curved else domain

    def check_domain(self, domain):
        """One bound over all the subproblems, under a random choice of everything optional."""
        pick = self.random.choice
        executes = self.dtype == F32 and pick([False] * 4 + [True])
        precision = replace(pick(PRECISIONS), execution=F32 if executes else None)
        domain = replace(domain, memory=pick([None] * 7 + [2**20]))
        graph, boxes = Graph(self.task, rounds_input=executes), self.witnesses.boxes
        goal = self.rows.amin(1).unflatten(1, self.weight.shape[1:3]).amax(2)
        request = Request(
            precision,
            relaxation=pick(["closed"] * 3 + ["interval"]),
            goal=pick([None, goal]),
            state=pick([{}, self.states[executes]]),
            coefficients=pick([True, True, False]),
            layers=pick([True, True, False]),
            hasty=True,
        )
        with torch.no_grad():
            bound = domain.bound(graph, boxes, self.task.clauses[boxes.index], request)
        name = f"{domain}, {precision}"
        self.check_image(name, graph, bound)
        self.check_layers(name, graph, bound.sweep)
        self.check_rows(name, bound, self.rows)
        if executes:
            self.check_rows(f"{name}, executed", bound, self.executed)
        self.states[executes] = domain.state(bound) or self.states[executes]
        _count(bound.lower[:INPUTS].amin(1))

    def check_image(self, name, graph, bound):
        """The perturbed image lies within the error of its affine form, point by point."""
        if not graph.head:
            return
        form, pipeline, witnesses = bound.sweep.forms[0], self.task.pipeline, self.witnesses
        index = witnesses.boxes.index.repeat_interleave(witnesses.points.shape[1])
        parts = witnesses.points.flatten(0, 1).split(pipeline.region.sizes, 1)
        images = pipeline.images[index]
        for k, step in enumerate(pipeline.steps[: graph.head]):
            if k and pipeline.clips[k - 1]:
                images = pipeline.clips[k - 1](images)
            images = step.apply(images, parts[k], index)
        carried = torch.cat([torch.full([s.region.size], s.narrow) for s in pipeline.steps])
        offsets = (witnesses.points - bound.centres[:, None])[..., carried]
        plane = form.centre.flatten(1)[:, None] + offsets @ form.generators.flatten(2).double()
        strayed = (self.grouped(graph.arranged(images)).flatten(2) - plane).abs()
        require_below(f"{name}, image", strayed, form.error.flatten(1)[:, None] + 1e-15)

    def check_layers(self, name, graph, sweep):
        for k, node in enumerate(self.network.nodes):
            claims = [(sweep.everything[graph.entry + k], k)] if sweep.everything else []
            if k and graph.entry + k in graph.activations:
                claims.append((sweep.ranges[graph.entry + k], node.inputs[0]))
            for (lower, upper), i in claims:
                require_below(f"{name}, below node {i}", lower, self.values[i].amin(1))
                require_below(f"{name}, above node {i}", -upper, -self.values[i].amax(1))

    def check_rows(self, name, bound, rows):
        require_below(f"{name}, rows", bound.lower[:, None], rows)
        if bound.coefficients is not None:
            plane = (
                self.witnesses.points - bound.centres[:, None]
            ) @ bound.coefficients.double().mT
            plane = (plane + bound.offset[:, None]).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
            require_below(f"{name}, planes", plane, rows)

    def check_bounds(self):
        """All that `bp.bounds` returns. DeepG's LP is slow, so only this check uses it."""
        pick, rows = self.random.choice, self.rows[:INPUTS]
        domain = replace(pick(DOMAINS), relaxation=pick(["lp", "closed"]))
        found = bp.bounds(self.network, self.task.spec, domain, layers=True, coefficients=True)
        require_below(f"{domain}, lower", found.lower[:, None], rows)
        require_below(f"{domain}, upper", -found.upper[:, None], -rows)
        require_below(f"{domain}, margin", found.margin[:, None], self.margins(rows))
        plane = self.witnesses.points[:INPUTS] @ found.coefficients.mT + found.offset[:, None]
        require_below(f"{domain}, linear bound", plane, rows)
        layers = zip(found.layers.items(), self.network.nodes, self.values, strict=True)
        for (name, (lower, upper)), node, values in layers:
            require_below(f"{domain}, below {name}", lower, node.shown(values[:INPUTS].amin(1)))
            require_below(f"{domain}, above {name}", -upper, -node.shown(values[:INPUTS].amax(1)))
        _count(found.margin)

    def check_search(self, timeout, domains=(None,) * 6 + DOMAINS):
        """`bp.verify` of a property that only just fails, at the worst witness of each input."""
        pick = self.random.choice
        guarantee = pick(["real", "real", "float32"]) if self.dtype == F32 else "real"
        rows = (self.executed if guarantee == "float32" else self.rows)[:INPUTS]
        least = self.margins(rows).amin(1).nan_to_num(0.0, 0.0, 0.0)
        spec = self.spec(-least.view(-1, 1, 1).expand(self.weight.shape[:3]))
        domain, margins = pick(domains), self.margins(rows) - least[:, None]
        results = bp.verify(
            self.network, spec, timeout=timeout, domain=domain, attack=False, guarantee=guarantee
        )
        proved = torch.tensor([result.margin for result in results], dtype=F64)
        assert not proved.isnan().any()
        require_below(f"verify, {domain}, {guarantee}", proved[:, None], margins)
        broken = [self.witnesses.points[n, margins[n] <= 0] for n in range(INPUTS)]
        for result, points in zip(results, broken, strict=True):
            if len(points) and result.status == "verified":
                raise Unsound(f"verify, {domain}, {guarantee}: a broken property was verified")
            if result.ranges is not None:
                lower, upper = result.ranges.proved[:, None].unbind(3)
                if ((lower < points) & (points < upper)).all(2).any():
                    raise Unsound(f"verify, {domain}, {guarantee}: a proved box holds a violation")
        counts["searched boxes"] += sum(result.boxes for result in results)
        _count(proved)

    def margins(self, rows):
        return rows.unflatten(2, self.weight.shape[1:3]).amax(3).amin(2)


def _count(bounds):
    counts["cases"] += len(bounds)
    counts["cases with a finite bound"] += int(bounds.isfinite().sum())
