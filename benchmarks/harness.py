"""What the suites share: the data, the unit of time, and the row of one `verify` call."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from meters import peak_megabytes, race, spread, timed
from suites import Row
from torch import Tensor

import boundprop as bp


@dataclass(frozen=True)
class Data:
    """A folder with `networks/` and `images/`, and the options of `run.py` for every row."""

    root: Path
    limit: int | None = None
    device: str = "cpu"
    guarantee: str = "real"
    timeout: float = math.inf
    repeats: int = 7
    budget: float = 0.5

    def path(self, network: str) -> Path:
        return self.root / "networks" / f"{network}.onnx"

    def capped(self, count: int) -> int:
        return min(count, self.limit or count)

    def images(self, network: str, count: int = 100) -> tuple[Tensor, Tensor]:
        """The first test images of the network's data set, and their labels."""
        return self.test_set(network, slice(self.capped(count)))

    def test_set(self, network: str, part: slice) -> tuple[Tensor, Tensor]:
        name = "mnist" if network.startswith("mnist") else "cifar10"
        with np.load(self.root / "images" / f"{name}_test.npz") as file:
            images, labels = (torch.tensor(file[key][part]) for key in ("images", "labels"))
        return images.to(self.device) / 255, labels.to(self.device)

    def other_images(self, network: str) -> tuple[Tensor, Tensor]:
        """2,500 images that no target uses: MNIST from 5,000 on, or CIFAR-10 mirrored and moved."""
        if network.startswith("mnist"):
            return self.test_set(network, slice(5000, 7500))
        images, labels = self.test_set(network, slice(100))
        framed = F.pad(images.flip(3), (2, 2, 2, 2), "reflect")
        corners = itertools.product(range(5), repeat=2)
        return torch.cat([framed[..., y : y + 32, x : x + 32] for y, x in corners]), labels.tile(25)

    def options(self, timeout: float = 30) -> dict[str, Any]:
        """For `verify`, given a row's own timeout."""
        return {"timeout": min(timeout, self.timeout), "guarantee": self.guarantee}

    def forward_seconds(self, network: str) -> float:
        """F: onnxruntime's time for each image in a batch of 100, best of 20 after a warm-up.

        Its threads spin while they wait, and end with the session when this returns.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(self.path(network), options)
        feed = {session.get_inputs()[0].name: self.test_set(network, slice(100))[0].cpu().numpy()}
        run, warm = partial(session.run, None, feed), time.perf_counter() + 0.5
        while time.perf_counter() < warm:
            run()
        return race([run], 20)[0] / 100


def verdicts(
    data: Data, network: str, change: Any, sample: Sequence[Tensor], timeout: float = 30
) -> Row:
    """One `verify` call on images and labels, after a warm-up.

    The counts are among the correctly classified, and the times over all the images.
    """
    net, (images, labels) = bp.load(data.path(network)), sample
    bp.verify(net, bp.Spec(images[:4], labels[:4], change), **data.options(0.3))
    options = data.options(timeout)
    results, seconds = timed(lambda: bp.verify(net, bp.Spec(images, labels, change), **options))
    counts, peak, unit = results.counts(), peak_megabytes(), data.forward_seconds(network)
    return {
        "images": len(results),
        "correct": len(results) - counts.pop("misclassified"),
        **counts,
        "boxes": round(statistics.fmean(result.boxes for result in results)),
        "ms": 1000 * seconds / len(results),
        **spread([result.seconds for result in results]),
        "peak MB": peak,
        "1 F, ms": 1000 * unit,
        "F": round(seconds / len(results) / unit),
        "results": [{"status": r.status, "seconds": r.seconds, "boxes": r.boxes} for r in results],
    }
