"""Data sets of images. They stream, so memory does not grow with their size."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from boundprop.errors import FormatError, SpecError
from boundprop.io import files
from boundprop.io.images import arrays, layout, pictures, table
from boundprop.io.images.raw import Raw, Shape

if TYPE_CHECKING:
    from torch import Tensor

# Whether a file counts from 0 to 255 is decided from this many of its images.
_LOOK_AHEAD = 64


class Sample(NamedTuple):
    """An image as C x H x W floats, its place in the data set, and its class if that is known."""

    position: int
    name: str
    label: int | None
    pixels: np.ndarray


class Images:
    """A data set that is read anew, in the same order, each time that it is iterated.

    Args:
        path: `.npy`, `.npz`, IDX or CSV (each may be gzipped), a picture, or a folder of pictures.
        labels: A file of labels, or one class for all, in place of the data set's own.
        classes: The classes' names, in the order of the model's outputs.
        shape: C x H x W. By default, the first image's.
        channels: "first" or "last": where an array or a CSV row has them, if that is in doubt.

    Attributes:
        sorted_classes: The names of class folders, when only their sorted order numbers them.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        labels: str | os.PathLike[str] | int | None = None,
        classes: Sequence[str] = (),
        shape: Sequence[int] | None = None,
        channels: str | None = None,
    ) -> None:
        if channels not in (None, "first", "last"):
            raise SpecError(f"channels must be 'first' or 'last', not {channels!r}")
        self.path, self.channels = Path(path), channels
        self._given = None if shape is None else tuple(shape)
        self._pictures = self.path.is_dir() or files.kind(self.path) in pictures.SUFFIXES
        self._table = not self._pictures and files.kind(self.path) in table.SUFFIXES
        self._labels = self._read_labels(arrays.idx_labels(self.path) if labels is None else labels)
        folders = pictures.class_names(self.path) if self.path.is_dir() and labels is None else []
        self.sorted_classes = [] if classes or all(map(str.isdecimal, folders)) else folders
        self.classes = list(classes) or self.sorted_classes

        head = (image for _, image in itertools.islice(self._arranged(), _LOOK_AHEAD))
        if (first := next(head, None)) is None:
            raise FormatError(f"{self.path} holds no images")
        self._bytes = not self._pictures and layout.are_bytes(itertools.chain([first], head))
        opaque = (3, *first.shape[1:]) if self._pictures and len(first) == 4 else first.shape
        self.shape: Shape = self._given or opaque

    def __iter__(self) -> Iterator[Sample]:
        count = 0
        for count, (raw, image) in enumerate(self._arranged(), 1):
            with files.reading(raw.name):
                pixels = layout.fitted(layout.scaled(image, self._bytes), self.shape)
                label = self._class(self._label(count - 1, raw))
            yield Sample(count - 1, raw.name, label, pixels)
        if isinstance(self._labels, list) and len(self._labels) != count:
            raise FormatError(f"there are {len(self._labels)} labels for {count} images")

    def _arranged(self) -> Iterator[tuple[Raw, np.ndarray]]:
        if self._pictures:
            source, channels = pictures.read(self.path), "first"
        elif self._table:
            source, channels = table.read(self.path), self.channels or "last"
        else:
            source, channels = arrays.read(self.path, self._given), self.channels or ""
        for raw in source:
            with files.reading(raw.name):
                image = layout.arranged(raw.values, self._given, channels or None)
            yield raw, image

    def _read_labels(
        self, labels: str | os.PathLike[str] | int | None
    ) -> int | list[int | str] | dict[str, str] | None:
        if labels is None or isinstance(labels, int):
            return labels
        path = Path(labels)
        rows = table.labels(path) if files.kind(path) in table.SUFFIXES else None
        if not self.path.is_dir():
            return arrays.labels(path) if rows is None else [label for _, label in rows]
        if not rows or not rows[0][0]:
            raise FormatError(f"for a folder, {path} must be a CSV file of file names and labels")
        return {name.replace("\\", "/"): label for name, label in rows}

    def _label(self, position: int, raw: Raw) -> int | str | None:
        labels = self._labels
        if not isinstance(labels, list | dict):
            return raw.label if labels is None else labels
        try:
            return labels[position] if isinstance(labels, list) else labels[raw.name]
        except LookupError:
            raise ValueError(f"none of the {len(labels)} labels is for it") from None

    def _class(self, label: int | str | None) -> int | None:
        if label is None:
            return None
        if label in self.classes:
            return self.classes.index(str(label))
        with suppress(ValueError):
            number = float(label.replace(",", ".") if isinstance(label, str) else label)
            if math.isfinite(number) and number == int(number) and 0 <= number < 2**31:
                return int(number)
        raise ValueError(f"its label {label!r} is neither a class's number nor among the classes")


def stacked(samples: Sequence[Sample]) -> tuple["Tensor", "Tensor | None"]:
    """A batch of images, and their labels if they have them."""
    import torch

    labels = [sample.label for sample in samples]
    images = torch.from_numpy(np.stack([sample.pixels for sample in samples]))
    return images, None if None in labels else torch.tensor(labels, device="cpu")


def read_images(
    path: str | os.PathLike[str],
    labels: str | os.PathLike[str] | int | None = None,
    *,
    classes: Sequence[str] = (),
    shape: Sequence[int] | None = None,
    channels: str | None = None,
    limit: int | None = None,
) -> tuple["Tensor", "Tensor | None"]:
    """The first `limit` images as N x C x H x W floats, and their labels. See `Images`."""
    if limit is not None and (not isinstance(limit, int) or limit < 1):
        raise SpecError(f"limit must be a whole number, at least 1, not {limit!r}")
    return stacked(list(itertools.islice(Images(path, labels, classes, shape, channels), limit)))
