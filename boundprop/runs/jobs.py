"""What each command computes for a chunk of images, as records, and how records are read back."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from boundprop import radii, verifier
from boundprop.io.images import Sample
from boundprop.io.records import Record
from boundprop.radii import Radius, Spectrum
from boundprop.results import Counterexample, Ranges, Result, Status
from boundprop.runs.study import Subject
from boundprop.specs.spec import Spec

_KINDS = ("proved", "broken", "open")


@dataclass(frozen=True, eq=False)
class Job:
    """One command with its options.

    Attributes:
        question: The options that change what a result means.
        effort: The options that only change how hard it is sought.
    """

    command: str
    subject: Subject
    question: dict[str, Any] = field(default_factory=dict)
    effort: dict[str, Any] = field(default_factory=dict)
    device: str | None = None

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


def _verify(net: Any, spec: Spec, **options: Any) -> Iterator[Record]:
    return map(vars, verifier.verify(net, spec, **options))


def _attack(net: Any, spec: Spec, **options: Any) -> Iterator[Record]:
    return map(vars, verifier.attack(net, spec, **options))


def _radius(net: Any, spec: Spec, **options: Any) -> Iterator[Record]:
    for radius in radii.certified_radius(net, spec, **options):
        yield vars(radius) | {"status": _status(radius.proved >= 1, radius.broken <= 1)}


def _spectrum(net: Any, spec: Spec, pixel_eps: float, **options: Any) -> Iterator[Record]:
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


def plain(value: Any) -> Any:
    """As JSON has it: a complex number is a pair, and an infinity is null."""
    if isinstance(value, Tensor):
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        return value.tolist() if value.isfinite().all() else plain(value.tolist())
    if isinstance(value, Counterexample | Ranges):
        return plain(vars(value))
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _tensor(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def _or(value: float | None, infinity: float) -> float:
    return infinity if value is None else value


def result_of(record: Record) -> Result:
    found, ranges = record["counterexample"], record["ranges"]
    if ranges is not None:
        names = tuple(ranges["names"])
        ranges = Ranges(names, *(_tensor(ranges[kind]).view(-1, len(names), 2) for kind in _KINDS))
    return Result(
        Status(record["status"]),
        _or(record["margin"], -math.inf),
        found
        and Counterexample(found["parameters"], _tensor(found["input"]), _tensor(found["output"])),
        ranges=ranges,
        **{
            key: record[key] for key in ("reason", "seconds", "misclassified", "boxes", "guarantee")
        },
    )


def radius_of(record: Record) -> Radius:
    broken = _or(record["broken"], math.inf)
    return Radius(record["proved"], broken, None, record["misclassified"], record["seconds"])


def spectrum_of(records: list[Record], bands: Tensor) -> Spectrum:
    proved = _tensor([record["proved"] for record in records])
    broken = _tensor([[_or(x, math.inf) for x in record["broken"]] for record in records])
    misclassified, seconds = (
        _tensor([r[key] for r in records]) for key in ("misclassified", "seconds")
    )
    return Spectrum(bands, proved.T, broken.T, misclassified.bool(), seconds)
