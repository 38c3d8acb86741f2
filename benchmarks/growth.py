"""What ten times the work costs, in time and in memory."""

from collections.abc import Callable
from typing import Any

import torch
from harness import Data
from meters import forget_peak, peak_megabytes, race
from modules import untrained_cnn
from suites import Row, suite

import boundprop as bp

NETWORK = "mnist_conv_small"
CHANGES = {
    "Linf": bp.Linf(2 / 255),
    "Fourier": bp.Fourier(bp.lowpass(2), pixel_eps=2 / 255),
    "Rotate": bp.Rotate(-2, 2),
}
DOMAINS = {"forward, no LP": bp.Forward(relaxation="closed")}


def _bound(net: bp.Network, sample: Any, change: Any, domain: str) -> Callable[[], Any]:
    chosen = DOMAINS.get(domain, domain)
    return lambda: bp.bounds(net, bp.Spec(*sample, change), chosen, upper=False)


def _images(data: Data, count: int, change: str, method: str) -> Callable[[], Any]:
    """The same 100 images over and over, so that both sizes are equally hard."""
    net, (images, labels) = bp.load(data.path(NETWORK)), data.test_set(NETWORK, slice(100))
    sample = images.tile(count // 100, 1, 1, 1), labels.tile(count // 100)
    if method == "verify":
        return lambda: bp.verify(net, bp.Spec(*sample, CHANGES[change]), **data.options())
    return _bound(net, sample, CHANGES[change], method)


def _coefficients(data: Data, d: int, change: str, method: str) -> Callable[[], Any]:
    band = (torch.arange(28 * 28) < d).view(28, 28)
    field = getattr(bp, change)(band, pixel_eps=2 / 255)
    return _bound(bp.load(data.path(NETWORK)), data.images(NETWORK), field, method)


def _pixels(data: Data, count: int, change: str, method: str) -> Callable[[], Any]:
    shape = 3, (side := round(count**0.5)), side
    net, images = bp.load(untrained_cnn(side), shape), torch.rand(data.capped(4), *shape)
    return _bound(net, (images.to(data.device), [0] * len(images)), CHANGES[change], method)


AXES = {"images": _images, "coefficients": _coefficients, "pixels": _pixels}
ROWS = [
    ("images", 200, 2000, "Rotate", "verify"),
    ("images", 200, 2000, "Fourier", "verify"),
    ("images", 1000, 10_000, "Linf", "crown"),
    ("images", 1000, 10_000, "Linf", "interval"),
    ("coefficients", 6, 60, "Cosine", "forward"),
    # Past 64 coefficients the forward form is an interval, so this ratio can be below 1.
    ("coefficients", 60, 600, "Cosine", "forward"),
    ("pixels", 24**2, 76**2, "Fourier", "forward"),
    ("pixels", 72**2, 228**2, "Fourier", "forward"),
    ("pixels", 72**2, 228**2, "Rotate", "forward, no LP"),
    ("pixels", 24**2, 76**2, "Rotate", "forward"),
]


@suite(dict(zip(("axis", "small", "large", "change", "method"), row, strict=True)) for row in ROWS)
def growth(data: Data, axis: str, small: int, large: int, change: str, method: str) -> Row:
    """Ten times the images, and for one forward bound ten times the coefficients or pixels."""
    sides, row = [], {}
    for name, size in (("small", small), ("large", large)):
        forget_peak()
        sides.append(AXES[axis](data, size, change, method))
        sides[-1]()
        row[f"{name} MB"] = peak_megabytes()
    first, second = race(sides, data.repeats)
    return row | {"small ms": 1000 * first, "large ms": 1000 * second, "ratio": second / first}
