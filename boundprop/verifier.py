"""`verify`: replay, bound, attack and branch, until every input is decided or out of time."""

import math
from collections.abc import Iterator
from numbers import Real
from typing import TypeVar

import torch
from torch import Tensor

from boundprop.attacks import PGD, Attack, baseline
from boundprop.domains import Domain, Graph, named
from boundprop.errors import SpecError
from boundprop.heap import retain_heap
from boundprop.io.models import Model, load
from boundprop.results import Guarantee, Results
from boundprop.rounding import standard_arithmetic
from boundprop.search import Branch, Falsifier, Ledger, Search, plan
from boundprop.specs import checks
from boundprop.specs.spec import Spec, check_spec
from boundprop.specs.task import Task

T = TypeVar("T")

# How many queries share the frontier at once. Memory does not grow beyond that.
_WAVE = 128
# A logit that leads all others by this much still leads after a softmax in float32.
_SOFTMAX_GAP = 2.0**-16

_NOT_FINITE = "the model's output is NaN or infinite on a member of the set"
_STRAYS = (
    "the model's own arithmetic strays from the real-valued network by as much as the margin: "
    "run the model in float64"
)
_SURVIVED = "the attack found no counterexample: verify it for a proof"


def verify(
    net: Model,
    spec: Spec,
    *,
    timeout: float = 30.0,
    domain: str | Domain | None = None,
    attack: bool | Attack = True,
    branch: bool | Branch = True,
    device: str | torch.device | None = None,
    guarantee: Guarantee = "real",
) -> Results:
    """Prove the specification for each input, or find a counterexample.

    Args:
        net: A network from `load`, a module in eval mode, or the path of an ONNX file.
        spec: The inputs, their perturbations and the property.
        timeout: Seconds of work for each input.
        domain: "interval", "forward", "deeppoly", "crown" or such an object. By default the
            specification decides.
        attack: Whether, or how, to look for counterexamples.
        branch: Whether, or how, to split what one bound cannot prove.
        device: Where to work. By default, where the images are.
        guarantee: "real" proves the real-valued network. "float32" also covers its execution in
            float32, in any order of summation. A float32 VNN-LIB query always gets that.
    """
    checks.one_of("guarantee", guarantee, ("real", "float32"))
    chosen = None if domain is None else named(domain)
    hunt = _option("attack", attack, Attack, PGD())
    splits = _option("branch", branch, Branch, Branch())
    survey = splits.survey if splits else 0
    with standard_arithmetic(), torch.no_grad():
        run = _Run(net, spec, timeout, hunt, device, stops=not survey)
        guarantee = spec.property.guarantee if guarantee == "real" else guarantee
        execution = torch.float32 if guarantee == "float32" else None
        room = _float32_room(run.task) if execution else 0.0
        graph = Graph(run.task, rounds_input=execution is not None)
        stages = plan(graph, chosen, splits)
        search = Search(graph, stages, run.ledger, run.falsifier, execution, survey)

        for index, goal, scale in run.waves():
            search.run(index, goal + room, scale)
            run.ledger.chart(index)
        return run.ledger.results(guarantee)


def attack(
    net: Model,
    spec: Spec,
    method: Attack | None = None,
    *,
    timeout: float = 30.0,
    device: str | torch.device | None = None,
) -> Results:
    """Only attack, by PGD or another `method`. Each input is falsified or unknown."""
    hunt = _option("method", True if method is None else method, Attack, PGD())
    with standard_arithmetic(), torch.no_grad():
        run = _Run(net, spec, timeout, hunt, device, stops=True)
        assert run.falsifier
        for index, goal, _ in run.waves():
            run.falsifier.attack_if_due(index)
            run.ledger.lower(index, torch.full_like(goal, -math.inf))
            run.ledger.explain(index, _SURVIVED)
        return run.ledger.results("real")


def _float32_room(task: Task) -> float:
    """What margins must exceed to hold after the model's last operation, in float32."""
    network, weight = task.network, task.clauses.weight
    if network.dtype.itemsize < torch.float32.itemsize:
        raise SpecError(f'guarantee="float32" does not cover a {network.dtype} model')
    if network.approximate:
        raise SpecError(f'guarantee="float32" does not cover {network.approximate}')
    if not network.softmax:
        return 0.0
    beaten = (weight.amax(2) < 0).any(1).sum(1)  # by every row of some clause
    winners = (weight > 0).any(2).any(1).sum(1)
    if (beaten < network.outputs - 1).any() or (winners > 1).any():
        raise SpecError(
            f"in float32, {network.softmax} can tie any classes but the first, so "
            'guarantee="float32" covers only the top class: remove that layer'
        )
    return _SOFTMAX_GAP * float(weight.max())


def _option(name: str, value: bool | T, kind: type, default: T) -> T | None:
    if isinstance(value, bool):
        return default if value else None
    if not isinstance(value, kind):
        raise SpecError(f"{name} must be True, False or a {kind.__name__} object, not {value!r}")
    return value


class _Run:
    """The start of a call: its checks, and a first run of the user's own model."""

    def __init__(
        self,
        net: Model,
        spec: Spec,
        timeout: float,
        attack: Attack | None,
        device: str | torch.device | None,
        stops: bool,
    ) -> None:
        check_spec(spec)
        if not isinstance(timeout, float | Real) or not timeout > 0:
            raise SpecError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.task = Task(load(net, spec.images.shape[1:]), spec, device)
        retain_heap(self.task.network)
        self.ledger = Ledger(self.task, float(timeout))
        self.falsifier = Falsifier(self.task, self.ledger, attack, stops) if attack else None

    def waves(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Some queries' inputs, what their margins must exceed, and the size of those margins."""
        ledger = self.ledger
        for first in range(0, len(ledger.pending), _WAVE):
            index = ((ledger.query >= first) & (ledger.query < first + _WAVE)).nonzero()[:, 0]
            with ledger.charging(index):
                base = baseline(self.task, index)
                ledger.misclassified[ledger.query[index[base.misclassified]]] = True
                if self.falsifier:
                    self.falsifier.suspicious[index] = 4 * base.stray.nan_to_num(posinf=0.0)
                    self.falsifier.consider(index, self.task.pipeline.mildest(index), base.margin)
                ledger.explain(index[base.stray.isinf()], _NOT_FINITE)
                ledger.stop(index[base.stray.isinf()])
                ledger.explain(index[(base.stray > 0) & (base.stray >= base.margin.abs())], _STRAYS)
            yield index, base.stray, base.margin.abs().nan_to_num(0.0, 0.0)
