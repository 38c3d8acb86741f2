"""What every benchmark shares: the data, the unit of time, and the measurement of one row."""

import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime
import torch
from torch import Tensor

import boundprop as bp

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Data:
    """A folder with `networks/` and `images/`, and what applies to every row of a run."""

    root: Path
    limit: int | None = None
    device: str = "cpu"
    guarantee: str = "real"
    timeout: float = 30.0

    def path(self, network: str) -> Path:
        return self.root / "networks" / f"{network}.onnx"

    def images(self, network: str, count: int = 100) -> tuple[Tensor, Tensor]:
        """The first test images of the network's data set, and their labels."""
        return self._first(network, min(count, self.limit or count))

    def forward_seconds(self, network: str) -> float:
        """F: onnxruntime's time for each image in a batch of 100, best of 20."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(self.path(network), options)
        feed = {session.get_inputs()[0].name: self._first(network, 100)[0].cpu().numpy()}
        return min(timed(lambda: session.run(None, feed))[1] for _ in range(20)) / 100

    def _first(self, network: str, count: int) -> tuple[Tensor, Tensor]:
        name = "mnist" if network.startswith("mnist") else "cifar10"
        with np.load(self.root / "images" / f"{name}_test.npz") as file:
            images, labels = file["images"][:count], file["labels"][:count]
        return torch.tensor(images, device=self.device) / 255, torch.tensor(
            labels, device=self.device
        )


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def peak_megabytes() -> int:
    """The most memory that this process has held so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def verdicts(data: Data, network: str, change: Any, count: int = 100, **options: Any) -> Row:
    """One `verify` call after a warm-up. The counts are among the correctly classified."""
    net, (images, labels) = bp.load(data.path(network)), data.images(network, count)
    unit, options["guarantee"] = data.forward_seconds(network), data.guarantee
    options["timeout"] = min(options.get("timeout", 30), data.timeout)
    bp.verify(net, bp.Spec(images[:2], labels[:2], change), **options | {"timeout": 0.3})
    results, seconds = timed(lambda: bp.verify(net, bp.Spec(images, labels, change), **options))
    counts, each = results.counts(), [1000 * result.seconds for result in results]
    return {
        "correct": len(results) - counts.pop("misclassified"),
        **counts,
        "ms": 1000 * seconds / len(results),
        "median ms": statistics.median(each),
        "95% ms": float(np.percentile(each, 95)),
        "F": round(seconds / len(results) / unit),
        "boxes": round(statistics.fmean(result.boxes for result in results)),
        "images": [{"status": r.status, "seconds": r.seconds, "boxes": r.boxes} for r in results],
    }


def one_bound(data: Data, network: str, change: Any, domain: Any, count: int = 100) -> Row:
    """One `bounds` call after a warm-up, with the time that it takes to build the specification."""
    net, (images, labels) = bp.load(data.path(network)), data.images(network, count)

    def bound(count: int) -> bp.Bounds:
        return bp.bounds(net, bp.Spec(images[:count], labels[:count], change), domain, upper=False)

    bound(1)
    found, seconds = timed(lambda: bound(count))
    if seconds < 0.5:
        seconds = min(timed(lambda: bound(count))[1] for _ in range(5))
    return {"verified": int((found.margin > 0).sum()), "ms": 1000 * seconds / len(images)}


def table(rows: list[Row]) -> str:
    """Markdown. Lists, such as the figures of each image, are left to the JSON."""
    keys = (key for row in rows for key, value in row.items() if not isinstance(value, list))
    columns = list(dict.fromkeys(keys))
    cells = [[_shown(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(
        f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]
    )


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"
    return f"{value:,}" if isinstance(value, int) else str(value)
