"""Losses for any perturbation. Each is called as `loss(model, images, labels, radius)`.

With m_j the margin of the label over class j, cross-entropy is log(1 + sum_j exp(-m_j)). The losses
differ only in where the margins come from: the clean image, a random member of the set, an attacked
member, or a lower bound over the whole set. So for one set

    standard, augmented, adversarial  <=  the worst cross-entropy in the set  <=  certified.

Losses add, and scale by numbers. Random draws come from torch's global generator.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from boundprop.attacks import PGD, Attack
from boundprop.domains import Boxes, Domain, Graph, Request, named
from boundprop.errors import SpecError
from boundprop.rounding import Precision
from boundprop.specs import checks
from boundprop.specs.perturbation import Perturbation
from boundprop.specs.spec import Spec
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
        clip: As for `Spec`.
    """

    perturbations: Perturbations | Callable[[Tensor], Perturbations]
    _: KW_ONLY
    clip: tuple[float, float] | None = (0.0, 1.0)

    def spec(self, batch: Batch, radius: float) -> Spec:
        images, given = batch.images.detach(), self.perturbations
        spec = Spec(
            images, batch.labels, given(images) if callable(given) else given, clip=self.clip
        )
        return spec if radius == 1 else spec.shrunk(radius)


@dataclass(frozen=True)
class Augmented(_OverASet):
    """Replace each image by a random member of its set.

    Attributes:
        then: The loss on the new images, which count as the clean batch.
    """

    then: Loss = field(default_factory=Standard)

    def of(self, batch: Batch) -> Tensor:
        spec = self.spec(batch, batch.radius)
        images = _images(spec, _sampled(spec), batch.images)
        return self.then(batch.model, images, batch.labels, batch.radius)


@dataclass(frozen=True)
class Adversarial(_OverASet):
    """Cross-entropy on the worst member that `attack` finds, from a random start."""

    attack: Attack = TRAINING_ATTACK

    def of(self, batch: Batch) -> Tensor:
        spec = self.spec(batch, batch.radius)
        images = _images(spec, _attacked(spec, batch, self.attack), batch.images)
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
    """

    domain: str | Domain = "interval"
    _: KW_ONLY
    share: float = 1.0
    around: Literal["sample", "attack"] | Attack = "sample"
    warm_up: float = 0.0

    def __post_init__(self) -> None:
        named(self.domain)
        if not 0 < checks.finite("share", self.share) <= 1:
            raise SpecError(f"share must be above 0 and at most 1, not {self.share!r}")
        if not isinstance(self.around, Attack):
            checks.one_of("around", self.around, ("sample", "attack"))
        checks.non_negative("warm_up", self.warm_up)

    def of(self, batch: Batch) -> Tensor:
        warm_up = self.warm_up * (1 - batch.radius)
        spec = self.spec(batch, max(batch.radius, LEAST_RADIUS) if warm_up else batch.radius)
        if self.share < 1:
            spec = spec.shrunk(self.share, self._anchors(spec, batch))
        task = Task(batch.network, spec, None)
        boxes = Boxes(_everyone(spec), task.pipeline.region.lower, task.pipeline.region.upper)
        request = Request(Precision(task.dtype, task.dtype), relaxation="closed")
        bound = named(self.domain).bound(Graph(task), boxes, task.clauses, request)
        loss = F.pad(-bound.lower, (1, 0)).logsumexp(1).mean().to(task.dtype)
        return loss + warm_up * (tightness(bound.sweep) + balance(bound.sweep)) if warm_up else loss

    def _anchors(self, spec: Spec, batch: Batch) -> Tensor:
        if self.around == "sample":
            return _sampled(spec)
        attack = self.around if isinstance(self.around, Attack) else TRAINING_ATTACK
        return _attacked(spec, batch, attack)


def _everyone(spec: Spec) -> Tensor:
    return torch.arange(len(spec), device=spec.images.device)


def _sampled(spec: Spec) -> Tensor:
    return spec.pipeline(spec.images.device).region.sample(torch.default_generator)


def _attacked(spec: Spec, batch: Batch, attack: Attack) -> Tensor:
    task, start = Task(batch.network, spec, None), _sampled(spec)
    with torch.no_grad():
        return attack.run(task, _everyone(spec), start, torch.default_generator, math.inf)[0]


def _images(spec: Spec, parameters: Tensor, like: Tensor) -> Tensor:
    images = spec.pipeline(like.device).apply(parameters.to(like.dtype), _everyone(spec))
    # An interpolation can leave the clip range by a rounding.
    return images if spec.clip is None else images.clamp(*spec.clip)
