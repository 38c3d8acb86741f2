"""Work in chunks that shrink when memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def out_of_memory(error: BaseException) -> bool:
    # torch's processor allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
        error
    )


def in_chunks(work: Callable[[slice], T], count: int, most: int) -> list[T]:
    """`work` on consecutive, even slices of `count` items, each of at most `most`."""
    done: list[T] = []
    first = 0
    while first < count:
        left = count - first
        size = -(-left // -(-left // most))
        try:
            done.append(work(slice(first, first + size)))
            first += size
        except (MemoryError, RuntimeError) as error:
            if size == 1 or not out_of_memory(error):
                raise
            most = size // 2
    return done
