"""From an image as it was stored to C x H x W floats in [0, 1]. Errors are `ValueError`s."""

import math
from collections.abc import Iterable

import numpy as np

from boundprop.io.images.raw import Shape

CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
SMALLEST_SIDE = 8  # a shorter row of numbers is taken for features rather than for a square picture


def is_one_image(found: Shape, wanted: Shape | None) -> bool:
    """Whether an array is one image with no batch axis."""
    if len(found) == 1 or found == wanted:
        return True
    if wanted is not None:
        size = wanted[1:]
        return len(wanted) == 3 and len(found) < 4 and found[:2] == size and found[1:] != size
    if len(found) == 3 and found[0] == 3:
        raise ValueError(
            f"shape {found} may be one colour image or three grey ones: give the shape"
        )
    return len(found) == 3 and found[2] == 3


def arranged(values: np.ndarray, wanted: Shape | None, channels: str | None) -> np.ndarray:
    """One image with its channels first. `channels` says where they are stored, if known."""
    if wanted is not None and len(wanted) != 3:
        return values.reshape(wanted) if values.size == math.prod(wanted) else values
    if values.ndim == 1:
        return _folded(values, wanted or _square(values.size), channels)
    if values.ndim == 2:
        return values[None]
    if values.ndim > 3:
        raise ValueError(f"it has shape {values.shape}, which is not that of an image")
    views = {"first": values, "last": values.transpose(2, 0, 1)}
    if channels is not None:
        return views[channels]
    fitting = [
        view
        for view in views.values()
        if (view.shape[1:] == wanted[1:] if wanted else len(view) in CHANNELS)
    ]
    if len(fitting) == 2 and not np.array_equal(fitting[0], fitting[1]):
        raise ValueError(f"shape {values.shape} may have its channels first or last: say which")
    return fitting[0] if fitting else values


def _square(size: int) -> Shape | None:
    shapes = ((c, math.isqrt(size // c), math.isqrt(size // c)) for c in (1, 3))
    return next((s for s in shapes if math.prod(s) == size and s[1] >= SMALLEST_SIDE), None)


def _folded(row: np.ndarray, shape: Shape | None, channels: str | None) -> np.ndarray:
    if shape is None or row.size != math.prod(shape):
        return row
    if shape[0] == 1 or channels == "first":
        return row.reshape(shape)
    if channels is None:
        raise ValueError("a flat colour image may have its channels first or last: say which")
    return row.reshape(*shape[1:], shape[0]).transpose(2, 0, 1)


def are_bytes(images: Iterable[np.ndarray]) -> bool:
    """Whether pictures stored in a wider type run from 0 to 255."""
    found = False
    for image in images:
        if image.ndim != 3 or not _fits_bytes(image):
            return False
        found |= bool(image.max() > 1)
    return found


def _fits_bytes(image: np.ndarray) -> bool:
    return bool(((image >= 0) & (image <= 255) & (image == np.floor(image))).all())


def scaled(image: np.ndarray, in_bytes: bool) -> np.ndarray:
    """Bytes become float32 in [0, 1]. Other numbers keep their value exactly."""
    if image.dtype == np.uint8 or (in_bytes and _fits_bytes(image)):
        return image.astype(np.float32) / np.float32(255)
    if not np.isfinite(image).all():
        raise ValueError("it holds NaN or infinity")
    if in_bytes:
        raise ValueError("earlier images hold whole numbers from 0 to 255, and this one does not")
    return image.astype(np.float64)


def fitted(image: np.ndarray, wanted: Shape) -> np.ndarray:
    """The same picture with the wanted channels, where that loses nothing."""
    if image.ndim == len(wanted) == 3 and image.shape[1:] == wanted[1:]:
        if len(image) == 4 and wanted[0] in (1, 3):
            if (image[3] != 1).any():
                raise ValueError("it is partly transparent: flatten it onto a background")
            image = image[:3]
        if (len(image), wanted[0]) == (3, 1):
            if (image != image[0]).any():
                raise ValueError("it is in colour, where grey is expected: convert it")
            image = image[:1]
        if (len(image), wanted[0]) == (1, 3):
            image = image.repeat(3, 0)
    if image.shape != wanted:
        raise ValueError(f"it has shape {image.shape}, where {wanted} is expected")
    return np.ascontiguousarray(image)
