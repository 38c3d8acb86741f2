"""Frequency specifications: the Fourier paper's experiments, decided."""

import math
from functools import partial
from typing import Any

import torch
from harness import Data, verdicts
from meters import peak_megabytes, timed
from modules import untrained_cnn
from suites import Row, every, suite

import boundprop as bp

SMALL = ("cifar_deep", "cifar_cnn_a_adv")

# d coefficients, which move a pixel by at most `levels` / 255.
CASES = [
    {"network": network, "images": images, "d": d, "levels": levels, "timeout": timeout}
    for network, images, d, levels, timeout in (
        *((name, 100, *row) for name in SMALL for row in ((1, 8, 30), (9, 8, 2), (49, 8, 10))),
        ("cifar_cnn7", 20, 1, 8, 30),
        ("cifar_cnn7", 20, 9, 2, 10),
        ("cifar_cnn7", 20, 9, 8, 30),
    )
]
# By d and image: a peer's seconds. None is a timeout at 30 s, and vibecheck's include start-up.
HARD = {
    (9, 10): ("alpha-beta-CROWN", 0.72),
    (9, 32): ("alpha-beta-CROWN", 0.62),
    (9, 34): ("alpha-beta-CROWN", 1.65),
    (9, 37): ("alpha-beta-CROWN", 0.33),
    (9, 51): ("alpha-beta-CROWN", 1.52),
    (49, 1): ("neither settles it", None),
    (49, 10): ("vibecheck", 18.0),
    (49, 14): ("vibecheck", 18.0),
}
DOMAINS = {
    "interval": bp.Interval(),
    "forward": bp.Forward(),
    "one form+backward": bp.Crown("forward"),
    "forward+backward": bp.Crown("pair"),
    "crown": bp.Crown(),
}


def band(d: int) -> Any:
    """The d lowest Fourier frequencies, where d is an odd square."""
    return bp.lowpass((math.isqrt(d) + 1) // 2)


def field(d: int, eps: float = 8 / 255, norm: str = "box") -> bp.Fourier:
    return bp.Fourier(band(d), eps=eps / d, norm=norm)


def _decided(
    data: Data, norm: str, network: str, images: int, d: int, levels: int, timeout: float
) -> Row:
    change = field(d, levels / 255, norm)
    return verdicts(data, network, change, data.images(network, images), timeout)


@suite(CASES)
def fourier(data: Data, **case: Any) -> Row:
    """`verify` on the paper's boxes of coefficients."""
    return _decided(data, "box", **case)


@suite(CASES)
def amplitude(data: Data, **case: Any) -> Row:
    """The same with discs of equal radius."""
    return _decided(data, "amplitude", **case)


@suite({"d": d, "image": image} for d, image in HARD)
def hard(data: Data, d: int, image: int) -> Row:
    """Images of `cifar_deep` that CROWN leaves open, each alone, beside the peers' known times."""
    row = verdicts(data, SMALL[0], field(d), data.test_set(SMALL[0], slice(image, image + 1)))
    (result,), (peer, seconds) = row["results"], HARD[d, image]
    row = {"status": result["status"]} | {key: row[key] for key in ("boxes", "ms", "peak MB", "F")}
    row |= {"peer": peer} | ({"peer ms": 1000 * seconds} if seconds else {})
    if seconds and row["status"] != "unknown":
        row["ratio"] = row["peer ms"] / row["ms"]
    return row


@suite(every(network=SMALL, d=(1, 9, 49)))
def cosine(data: Data, network: str, d: int) -> Row:
    """`verify` on DCT coefficients, at a pixel radius of 8/255 and 10 s for each image."""
    change = bp.Cosine(bp.lowpass(math.isqrt(d)), pixel_eps=8 / 255)
    return verdicts(data, network, change, data.images(network), 10)


def _curve_point(data: Data, change: Any) -> Row:
    """Images that survive PGD, and for each domain: images verified, median width, and time."""
    net, spec = bp.load(data.path(SMALL[0])), bp.Spec(*data.images(SMALL[0]), change)
    row: Row = {"unbroken": sum(r.status != "falsified" for r in bp.attack(net, spec))}
    for name, domain in DOMAINS.items():
        found, seconds = timed(partial(bp.bounds, net, spec, domain))
        row[name] = int((found.margin > 0).sum())
        row[f"{name} width"] = (found.upper - found.lower).median().item()
        row[f"{name} ms"] = 1000 * seconds / len(spec)
    return row


@suite(every(levels=(1, 2, 8), d=(1, 9, 25, 49, 121, 225)))
def coefficients(data: Data, levels: int, d: int) -> Row:
    """The paper's figures: accuracy under one bound against the number of coefficients."""
    return _curve_point(data, bp.Fourier(band(d), pixel_eps=levels / 255))


@suite(every(alpha=(0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)))
def mix(data: Data, alpha: float) -> Row:
    """The same against alpha. Each image's partner is the next one, darkened by a gamma of 3."""
    images, labels = data.images(SMALL[0])
    change = bp.AmplitudeMix(images.roll(-1, 0) ** 3, bp.lowpass(2), alpha=(0, alpha))
    results = bp.verify(data.path(SMALL[0]), bp.Spec(images, labels, change), **data.options())
    return {"verify": sum(r.status == "verified" for r in results)} | _curve_point(data, change)


@suite([{"side": 64, "lowpass": 33}, {"side": 224, "lowpass": 4}])
def memory(data: Data, side: int, lowpass: int) -> Row:
    """CROWN on one large image, through a small untrained CNN."""
    model, image = untrained_cnn(side), torch.rand(1, 3, side, side).to(data.device)
    spec = bp.Spec(image, [0], bp.Fourier(bp.lowpass(lowpass), pixel_eps=8 / 255))
    _, seconds = timed(lambda: bp.bounds(bp.load(model, image.shape[1:]), spec))
    return {"ms": 1000 * seconds, "peak MB": peak_megabytes()}
