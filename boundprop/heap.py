"""Keeps freed memory in the process while a model is being worked on.

A bound makes and frees the same large temporaries over and over. glibc hands a freed block at the
top of its heap back to the system, and touching it again costs a page fault for every 4 kB: up to
half of a bound's time. One live block above the working set stops that. It is never touched, so it
takes address space only, and no allocator setting is changed.
"""

from weakref import WeakKeyDictionary

import torch

# Just under the largest block that glibc will serve from its heap, once it has seen one freed.
_BLOCK = 2**25 - 2**17
_BLOCKS = 12

_lid: WeakKeyDictionary[object, torch.Tensor] = WeakKeyDictionary()


def retain_heap(model: object) -> None:
    """Keep up to 400 MB of freed memory until `model` is gone, or another model takes over."""
    torch.empty(_BLOCK + 2**16, dtype=torch.uint8, device="cpu")
    blocks = [torch.empty(_BLOCK, dtype=torch.uint8, device="cpu") for _ in range(_BLOCKS)]
    _lid.clear()
    _lid[model] = blocks[-1]
