"""Results as the JSON values of a record, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from boundprop.io.records import Record
from boundprop.radii import Radius, Spectrum
from boundprop.results import Counterexample, Ranges, Result, Status

_KINDS = ("proved", "broken", "open")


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
