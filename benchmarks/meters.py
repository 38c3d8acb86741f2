"""How time and memory are measured. Memory needs Linux and glibc."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from suites import Row
from torch.profiler import ProfilerActivity, profile

T = TypeVar("T")

# `matmul`, `linear` and `einsum` end in one of these, after copies that are not products.
_PRODUCT = re.compile(r"convolution|::\w*(mm|mv|dot)_?$")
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


def product_share(work: Callable[[], Any]) -> Row:
    """The percent of wall time that a processor spends in convolutions and matrix products.

    The profiler slows everything between the products, and them hardly at all. So their time is
    divided by that of plain runs before and after. The share of the profiled run is a lower limit.
    """
    before = timed(work)[1]
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        slowed = timed(work)[1]
    plain = (before + timed(work)[1]) / 2

    def within_product(event: Any) -> bool:
        return bool(event and (_PRODUCT.search(event.name) or within_product(event.cpu_parent)))

    seconds = sum(e.self_cpu_time_total for e in profiler.events() if within_product(e)) / 1e6
    return {"products %": 100 * seconds / plain, "profiled %": 100 * seconds / slowed}
