"""Losses for any perturbation. Each is called as `loss(model, images, labels, radius)`.

With m_j the margin of the label over class j, cross-entropy is log(1 + sum_j exp(-m_j)). The losses
differ only in where the margins come from: the clean image, a random member of the set, an attacked
member, or a lower bound over the whole set. So for one set

    standard, augmented, adversarial  <=  the worst cross-entropy in the set  <=  certified.

Losses add, and scale by numbers. Random draws come from torch's global generator.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boundprop.attacks import PGD, Attack
from boundprop.domains import Boxes, Domain, Graph, Request, named
from boundprop.errors import SpecError
from boundprop.rounding import Precision
from boundprop.specs import checks
from boundprop.specs.frequency import AmplitudeMix
from boundprop.specs.growth import grown_part
from boundprop.specs.perturbation import Perturbation
from boundprop.specs.pipeline import Pipeline
from boundprop.specs.spec import Spec, as_list
from boundprop.specs.task import Task
from boundprop.training.batch import Batch
from boundprop.training.warm_up import LEAST_RADIUS, balance, tightness

Perturbations = Perturbation | Sequence[Perturbation]
TRAINING_ATTACK = PGD(steps=8, step_size=0.4, restarts=1, grid=0)


class Loss(ABC):
    """An immutable object that owns its options."""

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, radius: float = 1.0
    ) -> Tensor:
        """The mean over a batch. `radius` shrinks each set towards its mildest member."""
        return self.of(Batch(model, images, labels, radius))

    @abstractmethod
    def of(self, batch: Batch) -> Tensor:
        """The same, on a batch that other terms may share."""

    def __add__(self, other: "Loss") -> "Loss":
        return Sum(((1.0, self), (1.0, other))) if isinstance(other, Loss) else NotImplemented

    def __mul__(self, weight: float) -> "Loss":
        return Sum(((float(checks.non_negative("a loss's weight", weight)), self),))

    __rmul__ = __mul__


def check_loss(loss: object) -> None:
    if not isinstance(loss, Loss):
        raise SpecError(f"{loss!r} is not a loss: use one such as Certified(perturbations)")


@dataclass(frozen=True)
class Sum(Loss):
    """Weighted terms. A term of weight 0 is not computed."""

    terms: tuple[tuple[float, Loss], ...]

    def of(self, batch: Batch) -> Tensor:
        terms = (weight * loss.of(batch) for weight, loss in self.terms if weight)
        return sum(terms, batch.images.new_zeros(()))


@dataclass(frozen=True)
class Standard(Loss):
    """Cross-entropy on the images as they are."""

    def of(self, batch: Batch) -> Tensor:
        return F.cross_entropy(batch.logits, batch.labels)


@dataclass(frozen=True)
class _OverASet(Loss):
    """Options that every loss over a set has.

    Attributes:
        perturbations: As for `Spec`, or a function that makes them from each batch of images.
            The `others` of an `AmplitudeMix` that is given directly are a pool, from which each
            image draws a partner.
        clip: As for `Spec`.
    """

    perturbations: Perturbations | Callable[[Tensor], Perturbations]
    _: KW_ONLY
    clip: tuple[float, float] | None = (0.0, 1.0)

    def __post_init__(self) -> None:
        if isinstance(self.perturbations, type) or not callable(self.perturbations):
            as_list(self.perturbations)

    def sets(self, batch: Batch, radius: float) -> tuple[Spec, Pipeline]:
        """The batch's specification, and its sets at a share of their radius."""
        images, given = batch.images.detach(), self.perturbations
        given = given(images) if callable(given) else _with_partners(given, len(images))
        if radius < 1:
            factor = torch.tensor([radius], dtype=torch.float64, device="cpu")
            # The user's own perturbation has no rule by which it grows, but any region can shrink.
            with suppress(SpecError):
                exact, everyone = images.double(), slice(None)
                given, radius = [grown_part(p, factor, exact, everyone) for p in as_list(given)], 1
        spec = Spec(images, batch.labels, given, clip=self.clip)
        sets = spec.pipeline(images.device)
        return spec, sets if radius == 1 else sets.shrunk(radius, sets.mildest(_everyone(sets)))

    def task(self, batch: Batch, radius: float) -> Task:
        spec, pipeline = self.sets(batch, radius)
        task = Task(batch.network, spec, None)
        task.pipeline = pipeline
        return task

    def images(self, pipeline: Pipeline, parameters: Tensor, like: Tensor) -> Tensor:
        images = pipeline.apply(parameters.to(like.dtype), _everyone(pipeline))
        # An interpolation can leave the clip range by a rounding.
        return images if self.clip is None else images.clamp(*self.clip)


@dataclass(frozen=True)
class Augmented(_OverASet):
    """Replace each image by a random member of its set.

    Attributes:
        then: The loss on the new images, which count as the clean batch.
    """

    then: Loss = field(default_factory=Standard)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_loss(self.then)

    def of(self, batch: Batch) -> Tensor:
        _, pipeline = self.sets(batch, batch.radius)
        images = self.images(pipeline, _sampled(pipeline), batch.images)
        return self.then(batch.model, images, batch.labels, batch.radius)


@dataclass(frozen=True)
class Adversarial(_OverASet):
    """Cross-entropy on the worst member that `attack` finds, from a random start."""

    attack: Attack = TRAINING_ATTACK

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.attack, Attack):
            raise SpecError(f"{self.attack!r} is not an attack: use one such as PGD()")

    def of(self, batch: Batch) -> Tensor:
        task = self.task(batch, batch.radius)
        images = self.images(task.pipeline, _attacked(task, self.attack), batch.images)
        return F.cross_entropy(batch.outputs(images), batch.labels)


@dataclass(frozen=True)
class Certified(_OverASet):
    """Cross-entropy on lower bounds of the margins.

    Attributes:
        domain: "interval", `Crown("interval")` for CROWN-IBP, `Crown("forward")` for forward +
            backward, or any other domain.
        share: Below 1, bound only a copy of the set that is this much smaller.
        around: The member that the small copy holds: "sample" draws one (CGT), and "attack" or an
            attack takes the worst that it finds (SABR).
        warm_up: The weight of the two regularisers of `warm_up`. It falls to 0 as the radius grows.
        count: Bound only this many images of each batch: a noisier estimate, for less work.
            Give perturbations that differ by image as a function, which then sees only those.
    """

    domain: str | Domain = "interval"
    _: KW_ONLY
    share: float = 1.0
    around: Literal["sample", "attack"] | Attack = "sample"
    warm_up: float = 0.0
    count: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        named(self.domain)
        if not 0 < checks.finite("share", self.share) <= 1:
            raise SpecError(f"share must be above 0 and at most 1, not {self.share!r}")
        if not isinstance(self.around, Attack):
            checks.one_of("around", self.around, ("sample", "attack"))
        checks.non_negative("warm_up", self.warm_up)
        if self.count is not None:
            checks.whole("count", self.count, 1)

    def of(self, batch: Batch) -> Tensor:
        # In half precision, the allowance for rounding would swamp the bound.
        with torch.autocast(batch.images.device.type, enabled=False):
            return self._bounded(batch if self.count is None else batch.first(self.count))

    def _bounded(self, batch: Batch) -> Tensor:
        warm_up = self.warm_up * (1 - batch.radius)
        task = self.task(batch, max(batch.radius, LEAST_RADIUS) if warm_up else batch.radius)
        if self.share < 1:
            task.pipeline = task.pipeline.shrunk(self.share, self._anchors(task))
        region = task.pipeline.region
        boxes = Boxes(_everyone(task.pipeline), region.lower, region.upper)
        request = Request(Precision(task.dtype, task.dtype), relaxation="closed")
        bound = named(self.domain).bound(Graph(task), boxes, task.clauses, request)
        loss = F.pad(-bound.lower, (1, 0)).logsumexp(1).mean().to(task.dtype)
        return loss + warm_up * (tightness(bound.sweep) + balance(bound.sweep)) if warm_up else loss

    def _anchors(self, task: Task) -> Tensor:
        if self.around == "sample":
            return _sampled(task.pipeline)
        return _attacked(task, self.around if isinstance(self.around, Attack) else TRAINING_ATTACK)


def _with_partners(perturbations: Perturbations, count: int) -> Perturbations:
    first, *rest = as_list(perturbations)
    if isinstance(first, AmplitudeMix) and (pool := torch.as_tensor(first.others)).ndim == 4:
        first = replace(first, others=pool[torch.randint(len(pool), (count,), device="cpu")])
    return [first, *rest]


def _everyone(pipeline: Pipeline) -> Tensor:
    return torch.arange(len(pipeline.images), device=pipeline.images.device)


def _sampled(pipeline: Pipeline) -> Tensor:
    return pipeline.region.sample(torch.default_generator)


@torch.no_grad()
def _attacked(task: Task, attack: Attack) -> Tensor:
    index, start = _everyone(task.pipeline), _sampled(task.pipeline)
    return attack.run(task, index, start, torch.default_generator)[0]
