"""Arrays in `.npy`, `.npz` and IDX files, read an image at a time. Nothing is unpickled."""

import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from boundprop.errors import FormatError
from boundprop.io import files
from boundprop.io.images.layout import is_one_image
from boundprop.io.images.raw import MOST_IMAGES, MOST_VALUES, MOST_WHOLE_BYTES, Raw, Shape

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# What numpy raises on a damaged header, and zipfile on an encrypted or exotic member.
_DAMAGE = (TokenError, SyntaxError, TypeError, RuntimeError, struct.error)


@dataclass(frozen=True)
class Array:
    """An array whose header has been read, and whose values follow in `stream`."""

    stream: IO[bytes]
    shape: Shape
    dtype: np.dtype
    fortran: bool = False

    def whole(self) -> np.ndarray:
        if math.prod(self.shape) * self.dtype.itemsize > MOST_WHOLE_BYTES:
            raise ValueError(f"an array of shape {self.shape} is past the limit of 1 GiB")
        return self._next(self.shape[::-1]).T if self.fortran else self._next(self.shape)

    def rows(self) -> Iterator[np.ndarray]:
        if self.shape[0] > MOST_IMAGES or math.prod(self.shape[1:]) > MOST_VALUES:
            raise ValueError(
                f"shape {self.shape} is past the limit of {MOST_IMAGES:,} images, "
                f"or of {MOST_VALUES:,} values in one"
            )
        if self.fortran:
            return iter(self.whole())
        return (self._next(self.shape[1:]) for _ in range(self.shape[0]))

    def _next(self, shape: Shape) -> np.ndarray:
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self.stream.read(size)) < size:
            raise ValueError("it is truncated")
        return np.frombuffer(data, self.dtype).reshape(shape)


def _npy(stream: IO[bytes]) -> Array:
    old = npy.read_magic(stream) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
        stream
    )
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    return Array(stream, shape, dtype, fortran)


def _idx(stream: IO[bytes]) -> Array:
    zeros, code, rank = struct.unpack(">HBB", stream.read(4).ljust(4, b"\xff"))
    if zeros or code not in _IDX_TYPES:
        raise ValueError("it is not .npy, .npz, .csv, IDX, a picture or a folder of pictures")
    shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
    return Array(stream, shape, np.dtype(_IDX_TYPES[code]))


def _open(path: Path, stack: ExitStack) -> tuple[Array, Array | None]:
    """A file's main array and, in an archive, the labels that go with it."""
    stream = stack.enter_context(files.opened(path))
    if files.kind(path) != ".npz":
        return (_npy if files.kind(path) == ".npy" else _idx)(stream), None
    archive = stack.enter_context(zipfile.ZipFile(stream))
    arrays = {
        name.removesuffix(".npy"): _npy(stack.enter_context(archive.open(name)))
        for name in archive.namelist()
        if name.endswith(".npy")
    }
    if "images" in arrays and "labels" in arrays:
        return arrays["images"], arrays["labels"]
    if len(arrays) not in (1, 2):
        raise FormatError(
            f"{path} holds the arrays {sorted(arrays)}: name the two to use 'images' and 'labels'"
        )
    *labels, images = sorted(arrays.values(), key=lambda array: math.prod(array.shape))
    return images, labels[0] if labels else None


def _labels(array: Array) -> list[int | str]:
    """Numbers, names or one-hot rows, as a list."""
    if array.dtype.kind not in "buifU" or math.prod(array.shape) > 16 * MOST_IMAGES:
        raise ValueError(f"labels cannot be {array.dtype} of shape {array.shape}")
    values = array.whole()
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind != "U":
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise ValueError(f"its labels have shape {values.shape}, and are not one-hot")
        values = values.argmax(1)
    if values.ndim > 1 and values.size != len(values):
        raise ValueError(f"its labels have shape {values.shape}")
    return values.ravel().tolist()


def labels(path: Path) -> list[int | str]:
    with files.reading(path, *_DAMAGE), ExitStack() as stack:
        main, own = _open(path, stack)
        return _labels(own or main)


def read(path: Path, shape: Shape | None) -> Iterator[Raw]:
    with files.reading(path, *_DAMAGE), ExitStack() as stack:
        images, own = _open(path, stack)
        if images.dtype.kind not in "buif" or not images.shape or 0 in images.shape:
            raise ValueError(f"it holds {images.dtype} of shape {images.shape}, not images")
        if is_one_image(images.shape, shape):
            padded = (1, *images.shape)
            images = Array(images.stream, padded, images.dtype, images.fortran)
        rows, known = images.rows(), None if own is None else _labels(own)
        if known is not None and len(known) != images.shape[0]:
            raise ValueError(f"it has {len(known)} labels for {images.shape[0]} images")
        for index, values in enumerate(rows):
            yield Raw(f"{path.name}[{index}]", None if known is None else known[index], values)


def idx_labels(path: Path) -> Path | None:
    """The file of labels that lies beside an IDX file of images, under MNIST's names."""
    name = path.name.replace("images", "labels").replace("idx3", "idx1").removesuffix(".gz")
    beside = (path.with_name(name + suffix) for suffix in ("", ".gz"))
    return next(filter(Path.is_file, beside), None) if "idx3" in path.name else None
