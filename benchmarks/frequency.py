"""Frequency specifications: the Fourier paper's experiments, decided."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from harness import Data, Row, one_bound, peak_megabytes, timed, verdicts

import boundprop as bp

SMALL = ("cifar_deep", "cifar_cnn_a_adv")

# The network, its images, the band's R, the pixel radius in 255ths, and the timeout.
ROWS = [
    *((network, 100, *row) for network in SMALL for row in ((1, 8, 30), (2, 8, 2), (4, 8, 10))),
    ("cifar_cnn7", 20, 1, 8, 30),
    ("cifar_cnn7", 20, 2, 2, 10),
    ("cifar_cnn7", 20, 2, 8, 30),
]
DOMAINS = {
    "interval": bp.Interval(),
    "forward": bp.Forward(),
    "forward+backward": bp.Crown("forward"),
    "crown": bp.Crown(),
}


def field(radius: int, levels: int, norm: str = "box") -> bp.Fourier:
    return bp.Fourier(bp.lowpass(radius), eps=levels / 255 / (2 * radius - 1) ** 2, norm=norm)


def _decided(data: Data, norm: str) -> Iterator[Callable[[], Row]]:
    for network, count, radius, levels, timeout in ROWS:
        yield (
            lambda: (
                {
                    "network": network,
                    "d": (2 * radius - 1) ** 2,
                    "E": f"{levels}/255",
                    "timeout": timeout,
                }
                | verdicts(data, network, field(radius, levels, norm), count, timeout=timeout)
            )
        )


def fourier(data: Data) -> Iterator[Callable[[], Row]]:
    """`verify` on the paper's boxes of coefficients."""
    return _decided(data, "box")


def amplitude(data: Data) -> Iterator[Callable[[], Row]]:
    """The same with discs of equal radius."""
    return _decided(data, "amplitude")


def cosine(data: Data) -> Iterator[Callable[[], Row]]:
    """`verify` on DCT coefficients, at a pixel radius of 8/255 and 10 s for each image."""
    for network, radius in itertools.product(SMALL, (1, 3, 7)):
        yield (
            lambda: (
                {"network": network, "d": radius**2}
                | verdicts(
                    data, network, bp.Cosine(bp.lowpass(radius), pixel_eps=8 / 255), timeout=10
                )
            )
        )


def _curve_point(data: Data, network: str, change: Any) -> Row:
    """Images that survive PGD, and for each domain: images verified, median width, and time."""
    net, spec = bp.load(data.path(network)), bp.Spec(*data.images(network), change)
    row: Row = {"unbroken": sum(r.status != "falsified" for r in bp.attack(net, spec))}
    for name, domain in DOMAINS.items():
        found, seconds = timed(lambda: bp.bounds(net, spec, domain))
        row[name] = int((found.margin > 0).sum())
        row[f"{name} width"] = (found.upper - found.lower).median().item()
        row[f"{name} ms"] = 1000 * seconds / len(spec)
    return row


def coefficients(data: Data) -> Iterator[Callable[[], Row]]:
    """The paper's figures: accuracy under one bound against the number of coefficients."""
    for levels, radius in itertools.product((1, 2, 8), (1, 2, 3, 4, 6, 8)):
        yield (
            lambda: (
                {"E": f"{levels}/255", "d": (2 * radius - 1) ** 2}
                | _curve_point(
                    data, SMALL[0], bp.Fourier(bp.lowpass(radius), pixel_eps=levels / 255)
                )
            )
        )


def mix(data: Data) -> Iterator[Callable[[], Row]]:
    """The same against alpha. Each image's partner is the next one, darkened by a gamma of 3."""
    partners = data.images(SMALL[0])[0].roll(-1, 0) ** 3

    def row(alpha: float) -> Row:
        change = bp.AmplitudeMix(partners, bp.lowpass(2), alpha=(0, alpha))
        results = bp.verify(data.path(SMALL[0]), bp.Spec(*data.images(SMALL[0]), change))
        proved = sum(result.status == "verified" for result in results)
        return {"alpha": alpha, "verify": proved} | _curve_point(data, SMALL[0], change)

    for alpha in (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0):
        yield lambda: row(alpha)


def memory(data: Data) -> Iterator[Callable[[], Row]]:
    """CROWN on large problems. Each row's peak includes those before it."""
    yield (
        lambda: (
            {"case": "cifar_cnn7, lowpass(2), 8/255"}
            | one_bound(data, "cifar_cnn7", field(2, 8), "crown", 20)
            | {"peak MB": peak_megabytes()}
        )
    )

    def row(case: str, side: int, band: Any) -> Row:
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential(
            *(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(2 * side**2, 100), nn.ReLU(), nn.Linear(100, 10)),
        )
        spec = bp.Spec(torch.rand(1, 3, side, side), [0], bp.Fourier(band, pixel_eps=8 / 255))
        _, seconds = timed(lambda: bp.bounds(bp.load(model, (3, side, side)), spec))
        return {"case": case, "ms": 1000 * seconds, "peak MB": peak_megabytes()}

    yield lambda: row("random CNN, 3x64x64, full band", 64, bp.lowpass(33))
    yield lambda: row("random CNN, 3x224x224, lowpass(4)", 224, bp.lowpass(4))
