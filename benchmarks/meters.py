"""How time and memory are measured. Memory needs Linux and glibc."""

import ctypes
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from suites import Row
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_PRODUCTS = {"conv2d", "conv_transpose2d", "linear", "matmul"}
_RACE_SECONDS = 10


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def race(sides: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Each side's best time. They take turns, since a machine's speed drifts.

    Slow sides get fewer rounds: none starts after ten seconds.
    """
    turns: list[list[float]] = []
    while len(turns) < rounds and sum(map(sum, turns)) < _RACE_SECONDS:
        turns.append([timed(side)[1] for side in sides])
    return [min(times) for times in zip(*turns, strict=True)]


def spread(seconds: Sequence[float]) -> Row:
    return {
        "median ms": 1000 * statistics.median(seconds),
        "95% ms": 1000 * float(np.percentile(seconds, 95)),
    }


def forget_peak() -> None:
    """Hand back what earlier work left in the heap, and start the peak anew."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def peak_megabytes() -> int:
    """The most resident memory since `forget_peak`, with Python and the loaded libraries."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


class _Products(TorchFunctionMode):
    """Adds up the seconds in convolutions and matrix products."""

    seconds = 0.0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs or {})
        if function.__name__ in _PRODUCTS:
            self.seconds += time.perf_counter() - start
        return result


def product_share(work: Callable[[], Any]) -> Row:
    """The percent of wall time that a processor spends in convolutions and matrix products.

    Watching slows everything between the products, and them hardly at all. So their time is
    divided by that of plain runs before and after. The share of the watched run is a lower limit.
    """
    before = timed(work)[1]
    with _Products() as products:
        slowed = timed(work)[1]
    plain, seconds = (before + timed(work)[1]) / 2, products.seconds
    return {"products %": 100 * seconds / plain, "watched %": 100 * seconds / slowed}
