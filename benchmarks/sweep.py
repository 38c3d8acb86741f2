"""Every perturbation x domain x network x image count x interface x source, to find what is slow.

A named domain takes one bound, with no attack or search. "default" is `verify` as it comes, with
a second for each image. The images are correctly classified, and no target uses them or the ranges.

A cell takes as many of its images as fit the budget, and "done" says how many. The first route to
a cell (interface and source) sets that number, and later ones are compared with it.
"""

import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from harness import Data
from interfaces import Question
from meters import peak_megabytes, spread
from modules import Rebuilt
from suites import Row, every, suite
from torch import Tensor

import boundprop as bp

# Each class's keys in a specification file.
FILES = {
    "Linf": 'eps = "0.7/255"',
    "L2": "eps = 0.06",
    "L1": "eps = 0.4",
    "Rotate": "lo = -3, hi = 4",
    "Translate": "x = [-0.4, 0.3], y = [-0.2, 0.4]",
    "Scale": "lo = 0.97, hi = 1.04",
    "Shear": "lo = -0.03, hi = 0.04",
    "Light": "contrast = [0.93, 1.06], brightness = [-0.02, 0.03]",
    "Fourier": 'band = "lowpass(3)", pixel_eps = "5/255"',
    "Cosine": 'band = "lowpass(4)", pixel_eps = "6/255"',
    "AmplitudeMix": 'others = "partner.npy", band = "lowpass(3)", alpha = [0, 0.07]',
    "Filter": 'band = "bandpass(1, 3)", gain = [0.94, 1.03]',
    "GaussianBlur": "lo = 0.1, hi = 0.7",
    "Kernel": 'kernel = "motion_blur(3, angle=20)", strength = [0, 0.6]',
}
# A file cannot give each image a box of its own, so `Box` goes through the API only.
CASES = [
    case
    for case in every(
        network=("mnist_conv_small", "cifar_deep", "cifar_resnet2b", "cifar_sigmoid"),
        perturbation=(*FILES, "Box"),
        domain=("interval", "forward", "deeppoly", "crown", "default"),
        images=(1, 1000),
        interface=("api", "command"),
        source=("onnx", "module"),
    )
    if case["perturbation"] in FILES or case["interface"] == "api"
]

_FIRST_ROUTE: dict[tuple, tuple[list[str], float]] = {}
_forward_seconds = cache(Data.forward_seconds)


def _patch(images: Tensor, labels: Tensor) -> bp.Spec:
    """Sixteen pixels, each within 0.06."""
    reach = torch.zeros_like(images)
    reach[..., 12:16, 12:16] = 0.06
    return bp.Spec(images, labels, bp.Box((images - reach).clamp(0), (images + reach).clamp(0, 1)))


def _written(perturbation: str, partner: Tensor, folder: Path) -> Path:
    np.save(folder / "partner.npy", partner.cpu())
    path = folder / "spec.toml"
    path.write_text(f'perturbations = [{{type = "{perturbation}", {FILES[perturbation]}}}]')
    return path


@cache
def _correct(data: Data, network: str) -> tuple[Tensor, Tensor]:
    net, (images, labels) = bp.load(data.path(network)), data.other_images(network)
    kept = torch.cat([net(part).argmax(1) for part in images.split(100)]) == labels
    return images[kept][:1000], labels[kept][:1000]


def _within(
    budget: float, most: int, ask: Callable[[int], tuple[list[Row], float]], seconds: float
) -> tuple[list[Row], float]:
    """The last of some growing calls, given the seconds that one image took."""
    count, records = 1, []
    while True:
        fits = max(1, min(most, 8 * count, int(count * budget / seconds)))
        if records and (count == most or fits < min(most, 2 * count)):
            return records, seconds
        records, seconds = ask(count := fits)
        budget -= seconds


def _compared(statuses: list[str], seconds: float, first: tuple[list[str], float]) -> Row:
    """A timeout can leave one route undecided. Opposite verdicts are a failure."""
    pairs = [pair for pair in zip(statuses, first[0], strict=True) if pair[0] != pair[1]]
    row = {"x first route": seconds / first[1], "verdicts that differ": len(pairs)}
    opposite = any("unknown" not in pair for pair in pairs)
    return row | ({"failure": "the routes give opposite verdicts"} if opposite else {})


def _worst_first(rows: list[Row]) -> list[Row]:
    """Failures, and then by F. "x median" is beside the other perturbations in the same setting."""

    def setting(row: Row) -> list:
        return [row[key] for key in ("network", "domain", "images", "interface", "source")]

    measured = [row for row in rows if "F" in row]
    for row in measured:
        others = [other["F"] for other in measured if setting(other) == setting(row)]
        row["x median"] = row["F"] / statistics.median(others)
    return sorted(rows, key=lambda row: ("failure" not in row, -row.get("F", 0)))


@suite(CASES, _worst_first)
def sweep(
    data: Data,
    network: str,
    perturbation: str,
    domain: str,
    images: int,
    interface: str,
    source: str,
) -> Row:
    """Every perturbation x domain x network x images x interface x source: choose with --where."""
    (pictures, labels), path = _correct(data, network), data.path(network)
    cell = data, network, perturbation, domain, images
    method = {} if domain == "default" else {"domain": domain, "attack": False, "branch": False}
    with tempfile.TemporaryDirectory() as name:
        dark = pictures[-1:] ** 2
        spec = _written(perturbation, dark, Path(name)) if perturbation in FILES else _patch
        model = path if source == "onnx" else Rebuilt(path).to(data.device)
        route = getattr(Question(model, spec, data.options(1) | method), interface)

        def ask(count: int) -> tuple[list[Row], float]:
            return route(pictures[:count], labels[:count])

        first, cold = _FIRST_ROUTE.get(cell), ask(1)[1]
        most = data.capped(images)
        records, seconds = ask(len(first[0])) if first else _within(data.budget, most, ask, cold)

    statuses, peak = [str(record["status"]) for record in records], peak_megabytes()
    _FIRST_ROUTE.setdefault(cell, (statuses, seconds))
    reasons = Counter(record["reason"] for record in records if record["status"] == "unknown")
    return {
        "done": len(records),
        **{str(status): statuses.count(status) for status in bp.Status},
        "F": seconds / len(records) / _forward_seconds(data, network),
        "ms": 1000 * seconds / len(records),
        **spread([record["seconds"] for record in records]),
        "warm-up ms": 1000 * cold,
        "peak MB": peak,
        "unknown because": reasons.most_common(),
        **(_compared(statuses, seconds, first) if first else {}),
    }
