"""When a long loop may stop: at the deadline of the work in hand, or once its goal is met."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter

from torch import Tensor

_deadline = ContextVar("deadline", default=math.inf)


class OutOfTime(Exception):
    """A bound was still under way at its deadline."""


@contextmanager
def limit(seconds: float) -> Iterator[None]:
    token = _deadline.set(perf_counter() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def remaining() -> float:
    return max(_deadline.get() - perf_counter(), 0.0)


def check() -> None:
    if not remaining():
        raise OutOfTime


def all_seen(flags: Tensor) -> bool:
    """Whether all are known to be true. A GPU is not asked, since that would stall its queue."""
    return flags.is_cpu and bool(flags.all())
