"""What each command computes for a chunk of images, as records."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from boundprop import radii, verifier
from boundprop.io.images import Sample
from boundprop.io.records import Record
from boundprop.network import Network
from boundprop.results import Status
from boundprop.runs.encoding import plain
from boundprop.runs.study import Subject
from boundprop.specs.spec import Spec


@dataclass(frozen=True, eq=False)
class Job:
    """One command with its options.

    Attributes:
        question: The options that change what a result means.
        effort: The options that only change how hard it is sought.
    """

    command: str
    subject: Subject
    question: dict[str, Any]
    effort: dict[str, Any]
    device: str | None

    def __call__(self, samples: list[Sample], device: str | None = None) -> list[Record]:
        spec = self.subject.on(samples)
        labels = [None] * len(samples) if spec.labels is None else spec.labels.tolist()
        options = self.question | self.effort | {"device": self.device or device}
        found = _COMMANDS[self.command](self.subject.network, spec, **options)
        return [
            {"index": sample.position, "status": "", "name": sample.name, "label": label} | plain(x)
            for sample, label, x in zip(samples, labels, found, strict=True)
        ]

    def may_improve(self, record: Record) -> bool:
        """A bracket can always narrow. A verdict is final, unless its ranges are to be mapped."""
        if self.command not in ("verify", "attack") or record["status"] == Status.UNKNOWN:
            return True
        surveys = getattr(self.effort.get("branch"), "survey", 0) > 0
        return surveys and record["status"] == Status.FALSIFIED


def _verify(net: Network, spec: Spec, **options: Any) -> Iterator[Record]:
    return map(vars, verifier.verify(net, spec, **options))


def _attack(net: Network, spec: Spec, **options: Any) -> Iterator[Record]:
    return map(vars, verifier.attack(net, spec, **options))


def _radius(net: Network, spec: Spec, **options: Any) -> Iterator[Record]:
    for radius in radii.certified_radius(net, spec, **options):
        yield vars(radius) | {"status": _status(radius.proved >= 1, radius.broken <= 1)}


def _spectrum(net: Network, spec: Spec, pixel_eps: float, **options: Any) -> Iterator[Record]:
    found = radii.certified_spectrum(net, spec.images, spec.labels, pixel_eps=pixel_eps, **options)
    middle = torch.tensor(found.bands.shape[1:], device="cpu") // 2
    frequencies = [band.nonzero()[-1] - middle for band in found.bands]
    for n, (proved, broken) in enumerate(zip(found.proved.T, found.broken.T, strict=True)):
        yield {
            "status": _status(bool(proved.min() >= pixel_eps), bool(broken.min() <= pixel_eps)),
            "frequencies": frequencies,
            "proved": proved,
            "broken": broken,
            "misclassified": found.misclassified[n],
            "seconds": found.seconds[n],
        }


def _status(proved: bool, broken: bool) -> Status:
    return Status.FALSIFIED if broken else Status.VERIFIED if proved else Status.UNKNOWN


_COMMANDS: dict[str, Callable[..., Iterator[Record]]] = {
    "verify": _verify,
    "attack": _attack,
    "radius": _radius,
    "spectrum": _spectrum,
}
