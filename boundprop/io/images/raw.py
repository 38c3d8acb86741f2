"""What every reader of images gives, and the limits on it."""

from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

MOST_IMAGES = 2**24
MOST_VALUES = 2**24  # in one image
MOST_WHOLE_BYTES = 2**30  # in an array that cannot be streamed


class Raw(NamedTuple):
    """One image as its file has it. A label is a class's number or name."""

    name: str
    label: int | str | None
    values: np.ndarray
