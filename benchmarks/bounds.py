"""One bound, and one training step, beside auto_LiRPA's where that can be imported.

Both sides start from images, labels and a loaded network, and take turns. A ratio is the peer's
time over ours. Our peak memory is that of the warm-up, before the peer's network is made.

The losses are those of the first step. Ours allows for rounding, which adds up to about 1% in
float32.
"""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import frequency
import torch
from harness import Data
from meters import forget_peak, peak_megabytes, race, spread
from modules import Rebuilt, untrained_cnn7
from suites import Row, every, suite
from torch import Tensor, nn

import boundprop as bp
from boundprop.training import Certified

LINF = {
    "cifar_deep": 2 / 255,
    "cifar_cnn_a_adv": 2 / 255,
    "mnist_conv_small": 0.05,
    "mnist_mlp_6x100": 0.015,
}
DOMAINS = frequency.DOMAINS | {"deeppoly": bp.DeepPoly(), "crown-ibp": bp.Crown("interval")}
CHEAP = ("crown-ibp", "interval")
HAS_PEER = importlib.util.find_spec("auto_LiRPA") is not None


@dataclass(frozen=True)
class Work:
    """A method on `Linf(eps)` or, given d, on a Fourier field that reaches eps."""

    network: str
    method: str
    eps: float
    d: int | None = None

    def change(self) -> bp.Perturbation:
        return frequency.field(self.d, self.eps) if self.d else bp.Linf(self.eps)

    def peer(self, model: nn.Module, images: Tensor) -> Any:
        from peer import Peer

        # Behind the encoder, its patch mode fails on cifar_deep. Matrices exceed 20 GB on CNN7.
        patches = not self.d or (self.network, self.method) == ("cifar_cnn7", "crown")
        mode = "patches" if patches else "matrix"
        return Peer(model, images, self.eps, self.d, self.method, mode)

    def peer_batches(self) -> tuple[int, ...]:
        """The sizes among which the peer gets its fastest."""
        if self.method not in ("crown", "deeppoly"):
            return 10, 25, 100
        return (1,) if self.network == "cifar_cnn7" else (1, 4) if self.d else (1, 4, 10)


@torch.no_grad()
def _bounds(data: Data, work: Work, count: int, singly: bool = False) -> Row:
    """One call for all the images, or one for each."""
    net, (images, labels) = bp.load(data.path(work.network)), data.images(work.network, count)
    size = 1 if singly else len(images)
    calls = list(zip(images.split(size), labels.split(size), strict=True))

    def ours(images: Tensor, labels: Tensor) -> Tensor:
        spec = bp.Spec(images, labels, work.change())
        return bp.bounds(net, spec, DOMAINS[work.method], upper=False).margin

    def warm_up(side: Callable[..., Tensor], name: str = "") -> Row:
        forget_peak()
        verified = sum(int((side(*call) > 0).sum()) for call in calls)
        return {f"{name}verified": verified, f"{name}peak MB": peak_megabytes()}

    sides, row = [ours], {"images": len(images)} | warm_up(ours)
    if HAS_PEER:
        theirs, row["peer batch"] = _fastest_peer(data, work, *calls[0])
        sides.append(theirs)
        row |= warm_up(theirs, "peer ")
    turns = [race([partial(side, *call) for side in sides], data.repeats) for call in calls]
    times = list(zip(*turns, strict=True))
    row |= _compared([sum(side) / len(images) for side in times])
    row["F"] = row["ms"] / 1000 / data.forward_seconds(work.network)
    return row | (spread(times[0]) if singly else {})


def _fastest_peer(data: Data, work: Work, images: Tensor, labels: Tensor) -> tuple[Callable, int]:
    """The peer's least margins, in batches of its best size, and that size."""
    peer = work.peer(Rebuilt(data.path(work.network)).to(data.device), images)
    sizes = sorted({min(size, len(images)) for size in work.peer_batches()})
    trials = [partial(peer.margins, images[:size], labels[:size]) for size in sizes]
    _, best = min((time / size, size) for time, size in zip(race(trials, 3), sizes, strict=True))

    def margins(images: Tensor, labels: Tensor) -> Tensor:
        return torch.cat([*map(peer.margins, images.split(best), labels.split(best))]).amin(1)

    return margins, best


def _compared(seconds: list[float]) -> Row:
    ours, *theirs = (1000 * x for x in seconds)
    return {"ms": ours} | ({"peer ms": theirs[0], "ratio": theirs[0] / ours} if theirs else {})


@suite(every(network=LINF, method=("deeppoly", "crown", *CHEAP)))
def pixels(data: Data, network: str, method: str) -> Row:
    """One bound on a ball of pixels, for 100 images at once."""
    return _bounds(data, Work(network, method, LINF[network]), 100)


@suite(every(network=LINF, method=CHEAP))
def single(data: Data, network: str, method: str) -> Row:
    """The same for 20 images, with a call for each."""
    return _bounds(data, Work(network, method, LINF[network]), 20, singly=True)


@suite(
    {key: case[key] for key in ("network", "d", "levels")} | {"method": method}
    for case in frequency.CASES
    for method in ("crown", "forward+backward")
    if method != "crown" or case["network"] in frequency.SMALL or case is frequency.CASES[-1]
)
def fields(data: Data, network: str, d: int, levels: int, method: str) -> Row:
    """One bound on a box of Fourier coefficients. The peer's slow CROWN gets a fifth the images."""
    count = (100 if network in frequency.SMALL else 20) // (5 if method == "crown" else 1)
    return _bounds(data, Work(network, method, levels / 255, d), count)


@suite(
    every(network=("cifar_deep", "mnist_conv_small", "cnn7"), method=(*CHEAP, "forward+backward"))
)
def training(data: Data, network: str, method: str) -> Row:
    """A certified step of Adam on 128 images: `Linf`, or for forward+backward a field of d = 9."""
    model = untrained_cnn7() if network == "cnn7" else Rebuilt(data.path(network))
    model, eps = model.to(data.device).train(), LINF.get(network, 2 / 255)
    work = Work(network, method, *((eps,) if method in CHEAP else (8 / 255, 9)))
    images, labels = (x[: data.capped(128)] for x in data.other_images(network))

    def stepper(module: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> Callable[[], float]:
        optimiser = torch.optim.Adam(module.parameters(), 5e-4)

        def step() -> float:
            optimiser.zero_grad()
            (value := loss(images, labels)).backward()
            optimiser.step()
            return value.item()

        return step

    ours = copy.deepcopy(model)
    sides = [stepper(ours, partial(Certified(work.change(), DOMAINS[method]), ours))]
    loss = sides[0]()
    row = {"images": len(images), "peak MB": peak_megabytes(), "loss": f"{loss:.6g}"}
    if HAS_PEER:
        peer = work.peer(model, images)
        sides.append(stepper(peer.module, peer.loss))
        theirs = sides[1]()
        row |= {"peer loss": f"{theirs:.6g}", "gap %": 100 * (loss / theirs - 1)}
        if abs(row["gap %"]) > 2:
            row["failure"] = "the losses disagree"
    return row | _compared(race(sides, data.repeats))
