"""One bound for each image, beside auto_LiRPA's where that can be imported."""

import importlib.util
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from frequency import SMALL, field
from harness import Data, Row, one_bound

import boundprop as bp

PIXEL_ROWS = [
    ("cifar_deep", 2 / 255),
    ("cifar_cnn_a_adv", 2 / 255),
    ("mnist_conv_small", 0.05),
    ("mnist_mlp_6x100", 0.015),
]
# Our domain, and auto_LiRPA's name for the same method.
METHODS = {
    "deeppoly": (bp.DeepPoly(), None),
    "crown": (bp.Crown(), "CROWN"),
    "crown-ibp": (bp.Crown("interval"), "CROWN-IBP"),
    "interval": (bp.Interval(), "IBP"),
    "forward+backward": (bp.Crown("forward"), "Forward+Backward"),
}


def _row(data: Data, network: str, label: str, change: Any, method: str) -> Row:
    domain, theirs = METHODS[method]
    row = {"network": network, "set": label, "method": method}
    row |= one_bound(data, network, change, domain)
    if theirs and importlib.util.find_spec("auto_LiRPA"):
        import peer

        verified, milliseconds = peer.one_bound(data, network, change, theirs)
        row |= {
            "peer verified": verified,
            "peer ms": milliseconds,
            "ratio": milliseconds / row["ms"],
        }
    return row


def pixels(data: Data) -> Iterator[Callable[[], Row]]:
    """One bound on a ball of pixels."""
    for (network, eps), method in itertools.product(PIXEL_ROWS, list(METHODS)[:4]):
        yield lambda: _row(data, network, f"Linf({eps:.3g})", bp.Linf(eps), method)


def fields(data: Data) -> Iterator[Callable[[], Row]]:
    """One bound on a box of Fourier coefficients, at 8/255."""
    methods = ("crown", "forward+backward")
    for network, radius, method in itertools.product(SMALL, (1, 2, 4), methods):
        yield lambda: _row(data, network, f"lowpass({radius})", field(radius, 8), method)
